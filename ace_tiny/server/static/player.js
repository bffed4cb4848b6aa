// A sound as a waveform that plays and seeks, and on which a region can be dragged.

import { $, clock, showError } from "../shell/shell.js";

const [BAR, PITCH] = [2, 3];
const GRIP = 10; // pixels: from an edge of the region, and from a click to a drag
const STEP_S = 2;
const UNPLAYABLE = "Cannot play this: the server does not answer, or this browser lacks its format. Try to download it.";

const scheme = matchMedia("(prefers-color-scheme: light)");

let sounding = null;

export class Player {
  root = $("player-template").content.firstElementChild.cloneNode(true);
  #canvas = this.root.querySelector("canvas");
  #audio = new Audio();
  #redraw = () => this.#draw();
  #resizing = new ResizeObserver(this.#redraw);
  #region = null;
  #onRegion = null;

  /** `peaks` are from 0 to 1. `onTime` is told the position as it moves, and null when the sound stops. */
  constructor({ url, seconds, peaks }, onTime = () => {}) {
    Object.assign(this, { seconds, peaks });
    const [audio, canvas, button] = [this.#audio, this.#canvas, this.root.querySelector("button")];
    Object.assign(audio, { preload: "none", src: url });
    button.onclick = () => (audio.paused ? this.#play() : audio.pause());
    audio.onpause = audio.onplay = () => {
      button.ariaPressed = !audio.paused;
      if (audio.paused) return onTime(null);
      if (sounding !== this) sounding?.#release();
      sounding = this;
    };
    audio.onended = () => this.#seek(0);
    audio.onemptied = () => ((button.ariaPressed = !audio.paused), audio.paused && onTime(null));
    audio.ontimeupdate = () => (this.#draw(), audio.paused || onTime(audio.currentTime));
    scheme.addEventListener("change", this.#redraw);
    canvas.ariaValueMax = Math.round(seconds);
    canvas.onpointerdown = (event) => this.#drag(event);
    canvas.onkeydown = (event) => {
      const step = { ArrowLeft: -STEP_S, ArrowRight: STEP_S, Home: -seconds, End: seconds }[event.key];
      if (!step && event.key !== " ") return;
      event.preventDefault();
      if (step) this.#seek(audio.currentTime + step);
      else button.click();
    };
    this.#resizing.observe(canvas);
  }

  /** Show `region`, as `[start, end]` in seconds or null. With `onRegion`, a drag makes a new one. */
  mark(region, onRegion = null) {
    [this.#region, this.#onRegion] = [region, onRegion];
    this.#canvas.classList.toggle("selecting", Boolean(onRegion));
    this.#draw();
  }

  get playing() {
    return !this.#audio.paused;
  }

  get position() {
    return this.#audio.currentTime;
  }

  playFrom(seconds) {
    this.#audio.currentTime = seconds;
    this.#play();
  }

  pause() {
    this.#audio.pause();
  }

  close() {
    this.pause();
    this.#resizing.disconnect();
    scheme.removeEventListener("change", this.#redraw);
    this.#audio.removeAttribute("src");
    this.#release();
  }

  /** Stop, and keep the position. A sound that is only paused holds on to its connection, and a browser has six. */
  #release() {
    const position = this.#audio.currentTime;
    this.#audio.pause();
    this.#audio.load();
    this.#seek(position);
  }

  #play() {
    if (this.#audio.error) this.#release(); // The server may be back.
    this.#audio.play().catch((error) => error.name === "AbortError" || showError(UNPLAYABLE));
  }

  #seek(seconds) {
    this.#audio.currentTime = Math.min(Math.max(seconds, 0), this.seconds);
    this.#draw();
  }

  #drag(down) {
    const canvas = this.#canvas;
    const { left, width } = canvas.getBoundingClientRect();
    const at = ({ clientX }) => Math.round(100 * Math.min(Math.max((clientX - left) / width, 0), 1) * this.seconds) / 100;
    const held = this.#region?.findIndex((edge) => (Math.abs(edge - at(down)) * width) / this.seconds < GRIP) ?? -1;
    const anchor = held < 0 ? at(down) : this.#region[1 - held];
    let dragged = false;
    canvas.setPointerCapture(down.pointerId);
    canvas.onpointermove = (move) => {
      dragged ||= this.#onRegion && Math.abs(move.clientX - down.clientX) > GRIP / 2;
      if (dragged) this.#onRegion([anchor, at(move)].sort((a, b) => a - b));
    };
    canvas.onpointerup = (up) => dragged || this.#seek(at(up));
    canvas.onlostpointercapture = () => (canvas.onpointermove = canvas.onpointerup = null);
  }

  #draw() {
    const [canvas, now] = [this.#canvas, this.#audio.currentTime];
    this.root.querySelector("span").textContent = clock(now || Math.round(this.seconds));
    Object.assign(canvas, { ariaValueNow: Math.round(now), ariaValueText: clock(now) });
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width) return;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const [pen, style] = [canvas.getContext("2d"), getComputedStyle(canvas)];
    const ink = (name, alpha = 1) => Object.assign(pen, { fillStyle: style.getPropertyValue(`--${name}`), globalAlpha: alpha });
    const x = (seconds) => Math.min(Math.max(seconds / this.seconds, 0), 1) * width;
    const [from, to] = this.#region?.map(x) ?? [0, 0];
    const perPixel = this.peaks.length / width;
    pen.scale(devicePixelRatio, devicePixelRatio);
    ink("cool", 0.14).fillRect(from, 0, to - from, height);
    for (let left = 0; left < width; left += PITCH) {
      const slots = this.peaks.subarray(Math.floor(left * perPixel), Math.ceil((left + PITCH) * perPixel));
      const tall = Math.max(1, Math.max(...slots) * (height - 8));
      if (left < x(now)) ink("accent");
      else if (from <= left && left < to) ink("cool");
      else ink("muted", 0.6);
      pen.fillRect(left, (height - tall) / 2, BAR, tall);
    }
    if (!(this.#region && this.#onRegion)) return;
    for (const edge of [Math.max(from, 1), Math.min(to, width - 1)]) {
      ink("text").fillRect(edge - 1, 0, 2, height);
      pen.beginPath();
      pen.roundRect(edge - 4, height / 2 - 12, 8, 24, 4);
      pen.fill();
    }
  }
}
