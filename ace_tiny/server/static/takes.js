// A take as a card: its sound, its request, and what can be done with them.

import { $, confirmed } from "../shell/shell.js";
import { Player } from "./player.js";
import { forget, read, write } from "./store.js";

const TASKS = { text2music: "Created", repaint: "Repainted", cover: "Cover", extract: "Extracted", lego: "Added", complete: "Completed" };

export const UNDO_MS = 10 * 60_000;

const shown = new Set();

export const hasTake = (id) => shown.has(id);
export const titleOf = ({ caption, track }) => caption?.trim() || track || "Untitled";
export const shortName = (model) => model.replace(/^acestep-v15-|\.gguf$/g, "");

export function showTake(take, { onRepaint, onReuse }) {
  const card = $("take-template").content.firstElementChild.cloneNode(true);
  const part = (selector) => card.querySelector(selector);
  const fields = JSON.parse(take.text);
  const [title, player] = [titleOf(fields), new Player(take)];
  const region = fields.task_type === "repaint" && [fields.repainting_start ?? 0, fields.repainting_end ?? take.seconds];
  const facts = [
    `${TASKS[fields.task_type] ?? fields.task_type}${region ? ` from ${region[0]} to ${region[1]} s` : ""}`,
    fields.bpm && `${fields.bpm} bpm`,
    fields.keyscale,
    shortName(fields.synth_model),
    fields.adapter,
    `seed\u00a0${fields.seed}`,
  ];
  const stem = title.toLowerCase().match(/[\p{L}\p{N}]+/gu)?.join("-").slice(0, 48) ?? "take";
  const name = `${stem}-${fields.seed}.${take.extension}`;
  const requestUrl = URL.createObjectURL(new Blob([take.text], { type: "application/json" }));

  Object.assign(part("h3"), { textContent: title, title });
  part(".facts").textContent = facts.filter(Boolean).join(" · ");
  part(".warnings").textContent = take.warnings?.join(" ") ?? "";
  part(".slot").append(player.root);
  if (region) player.mark(region.map((seconds) => seconds - Math.min(0, region[0])));
  part("pre").textContent = take.text;
  Object.assign(part(".audio"), { href: player.url, download: name });
  Object.assign(part(".json"), { href: requestUrl, download: `${name}.json` });
  part(".repaint").onclick = () => onRepaint({ ...take, name: title }, fields);
  part(".reuse").onclick = () => onReuse(fields);
  const mark = `deleted-${take.id}`; // the time of its deletion
  const deleted = () =>
    offerUndo(card, title, mark, async () => {
      player.close();
      URL.revokeObjectURL(requestUrl);
      await forget("takes", take.id);
    });
  confirmed(part(".remove"), "Really?", () => {
    player.pause();
    write(mark, Date.now());
    deleted().focus({ preventScroll: true });
  });
  shown.add(take.id);
  $("takes").prepend(card);
  if (read(mark)) deleted();
}

/** An Undo button takes the card's place, here and on later pages. When its time is up, `erase` is called. */
function offerUndo(card, title, mark, erase) {
  const row = $("deleted-template").content.firstElementChild.cloneNode(true);
  const [button, deletedAt] = [row.querySelector("button"), read(mark)];
  const expire = async () => {
    row.remove();
    if (read(mark) !== deletedAt) return; // Another tab has undone it, or erased it.
    await erase();
    write(mark, null);
  };
  const timer = setTimeout(expire, Math.max(0, (deletedAt ?? Date.now()) + UNDO_MS - Date.now()));
  row.querySelector("span").textContent = `Deleted: ${title}`;
  button.onclick = () => {
    clearTimeout(timer);
    write(mark, null);
    row.replaceWith(card);
    card.querySelector("button").focus({ preventScroll: true });
  };
  card.replaceWith(row);
  return button;
}
