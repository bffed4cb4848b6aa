// The graph of a value by step, whose points the pointer and the arrow keys read.

import { $ } from "../shell/shell.js";

const MARGIN = { left: 52, right: 18, top: 10, bottom: 24 };
const TREND_SHARE = 0.06; // of the points, on each side of one, that its trend is the mean of
const STRAY_SHARE = 0.01; // of the points at each end of the range, which may fall outside the picture

const [frame, svg] = [$("graph"), $("graph").firstElementChild];
let data = null;
let cursor = null; // a step

function shape(tag, attributes, text = "") {
  const made = document.createElementNS(svg.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

/** About `most` round numbers from `low` to `high`. */
function ticks(low, high, most, least = 0) {
  const rough = (high - low) / most;
  const gap = Math.max(least, [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((gap) => gap >= rough));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function spelt(value) {
  const rounded = Number(value.toPrecision(4));
  return rounded && Math.abs(rounded) < 0.001 ? rounded.toExponential() : String(rounded);
}

function trend(points) {
  const reach = Math.max(2, Math.round(TREND_SHARE * points.length));
  return points.map(([step], index) => {
    const near = points.slice(Math.max(0, index - reach), index + reach + 1);
    return [step, near.reduce((sum, [, value]) => sum + value, 0) / near.length];
  });
}

/** One spike must not flatten the rest. */
function valueRange({ points, fixed }) {
  const sorted = points.map(([, value]) => value).sort((a, b) => a - b);
  const stray = Math.floor(STRAY_SHARE * sorted.length);
  const values = [...sorted.slice(stray, sorted.length - stray), ...fixed.map(([, value]) => value)];
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const room = (high - low) * 0.06 || Math.abs(high) * 0.1 || 1;
  return [Math.max(0, low - room), high + room];
}

const xOf = (step) => MARGIN.left + (step / data.steps) * (svg.clientWidth - MARGIN.left - MARGIN.right);

/** `points`, and the losses on the `fixed` batch, are of `[step, value]`, and `chosen` is the step of the checkpoint to fill in. */
export function drawGraph(given = data) {
  data = given;
  const { clientWidth: width, clientHeight: height } = svg;
  if (!data || !width) return;
  const { points, fixed, steps, chosen, isNoisy } = data;
  if (!points.length && !fixed.length) {
    $("reading").textContent = "";
    return svg.replaceChildren(shape("text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, "The graph begins with the first step."));
  }

  const [[low, high], floor] = [valueRange(data), height - MARGIN.bottom];
  const yOf = (value) => floor - Math.min(Math.max((value - low) / (high - low), 0), 1) * (floor - MARGIN.top);
  const line = (name, series) => shape("polyline", { class: name, points: series.map(([step, value]) => `${xOf(step)},${yOf(value)}`).join(" ") });
  const dots = fixed.filter(([step]) => step === chosen || fixed.length < width / 12);
  svg.replaceChildren(
    ...ticks(low, high, 5).flatMap((value) => [
      shape("path", { class: "rule", d: `M${MARGIN.left} ${Math.round(yOf(value)) + 0.5}H${xOf(steps)}` }),
      shape("text", { x: MARGIN.left - 8, y: yOf(value) + 4, "text-anchor": "end" }, spelt(value)),
    ]),
    ...ticks(0, steps, width / 90, 1).map((step) => shape("text", { x: xOf(step), y: height - 4, "text-anchor": "middle" }, step)),
    ...(isNoisy ? [line("each", points), line("trend", trend(points))] : [line("trend", points)]),
    line("fixed", fixed),
    ...dots.map(([step, value]) => shape("circle", { class: step === chosen ? "fixed chosen" : "fixed", cx: xOf(step), cy: yOf(value), r: 4 })),
    ...(cursor === null ? [] : [shape("path", { class: "cursor", d: `M${xOf(cursor)} ${MARGIN.top}V${floor}` })]),
  );
}

const readable = () => [...new Set([...data.points, ...data.fixed].map(([step]) => step))].sort((a, b) => a - b);

function read(step = null) {
  cursor = step;
  const [point, checked] = [data.points, data.fixed].map((series) => series.find(([at]) => at === step));
  const parts = [point && spelt(point[1]), checked && `fixed batch ${spelt(checked[1])}`].filter(Boolean);
  $("reading").textContent = step === null ? "" : `Step ${step}: ${parts.join(", ")}`;
  drawGraph();
}

frame.onpointermove = frame.onpointerdown = ({ clientX }) => {
  const distance = (step) => Math.abs(xOf(step) - clientX + svg.getBoundingClientRect().left);
  read(readable().sort((a, b) => distance(a) - distance(b))[0]);
};
frame.onpointerleave = frame.onblur = ({ pointerType }) => pointerType === "touch" || read();
frame.onkeydown = (event) => {
  const steps = readable();
  const move = { ArrowLeft: -1, ArrowRight: 1, PageUp: -20, PageDown: 20, Home: -steps.length, End: steps.length }[event.key];
  if (!move) return;
  event.preventDefault();
  const from = steps.includes(cursor) ? steps.indexOf(cursor) : steps.length;
  read(steps[Math.min(Math.max(from + move, 0), steps.length - 1)]);
};
new ResizeObserver(() => drawGraph()).observe(frame);
