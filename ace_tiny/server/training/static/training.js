// Builds the Training tab when it is first needed, and keeps it open across a reload.

import { $ } from "../shell/shell.js";
import { ask, isWorking } from "./api.js";

let built;

function build() {
  $("training-template")?.replaceWith($("training-template").content);
  return (built ??= import("./overview.js"));
}

new MutationObserver(async () => {
  history.replaceState(null, "", $("training").hidden ? location.pathname + location.search : "#training");
  if (!$("training").hidden) (await build()).refresh();
}).observe($("training"), { attributeFilter: ["hidden"] });

// While a run goes on, the tab's button shows it.
if (location.hash === "#training") $("training-tab").click();
else ask("GET", "training").then(async (overview) => isWorking(overview) && (await build()).refresh(), () => {});
