// Which set or run is shown, and the line that offers to undo a deletion.

import { $, showError } from "../shell/shell.js";
import { ask } from "./api.js";

const KEY = "ace-tiny-training-view";
const UNDO_MS = 30_000;

function remembered() {
  try {
    return JSON.parse(localStorage.getItem(KEY));
  } catch {
    return null; // A browser may forbid storage.
  }
}

export const view = {
  current: remembered(),

  /** It rises whenever the server's files may have changed, so that a set is read again. */
  changes: 0,

  /** Ask the server again, and show the answer. overview.js provides it. */
  refresh: null,

  shows(kind, name) {
    return this.current?.kind === kind && this.current.name === name;
  },

  choose(kind, name) {
    if (this.shows(kind, name)) return;
    this.current = { kind, name };
    try {
      localStorage.setItem(KEY, JSON.stringify(this.current));
    } catch {} // Then the page opens at the first set.
  },

  open(kind, name) {
    this.choose(kind, name);
    return this.refresh();
  },
};

/** A handler that does something at the server, and then shows the result or the refusal. A second press meanwhile does nothing. */
export function acting(act) {
  let isBusy = false;
  return async (event) => {
    event?.preventDefault();
    if (isBusy || event?.detail > 1) return;
    isBusy = true;
    try {
      await act(event);
    } catch (error) {
      showError(error);
    }
    view.changes++;
    await view.refresh();
    isBusy = false;
  };
}

/** Delete what is at `route`, and offer to bring it back into the view that it was deleted from. */
export async function deleteWithUndo(route, words) {
  const { kind, name } = view.current;
  const { undo } = await ask("DELETE", route);
  const [line, button] = [$("undone"), $("undone").querySelector("button")];
  line.querySelector("span").textContent = words;
  line.hidden = false;
  button.onclick = acting(async () => {
    await ask("POST", `training/undo?id=${undo}`);
    line.hidden = true;
    view.changes++;
    await view.open(kind, name);
    $(kind === "run" ? "run-name" : "add-songs").focus();
  });
  button.focus();
  clearTimeout(undoTimer);
}

// It stays while it has the focus, and for a while after.
let undoTimer;
$("undone").addEventListener("focusin", () => clearTimeout(undoTimer));
$("undone").addEventListener("focusout", () => (undoTimer = setTimeout(() => ($("undone").hidden = true), UNDO_MS)));

$("undone").lastElementChild.onclick = () => {
  $("undone").hidden = true;
  $($("run").hidden ? "add-songs" : "run-name").focus({ preventScroll: true });
};
