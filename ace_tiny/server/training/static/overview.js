// The list of sets and runs, which of them is shown, and keeping both up to date.
// All state is the server's, so the page may close at any time, and several may be open.

import { $, element, showError } from "../shell/shell.js";
import { ask, isActive, isWorking, setText, syncChildren } from "./api.js";
import { showForm } from "./new_run.js";
import { runWords, showRun } from "./run.js";
import { newSet, showSet } from "./song_set.js";
import { view } from "./view.js";

const [WORKING_MS, IDLE_MS, AWAY_MS] = [700, 4000, 10_000];

const isVisible = () => !$("training").hidden && !document.hidden;

function showList(list, kind, entries, words) {
  const make = (name) => {
    const button = element("button", { title: name }, element("span", {}, name), element("span"));
    button.onclick = () => view.open(kind, name);
    return element("li", {}, button);
  };
  syncChildren(list, entries.map(({ name }) => name), make).forEach((item, index) => {
    const [button, entry] = [item.firstChild, entries[index]];
    const [text, tone] = words(entry);
    const isCurrent = String(view.shows(kind, entry.name));
    if (isCurrent === "true" && button.ariaCurrent !== "true") list.scrollLeft = item.offsetLeft - list.offsetLeft;
    button.ariaCurrent = isCurrent;
    setText(button.lastChild, text);
    button.lastChild.className = tone || "muted";
  });
}

const setWords = ({ task }) => (isActive(task) ? [task.kind === "tag" ? "Tagging" : "Preparing", "good"] : [""]);

function shortRunWords(run) {
  const { label, tone, step } = runWords(run);
  return [step && step < run.steps ? `${label} · ${Math.floor((100 * step) / run.steps)}%` : label, tone];
}

/** Returns whether anything is being worked on. */
async function update() {
  const asked = view.current;
  const overview = await ask("GET", "training");
  const { sets, runs } = overview;
  const working = $("training-tab").classList.toggle("working", isWorking(overview));
  if (!isVisible() || view.current !== asked) return working;

  const find = () => (view.current?.kind === "run" ? runs : sets).find(({ name }) => name === view.current?.name);
  if (!find()) {
    const training = runs.find(({ task }) => isActive(task));
    view.choose(training ? "run" : "set", (training ?? sets[0])?.name);
  }
  setText($("training-folder"), `Kept in ${overview.folder}`);
  showList($("sets"), "set", sets, setWords);
  showList($("runs"), "run", runs, shortRunWords);
  const chosen = view.current;
  if (chosen.kind === "run") {
    await showRun(find(), overview);
  } else {
    const songs = await showSet(find(), overview);
    showForm(songs, overview);
  }
  if (view.current === chosen) [$("set").hidden, $("run").hidden] = [chosen.kind !== "set", chosen.kind !== "run"];
  return working;
}

let timer;
let queue = Promise.resolve();
let lastProblem = null;

/** One update at a time, so that an old answer never overwrites a newer one. */
export function refresh() {
  return (queue = queue.then(async () => {
    clearTimeout(timer);
    let working = false;
    try {
      working = await update();
      lastProblem = null;
    } catch (error) {
      if (error instanceof TypeError) reportError(error);
      // The bar says when the server is gone or locked, and what was deleted elsewhere leaves the list at the next update.
      if (isVisible() && error.status && ![401, 404].includes(error.status) && error.message !== lastProblem) showError(error);
      lastProblem = error.message;
    }
    timer = setTimeout(refresh, !isVisible() ? AWAY_MS : working ? WORKING_MS : IDLE_MS);
  }));
}
view.refresh = refresh;

$("new-set").onclick = (event) => event.detail < 2 && newSet().then(() => $("set-name").select(), showError);

document.addEventListener("visibilitychange", () => isVisible() && refresh());
