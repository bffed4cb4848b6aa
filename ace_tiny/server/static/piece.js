// The endless piece that goes on from a take. It has a Live page of its own, on another port of this host.

import { $, element, showError, url } from "../shell/shell.js";
import { inPageWords } from "./form.js";
import { json } from "./library.js";

const [words, link, stop] = $("piece").children;
const linkInTab = element("a", { className: "button", target: "_blank", rel: "noopener", hidden: true });
let busy = false;

$("live").querySelector("section").append(linkInTab, element("p", { className: "muted" }, "Or press Go live on a take in the Studio."));

function show({ status, title, port, error }) {
  const said = { starting: `Starting: ${title}`, playing: `Live: ${title}`, stopping: "Stopping", failed: `The piece has ended. ${error}` }[status];
  $("piece").hidden = !said;
  $("piece").classList.toggle("failed", status === "failed");
  if (words.textContent !== said) words.textContent = said ?? "";
  stop.textContent = status === "failed" ? "Dismiss" : "Stop";
  stop.hidden = busy;
  link.hidden = linkInTab.hidden = !port;
  if (!port) return;
  link.href = linkInTab.href = Object.assign(url("/"), { protocol: "http:", port });
  linkInTab.textContent = "Open the piece that is playing";
}

export async function checkPiece() {
  const piece = await json("live");
  if (!busy) show(piece);
}

async function change(meanwhile, options) {
  busy = true;
  show(meanwhile);
  const piece = await json("live", options).catch((error) => showError(inPageWords(error.message)));
  busy = false;
  show(piece ?? (await json("live").catch(() => ({}))));
  return piece;
}

/** The tab is opened at once, since a browser allows that only during the click. */
export async function goLive(take, caption) {
  if (busy) return;
  const tab = open("", "_blank");
  if (tab) {
    tab.opener = null;
    tab.document.title = "Live · ace-tiny";
    tab.document.documentElement.style.cssText = "color-scheme: light dark; font-family: system-ui; text-align: center; padding-top: 30vh";
    tab.document.body.textContent = `Starting an endless piece from “${take.title}”…`;
  }
  const started = await change({ status: "starting", title: take.title }, { method: "POST", body: JSON.stringify({ take: take.id, caption }) });
  if (started?.port && tab) tab.location = link.href;
  else tab?.close();
}

stop.onclick = () => change({ status: "stopping" }, { method: "DELETE" });
