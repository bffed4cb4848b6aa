// What is in the form outlasts the page. If no take was made of it, it is set aside before other values take its place.

import { $, confirmed } from "../shell/shell.js";
import { BLANK, clearProblem, form, setValues, values } from "./form.js";
import { newId, read, write } from "./store.js";

const STORAGES = ["sessionStorage", "localStorage"]; // A tab reloads its own draft, and a new tab opens the latest.

let safe = BLANK; // values that can be had again from a take

export const same = (a, b) => Object.keys(BLANK).every((name) => name === "task" || (a[name] ?? BLANK[name]) === (b[name] ?? BLANK[name]));
const aside = () => read("aside") ?? [];

export function saveDraft() {
  for (const storage of STORAGES) write("draft", { values: values(), safe }, storage);
}

export function openDraft() {
  const draft = STORAGES.map((storage) => read("draft", storage)).find(Boolean) ?? { values: BLANK, safe };
  safe = draft.safe;
  setValues(draft.values);
  form.inert = false; // Anything typed before this would have been overwritten.
  showAside();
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
export function replaceDraft(given, fromTake = {}) {
  const [before, wasSafe] = [values(), safe];
  setValues(fromTake);
  safe = values();
  setValues(given);
  clearProblem();
  const after = values();
  const losesNothing = Object.keys(BLANK).every((name) => ["task", "written"].includes(name) || [BLANK[name], after[name]].includes(before[name]));
  if (!losesNothing && !same(before, wasSafe)) write("aside", [{ id: newId(), values: before }, ...aside()]);
  saveDraft();
  showAside();
}

function showAside() {
  $("drafts").hidden = !aside().length;
  $("aside").replaceChildren(
    ...aside().map((draft) => {
      const row = $("aside-template").content.firstElementChild.cloneNode(true);
      const [back, discard] = row.querySelectorAll("button");
      const words = [draft.values.caption, draft.values.lyrics].filter(Boolean).join(" · ") || "No words yet";
      const drop = () => {
        write("aside", aside().filter(({ id }) => id !== draft.id));
        showAside();
        form.elements.caption.focus();
      };
      Object.assign(row.querySelector("p"), { textContent: words, title: words });
      back.onclick = () => (replaceDraft(draft.values), drop());
      confirmed(discard, "Really?", drop);
      return row;
    }),
  );
}
