// The two sounds that a request may bring, its source and its timbre, and the region to repaint.
// Each is a take of the library, whose id is in a hidden input of the form.

import { $, element, showError } from "../shell/shell.js";
import { findTake, uploadFile } from "./library.js";
import { Player } from "./player.js";

const ACCEPTED = "audio/*,.wav,.flac,.mp3,.ogg,.opus,.m4a,.webm";
const form = $("order");
const edges = [form.elements.repainting_start, form.elements.repainting_end];

const changed = () => form.dispatchEvent(new Event("input", { bubbles: true }));

/** Files come by pressing `button`, or by a drop on `area`. */
export function takeFiles(area, button, multiple, onFiles) {
  const picker = element("input", { type: "file", accept: ACCEPTED, multiple, hidden: true });
  area.append(picker);
  button.onclick = () => picker.click();
  picker.onchange = () => {
    onFiles([...picker.files]);
    picker.value = "";
  };
  area.ondragover = area.ondragleave = area.ondrop = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    area.classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") onFiles([...event.dataTransfer.files]);
  };
}

class Sound {
  take = null;
  player = null;
  uploading = false;
  #shownId = null;
  #root;
  #input;
  #hint;
  #onChosen;

  constructor(name, hint, onChosen = () => {}) {
    [this.#root, this.#input, this.#hint, this.#onChosen] = [$(name), form.elements[name], hint, onChosen];
    this.button = this.#root.querySelector(".choose");
    takeFiles(this.#root, this.button, false, ([file]) => file && this.#upload(file));
    this.#root.querySelector(".drop")?.addEventListener("click", () => (this.choose(null), this.button.focus()));
  }

  choose(take) {
    this.#input.value = take?.id ?? "";
    this.show(take);
    if (take) this.#onChosen(take);
    changed();
  }

  /** Show the take that the input names. With `again`, ask anew for one that was not to be had. */
  async follow(again = false) {
    const id = this.#input.value;
    if (id === this.#shownId && !(again && id && !this.take)) return;
    if (id !== this.#shownId) this.show(null, id);
    if (!id) return;
    const found = await findTake(id).catch((error) => error);
    if (id !== this.#input.value || this.take) return;
    if (found instanceof Error) return this.#say(found.status === 404 ? "No longer in the library" : "Waiting for the server");
    this.show(found);
    changed();
  }

  show(take, id = take?.id ?? "") {
    this.player?.close();
    [this.take, this.player, this.#shownId] = [take, take && new Player(take), id];
    this.#root.querySelector(".slot").replaceChildren(...(take ? [this.player.root] : []));
    this.#root.querySelector(".drop")?.toggleAttribute("hidden", !id);
    this.#say(take?.title ?? (id ? "" : this.#hint));
  }

  #say(words) {
    this.#root.querySelector(".sound-name").textContent = words;
  }

  async #upload(file) {
    showError("");
    this.uploading = true;
    this.#say(`Uploading ${file.name}`);
    const take = await uploadFile(file).catch(showError);
    this.uploading = false;
    if (!take) return this.#say(this.take?.title ?? this.#hint);
    this.choose(take);
    document.dispatchEvent(new Event("library-changed"));
  }
}

export const middleThird = ({ seconds }) => [1, 2].map((thirds) => Number(((thirds * seconds) / 3).toFixed(2)));

function setRegion(seconds) {
  edges.forEach((edge, index) => (edge.value = Number(seconds[index].toFixed(2))));
  changed();
}

export const source = new Sound("source", "", (take) => setRegion(middleThird(take)));
export const reference = new Sound("reference", "Sound like a recording");

export function offerRegion(repainting) {
  const offered = repainting && form.elements.source.value;
  $("region").hidden = !offered;
  for (const edge of edges) edge.disabled = !offered;
  source.player?.mark(offered ? edges.map((edge) => edge.valueAsNumber || 0) : null, offered ? setRegion : null);
}
