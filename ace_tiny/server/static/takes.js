// A take as a card: its sound, its name, its request, and buttons for what can be done with them.

import { $, confirmed, element, request, showError } from "../shell/shell.js";
import { changeTake, eraseTake, fileUrl } from "./library.js";
import { Player } from "./player.js";

const KINDS = { text2music: "Created", repaint: "Repaint", cover: "Cover", "cover-nofsq": "Cover", extract: "Stem", lego: "Added stem", complete: "Mix" };
const FILES = { "request.json": ["Request as JSON", ".json"], "lyrics.lrc": ["Timed lyrics as LRC", ".lrc"], "latents.vae": ["Latents", ".vae"] };
const KEYS = { v: ".vary", e: ".extend", f: ".favourite", f2: ".rename", delete: ".delete" };
const ACTIONS = ["vary", "extend", "live", "kin", "reuse", "repaint", "cover", "timbre", "describe"];
const THIS_YEAR = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
const OTHER_YEARS = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

export const shortName = (model) => String(model ?? "").replace(/^acestep-(v15|5Hz-lm)-|\.gguf$/g, "");

const when = (date) => (date.getFullYear() === new Date().getFullYear() ? THIS_YEAR : OTHER_YEARS).format(date);
const cut = (text, length = 40) => ([...text].length > length ? `${[...text].slice(0, length - 1).join("")}…` : text);

function kindOf({ fields, extend }) {
  if (!fields) return "Uploaded";
  return fields.retake_variance ? "Variation" : extend ? "Extension" : (KINDS[fields.task_type] ?? "Created");
}

/** The part that was composed, as seconds of the take, if that is not all of it. */
function newPart({ fields, seconds }) {
  if (fields?.task_type !== "repaint") return null;
  const start = fields.repainting_start ?? 0;
  return [start, fields.repainting_end ?? seconds].map((edge) => edge - Math.min(0, start));
}

function factsOf(take) {
  const { fields, parent_title, reference_title } = take;
  const origin = parent_title && parent_title !== take.title ? ` of “${cut(parent_title)}”` : "";
  const facts = [
    reference_title && `timbre of “${cut(reference_title)}”`,
    fields?.bpm && `${fields.bpm}\u00a0bpm`,
    fields?.keyscale,
    shortName(fields?.synth_model),
    fields?.adapter,
    fields?.seed !== undefined && `seed\u00a0${fields.seed}`,
    when(new Date(take.made_at)).replaceAll(" ", "\u00a0"),
  ];
  return [element("b", {}, kindOf(take)), [origin, ...facts.filter(Boolean)].join(" · ")];
}

/** The name of its audio file, and the stem of that. */
function fileName({ title, fields, audio }) {
  const suffix = audio.slice(audio.indexOf("."));
  if (!fields) return title.toLowerCase().endsWith(suffix) ? [title, title.slice(0, -suffix.length)] : [title + suffix, title];
  const words = title.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu)?.join("-").slice(0, 48) ?? "take";
  const stem = [words, fields.seed, fields.retake_seed].filter((part) => part !== undefined).join("-");
  return [stem + suffix, stem];
}

export class TakeCard {
  root = $("take-template").content.firstElementChild.cloneNode(true);
  #part = (selector) => this.root.querySelector(selector);
  #timedLines = null;
  #shown = null;
  #inWords;

  /** `hooks` has a function of the take for each of ACTIONS, `onErased`, and `inWords` to reword a warning. */
  constructor(take, hooks) {
    this.#inWords = hooks.inWords;
    this.player = new Player(take, (seconds) => this.#showSung(seconds));
    this.player.mark(newPart(take));
    this.#part(".slot").append(this.player.root);
    this.show(take);

    for (const action of ACTIONS) this.#part(`.${action}`).onclick = () => hooks[action](this.take);
    this.#part(".favourite").onclick = () => this.#change({ favourite: !this.take.favourite });
    this.#part(".rename").onclick = this.#part("h3").ondblclick = () => this.#rename();
    this.#part(".unfold").onclick = ({ currentTarget }) => {
      currentTarget.ariaExpanded = this.#part(".further").hidden;
      this.#part(".further").hidden = !this.#part(".further").hidden;
    };
    this.#part(".delete").onclick = () => this.#trash(true);
    this.#part(".restore").onclick = () => this.#trash(false);
    confirmed(this.#part(".erase"), "For good?", () => eraseTake(take.id).then(() => hooks.onErased(this), showError));
    this.root.onkeydown = (event) => {
      const selector = KEYS[event.key.toLowerCase()];
      const button = selector && this.#part(selector);
      if (!button || button.hidden || this.take.deleted_at || event.repeat || isTyping(event)) return;
      event.preventDefault();
      button.click();
    };
  }

  /** A take that has just been deleted keeps its place, as a line with a way back. */
  get lingers() {
    return this.root.classList.contains("lingering");
  }

  show(changes) {
    const take = (this.take = { ...this.take, ...changes });
    const [name, stem] = fileName(take);
    const state = JSON.stringify({ ...take, peaks: null, fields: null });
    if (state === this.#shown) return; // A link that is replaced loses the focus.
    this.#shown = state;

    this.root.ariaLabel = take.title;
    this.root.classList.toggle("deleted", Boolean(take.deleted_at));
    if (!take.deleted_at) this.root.classList.remove("lingering");
    this.root.style.setProperty("--depth", take.depth);
    Object.assign(this.#part("h3"), { textContent: this.lingers ? `In the trash: ${take.title}` : take.title, title: take.title });
    this.#part(".facts").replaceChildren(...factsOf(take));
    this.#part(".warnings").textContent = take.warnings.map(this.#inWords).join(" ");
    this.#part(".favourite").ariaPressed = take.favourite;
    this.#part(".vary").hidden = this.#part(".reuse").hidden = !take.fields;
    this.#part(".kin").hidden = !take.parent_title && !take.children;
    Object.assign(this.#part(".audio"), { href: take.url, download: name });
    this.#part("pre").textContent = take.request ?? "";

    const offered = Object.entries(FILES).filter(([file]) => take.files.includes(file));
    const link = ([file, [label, suffix]]) => element("a", { href: fileUrl(take, file), download: (suffix === ".json" ? name : stem) + suffix }, label);
    this.#part(".files").replaceChildren(...offered.map(link));
  }

  focus(options) {
    [...this.root.querySelectorAll(".player button, .restore")].findLast((button) => button.offsetParent).focus(options);
  }

  close() {
    this.player.close();
    this.root.remove();
  }

  #change(change) {
    return changeTake(this.take.id, change).then((take) => (this.show(take), true), showError);
  }

  async #trash(deleted) {
    const take = await changeTake(this.take.id, { deleted }).catch(showError);
    if (!take) return;
    this.player.pause();
    this.root.classList.toggle("lingering", deleted);
    this.show(take);
    this.focus({ preventScroll: true });
    document.dispatchEvent(new Event("library-changed"));
  }

  /** Enter or leaving the field saves, and Escape does not. A name that cannot be saved stays in the field. */
  #rename() {
    const [heading, field] = [this.#part("h3"), this.#part(".name")];
    const end = async (saving, refocus) => {
      field.onblur = null;
      if (saving && field.value !== this.take.title && !(await this.#change({ name: field.value }))) return;
      if (refocus) this.focus();
      [heading.hidden, field.hidden] = [false, true];
      document.dispatchEvent(new Event("library-changed"));
    };
    [heading.hidden, field.hidden, field.value] = [true, false, this.take.title];
    field.onblur = () => end(true, false);
    field.onkeydown = ({ key, isComposing }) => {
      if (!isComposing && (key === "Enter" || key === "Escape")) end(key === "Enter", true);
    };
    field.focus();
    field.select();
  }

  /** The line of the lyrics that is being sung. */
  async #showSung(seconds) {
    if (!this.take.files.includes("lyrics.lrc")) return;
    this.#timedLines ??= request(fileUrl(this.take, "lyrics.lrc")).then(async (response) => timedLines(await response.text()), () => []);
    const line = (await this.#timedLines).findLast(([start]) => start <= seconds);
    this.#part(".sung").textContent = seconds === null ? "" : line?.[1] || "\u00a0";
  }
}

const timedLines = (lrc) => [...lrc.matchAll(/^\[(\d+):([\d.]+)\](.*)$/gm)].map(([, minutes, seconds, words]) => [60 * minutes + Number(seconds), words]);

/** Whether a key belongs to a field or to the browser, and so is no shortcut. */
export function isTyping({ target, ctrlKey, metaKey, altKey }) {
  return ctrlKey || metaKey || altKey || target.matches("textarea, select, input:not([type=radio], [type=checkbox], [type=range])");
}
