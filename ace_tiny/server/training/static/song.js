// One song's card. What is typed is saved as it is typed, and nothing from the server overwrites text that is not saved yet.

import { $ } from "../shell/shell.js";
import { ask, count, fileRoute, setText } from "./api.js";
import { playerOf } from "./sounds.js";
import { acting, deleteWithUndo } from "./view.js";

const TYPING_MS = 600;
const SAVED_MS = 1500;
const KEEPALIVE_CHARACTERS = 10_000; // A browser sends 64 KB at most for a page that has closed.

const unsaved = new Set(); // of songs

/** Save all that was typed. Returns the first input whose text could not be saved, if there is one. */
export async function saveAll() {
  await Promise.all([...unsaved].map((song) => song.save()));
  return $("songs").querySelector("[aria-invalid]");
}

document.addEventListener("visibilitychange", () => document.hidden && saveAll());
addEventListener("beforeunload", (event) => {
  if ([...unsaved].some((song) => song.root.isConnected && song.root.querySelector("[aria-invalid]"))) event.preventDefault();
  saveAll();
});

export class Song {
  root = $("song-template").content.firstElementChild.cloneNode(true);
  #inputs = [...this.root.querySelectorAll("[data-tag]")];
  #typed = new Set(); // the inputs that differ from the server
  #problems = new Map(); // by input
  #saving = Promise.resolve();
  #savedAt = 0;
  #timer;
  #flashTimer;
  #watcher;
  #player;
  #fault = "";

  constructor(set, { name, seconds }, onSaved) {
    Object.assign(this, { name, route: fileRoute(set, name), onSaved });
    // A set may have more songs than a browser has players, so each gets one as it comes near the view.
    this.#watcher = new IntersectionObserver((entries) => {
      if (this.#player || !entries.some(({ isIntersecting }) => isIntersecting)) return;
      this.#player = playerOf(this.route, fileRoute(set, name, "waveform"), seconds ?? 0);
      this.root.querySelector(".sound-slot").append(this.#player.root);
    }, { rootMargin: "100% 0px" });
    this.#watcher.observe(this.root);
    Object.assign(this.root.querySelector("h3"), { textContent: name, title: name });
    this.root.ariaLabel = name;
    this.root.querySelector(".heading button").onclick = acting(async () => {
      await this.save();
      await deleteWithUndo(this.route, `Removed ${name}`);
    });
    for (const input of this.#inputs) {
      input.oninput = () => this.#type(input);
      input.onblur = () => this.save();
      input.onkeydown = (event) => {
        if (event.key !== "Enter" || event.isComposing || event.shiftKey || input.dataset.tag === "lyrics") return;
        event.preventDefault(); // As in a spreadsheet, down to the same field of the next song.
        (this.root.nextElementSibling?.querySelector(`[data-tag="${input.dataset.tag}"]`) ?? input).focus();
        this.save();
      };
    }
  }

  /** `askedAt` is when the server was asked, since what was saved after that is newer. */
  show({ tags, guessed, problem }, askedAt) {
    if (askedAt < this.#savedAt) return;
    for (const input of this.#inputs.filter((input) => !this.#typed.has(input))) {
      const text = String(tags[input.dataset.tag] ?? "");
      if (input.value !== text && !(input === document.activeElement && input.value)) input.value = text;
      input.classList.toggle("guessed", guessed.includes(input.dataset.tag));
    }
    this.#fault = problem;
    this.#showWords();
  }

  get hasCaption() {
    return this.#inputs.some(({ dataset, value }) => ["caption", "custom_tag"].includes(dataset.tag) && value.trim());
  }

  close() {
    this.save();
    this.#watcher.disconnect();
    this.#player?.close();
  }

  save() {
    clearTimeout(this.#timer);
    return (this.#saving = this.#saving.then(() => Promise.all([...this.#typed].map((input) => this.#send(input)))));
  }

  #type(input) {
    this.#typed.add(input);
    unsaved.add(this);
    input.classList.remove("guessed");
    clearTimeout(this.#timer);
    // Half a key or a tempo would be refused, so those wait until the input is left.
    if (input.matches("textarea")) this.#timer = setTimeout(() => this.save(), TYPING_MS);
  }

  async #send(input) {
    const text = input.value;
    try {
      const { tags } = await ask("PATCH", this.route, { [input.dataset.tag]: text }, { keepalive: text.length < KEEPALIVE_CHARACTERS });
      this.#problems.delete(input);
      this.#savedAt = performance.now();
      if (input.value === text) this.#typed.delete(input);
      if (input.value === text && input !== document.activeElement) input.value = tags[input.dataset.tag] ?? "";
      this.#flash(this.#problems.size ? "" : "Saved");
      this.onSaved();
    } catch (error) {
      this.#problems.set(input, `${error.message} It is not saved.`);
      this.#flash("");
    }
    if (!this.#typed.size) unsaved.delete(this);
    input.ariaInvalid = this.#problems.has(input) || null;
    this.#showWords();
  }

  #flash(text) {
    const note = this.root.querySelector(".saved");
    note.textContent = text;
    clearTimeout(this.#flashTimer);
    this.#flashTimer = setTimeout(() => (note.textContent = ""), SAVED_MS);
  }

  #showWords() {
    const lines = this.root.querySelector('[data-tag="lyrics"]').value.split("\n").filter((line) => /^\s*[^\s[]/.test(line));
    setText(this.root.querySelector("summary"), lines.length ? `Lyrics, ${count(lines.length, "line")}: ${lines[0]}` : "No lyrics: an instrumental");
    setText(this.root.querySelector("p.bad"), [this.#fault, ...this.#problems.values()].join(" ").trim());
  }
}
