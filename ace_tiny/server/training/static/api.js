// The routes under /training, and the server's states and messages in the page's words.

import { request } from "../shell/shell.js";

export const setRoute = (name) => `training/sets/${encodeURIComponent(name)}`;
export const runRoute = (name) => `training/runs/${encodeURIComponent(name)}`;
export const fileRoute = (set, name, route = "file") => `${setRoute(set)}/${route}?name=${encodeURIComponent(name)}`;

/** The JSON that a route answers with. `body` is sent as JSON. */
export async function ask(method, route, body, options = {}) {
  return (await request(route, { method, body: body && JSON.stringify(body), ...options })).json();
}

export const isActive = (task) => Boolean(task) && !["finished", "stopped", "failed"].includes(task.state);
export const isWorking = ({ sets, runs }) => [...sets, ...runs].some(({ task }) => isActive(task));
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** No more exact than an estimate deserves. */
export function duration(seconds) {
  if (seconds < 57.5) return `${Math.max(5, 5 * Math.round(seconds / 5))} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

const STAGES = { starting: "Starting", loading: "Loading the model", previewing: "Making a preview" };
const AHEAD = { studio: "the Studio", live: "the Live piece", train: "a run", tag: "tagging", prepare: "preparing" };

/** What a task that is not over is doing. */
export function stageWords({ kind, state, stage, done, total, behind }) {
  if (state === "stopping" || state === "pausing") return kind === "train" ? "Saving the step that it has reached" : "Stopping";
  if (behind) return `Waiting for ${AHEAD[behind]}, since one model is in memory at a time. It goes on by itself.`;
  if (stage === "preparing" || stage === "tagging") return `${stage === "tagging" ? "Tagging" : "Preparing"} song ${done + 1} of ${total}`;
  return stage === "training" ? "It goes on if you close this page." : (STAGES[stage] ?? STAGES.starting);
}

const SETTINGS = { steps: "Steps", rank: "Rank", crop: "Crop", batch: "Batch", accumulation: "Accumulation", "learning-rate": "Learning rate" };

/** The trainer names a setting by its flag, and the routes by its field. */
export function inPageWords(message) {
  return message
    .replace(/--([a-z-]+)/g, (flag, name) => (SETTINGS[name] ? `“${SETTINGS[name]}”` : flag))
    .replace(/`(\w+)`/g, (field, name) => (SETTINGS[name] ? `“${SETTINGS[name]}”` : field));
}

/** Setting the same text again would end a selection in it, and make a screen reader repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setProgress(bar, done, total) {
  if (total) Object.assign(bar, { max: total, value: done });
  else bar.removeAttribute("value");
}

/** Bring `list` to one child for each key, in order. Those that stay are not moved, so they keep the focus. */
export function syncChildren(list, keys, make, drop = () => {}) {
  const [wanted, had] = [new Set(keys.map(String)), new Map()];
  for (const child of [...list.children]) {
    if (wanted.has(child.dataset.key)) had.set(child.dataset.key, child);
    else drop(child), child.remove();
  }
  let next = list.firstElementChild;
  return keys.map((key) => {
    const child = had.get(String(key)) ?? make(key);
    child.dataset.key = key;
    if (child === next) next = next.nextElementSibling;
    else list.insertBefore(child, next);
    return child;
  });
}
