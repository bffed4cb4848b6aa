// What is in the form outlasts the page. If no take was made of it, it is set aside before other values take its place.

import { $, confirmed } from "../shell/shell.js";
import { BLANK, clearProblem, form, setValues, values } from "./form.js";
import { showSource } from "./source.js";
import { find, newId, read, write } from "./store.js";

const STORAGES = ["sessionStorage", "localStorage"]; // A tab reloads its own draft, and a new tab opens the latest.

let safe = BLANK; // values that can be had again from a take

const same = (a, b) => Object.keys(BLANK).every((name) => name === "task" || a[name] === b[name]);
const aside = () => read("aside") ?? [];

export function saveDraft() {
  for (const storage of STORAGES) write("draft", { values: values(), safe }, storage);
}

export async function openDraft() {
  const draft = STORAGES.map((storage) => read("draft", storage)).find(Boolean) ?? { values: BLANK, safe };
  safe = draft.safe;
  setValues(draft.values);
  form.inert = false; // Anything typed before this would have been overwritten.
  showAside();
  showSource(await find("sources", draft.values.source));
}

/** A take was made of `made`. */
export function markSafe(made) {
  if (!made || !same(made, values())) return;
  safe = made;
  saveDraft();
}

/** The caption and the lyrics, where they were typed and no take has them. */
export function typedWords() {
  const now = values();
  return Object.fromEntries(["caption", "lyrics"].filter((name) => now[name] && now[name] !== safe[name]).map((name) => [name, now[name]]));
}

/** `fromTake` is the part of `given` that a take holds. */
export function replaceDraft(given, source, fromTake = {}) {
  const [before, wasSafe] = [values(), safe];
  showSource(source);
  setValues(fromTake);
  safe = values();
  setValues(given);
  clearProblem();
  if (![wasSafe, BLANK, values()].some((other) => same(before, other))) write("aside", [{ id: newId(), values: before }, ...aside()]);
  saveDraft();
  showAside();
}

export const draftSources = () => [values(), read("draft")?.values, ...aside().map((draft) => draft.values)].map((each) => each?.source);

function showAside() {
  $("aside").replaceChildren(
    ...aside().map((draft) => {
      const row = $("aside-template").content.firstElementChild.cloneNode(true);
      const [back, discard] = row.querySelectorAll("button");
      const drop = () => (write("aside", aside().filter(({ id }) => id !== draft.id)), showAside());
      row.querySelector("p").textContent = `Your draft is set aside: ${draft.values.lyrics || draft.values.caption || "no words yet"}`;
      back.onclick = async () => (replaceDraft(draft.values, await find("sources", draft.values.source)), drop());
      confirmed(discard, "Really?", drop);
      return row;
    }),
  );
}
