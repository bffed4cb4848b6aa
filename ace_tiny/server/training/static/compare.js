// A run's checkpoints: two previews side by side, the list with each one's loss, and what can be done with the chosen one.

import { $, element, url } from "../shell/shell.js";
import { ask, runRoute, setText, syncChildren } from "./api.js";
import { playerOf } from "./sounds.js";
import { acting } from "./view.js";

let run = null; // { name, detail, onChoice }

const nameOf = (step) => (step ? `Step ${step.toLocaleString("en")}` : "Base model");
const routeOf = (step, what) => `${runRoute(run.name)}/checkpoints/${step}/${what}`;

/** A choice of checkpoint, and its preview. Until one is picked, it follows the `usual` one. */
class Side {
  picked = null;
  step = null;
  player = null;
  #route;

  constructor(root, usual) {
    Object.assign(this, { usual, select: root.querySelector("select"), slot: root.querySelector(".sound-slot") });
    this.select.onchange = () => this.pick(Number(this.select.value));
    for (const type of ["focusin", "pointerdown"]) {
      this.slot.addEventListener(type, () => (this.picked = this.step)); // A new checkpoint must not replace what is being heard.
    }
  }

  /** If it was playing, the new preview goes on from the same moment. */
  pick(step) {
    const from = this.player?.playing ? this.player.position : null;
    this.picked = step;
    show();
    if (from !== null) this.player?.playFrom(from);
  }

  show(checkpoints) {
    const checkpoint = checkpoints.find(({ step }) => step === this.picked) ?? this.usual(checkpoints);
    this.step = checkpoint.step;
    syncChildren(this.select, checkpoints.map(({ step }) => step), (step) => new Option(nameOf(step), step));
    if (this.select.value !== String(this.step)) this.select.value = this.step;

    const route = checkpoint.preview ? routeOf(this.step, "preview") : null;
    if (route === this.#route) return;
    this.#route = route;
    this.player?.close();
    this.player = route && playerOf(route, routeOf(this.step, "waveform"), 0);
    this.slot.replaceChildren(this.player?.root ?? element("p", { className: "muted" }, "This checkpoint has no preview."));
  }

  reset() {
    this.player?.close();
    [this.picked, this.player, this.#route] = [null, null, undefined];
  }
}

const a = new Side($("side-A"), (checkpoints) => checkpoints[0]);
const b = new Side($("side-B"), (checkpoints) => checkpoints.findLast(({ step, preview }) => step && preview) ?? checkpoints.at(-1));

export const chosenStep = () => b.step;

export function showCheckpoints(name, detail, isNew, onChoice) {
  if (isNew) {
    for (const side of [a, b]) side.reset();
    setText($("export-news"), "");
  }
  run = { name, detail, onChoice };
  $("compare").hidden = !detail.checkpoints.length;
  if (detail.checkpoints.length) show();
}

function show() {
  const { checkpoints, preview_caption } = run.detail;
  for (const side of [a, b]) side.show(checkpoints);
  const hasPreviews = checkpoints.some(({ preview }) => preview);
  setText($("heard-caption"), hasPreviews ? `Every preview is “${preview_caption}”, from the same seed.` : "");
  $("swap").disabled = !a.player || !b.player;

  $("results").hidden = !b.step;
  setText($("use-run"), `Use step ${b.step.toLocaleString("en")} in the Studio`);
  for (const form of ["peft", "comfyui"]) $(`get-${form}`).href = url(routeOf(b.step, form));
  showList(checkpoints.toReversed());
  run.onChoice();
}

function showList(newestFirst) {
  const base = newestFirst.find(({ step }) => !step)?.loss;
  const lowest = Math.min(...newestFirst.map(({ loss }) => loss ?? Infinity));
  const make = (step) => {
    const radio = element("input", { type: "radio", name: "checkpoint", onchange: () => b.pick(step) });
    return element("label", {}, radio, element("span", {}, nameOf(step)), element("span"), element("span"), element("span", { className: "good" }));
  };
  syncChildren($("checkpoints"), newestFirst.map(({ step }) => step), make).forEach((row, index) => {
    const [{ step, loss }, [radio, , value, change, best]] = [newestFirst[index], row.children];
    const percent = step && base && loss !== null ? 100 * (loss / base - 1) : null;
    radio.checked = step === b.step;
    setText(value, loss?.toFixed(4) ?? "–");
    setText(change, percent === null ? "" : `${percent > 0 ? "+" : "−"}${Math.abs(percent).toFixed(1)}%`);
    setText(best, step && loss === lowest ? "lowest" : "");
  });
}

$("swap").onclick = () => {
  const [from, to] = a.player.playing ? [a, b] : [b, a];
  [a.picked, b.picked] = [a.step, b.step];
  to.player.playFrom(from.player.playing ? from.player.position : 0);
};

$("use-run").onclick = acting(async () => {
  const { adapter } = await ask("POST", routeOf(b.step, "use"));
  for (const side of [a, b]) side.player?.pause();
  $("studio-tab").click();
  const detail = { adapter, trigger: run.detail.request?.trigger.trim() ?? "", caption: run.detail.preview_caption };
  document.dispatchEvent(new CustomEvent("adapter-exported", { detail }));
});

$("merge-run").onclick = acting(async () => {
  setText($("export-news"), `Writing a model with step ${b.step} merged in. It goes on if you close this page.`);
  try {
    const { path } = await ask("POST", routeOf(b.step, "merge"));
    setText($("export-news"), `Wrote ${path}. Give that folder to --model.`);
  } catch (error) {
    setText($("export-news"), "");
    throw error;
  }
});
