// The recording that a task works on, and the region to repaint.

import { $, showError } from "../shell/shell.js";
import { Player, outline } from "./player.js";
import { find, keep, newId } from "./store.js";

const [MAX_BYTES, MAX_SECONDS] = [255 * 2 ** 20, 600];
const form = $("order");
const edges = [form.elements.repainting_start, form.elements.repainting_end];

let player = null;

/** `{ id, name, blob, seconds, peaks }`, or null. */
export let source = null;
const region = () => edges.map((edge) => edge.valueAsNumber || 0);

function setRegion(seconds) {
  edges.forEach((edge, index) => (edge.value = Number(seconds[index].toFixed(2))));
  form.dispatchEvent(new Event("input", { bubbles: true }));
}

export function offerRegion(repainting) {
  const offered = repainting && player;
  $("region").hidden = !offered;
  for (const edge of edges) edge.disabled = !offered;
  player?.mark(offered ? region() : null, offered ? setRegion : null);
}

export function showSource(sound) {
  player?.close();
  [source, player] = [sound ?? null, sound ? new Player(sound) : null];
  $("source-player").replaceChildren(...(player ? [player.root] : []));
  $("source-name").textContent = sound?.name ?? "";
  $("no-source").hidden = Boolean(sound);
}

/** A source is stored once, however many drafts, jobs and takes name it. */
export async function keepSource({ id, name, blob, seconds, peaks }) {
  const sound = { id, name, blob, seconds, peaks, madeAt: Date.now() };
  if (!(await find("sources", id))) await keep("sources", sound);
  return sound;
}

export const middleThird = ({ seconds }) => [1, 2].map((thirds) => Number(((thirds * seconds) / 3).toFixed(2)));

async function load(file) {
  if (!file) return;
  showError("");
  if (file.size > MAX_BYTES) return showError(`${file.name} is over the limit of 255 MB. Save it as FLAC, or cut it shorter.`);
  const sound = await outline(file).catch(() => null);
  if (!sound) return showError(`Cannot read ${file.name} as audio. Use a whole WAV, FLAC, Ogg, MP3 or AAC file.`);
  if (sound.seconds > MAX_SECONDS) return showError(`${file.name} is longer than the limit of 10 minutes. Cut it shorter.`);
  const blob = new Blob([await file.arrayBuffer()], { type: file.type }); // A copy, since the file may change or move.
  showSource(await keepSource({ ...sound, blob, id: newId(), name: file.name }));
  setRegion(middleThird(sound));
}

$("choose").onclick = () => $("upload").click();
$("upload").onchange = ({ target }) => load(target.files[0]).then(() => (target.value = ""));
$("source").ondragover = $("source").ondragleave = $("source").ondrop = (event) => {
  event.preventDefault();
  $("source").classList.toggle("over", event.type === "dragover");
  if (event.type === "drop") load(event.dataTransfer.files[0]);
};
