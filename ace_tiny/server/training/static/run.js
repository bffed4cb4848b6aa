// A run: its state, figures and graph, stopping and resuming it, its settings and its log.

import { $, element, showError } from "../shell/shell.js";
import { ask, count, duration, inPageWords, isActive, runRoute, setProgress, setText, stageWords } from "./api.js";
import { chosenStep, showCheckpoints } from "./compare.js";
import { drawGraph } from "./graph.js";
import { fillForm } from "./new_run.js";
import { acting, deleteWithUndo, view } from "./view.js";

const STATES = {
  queued: ["Queued", "warn"],
  running: ["Training", "good"],
  pausing: ["Pausing", "warn"],
  paused: ["Paused", "warn"],
  stopping: ["Stopping", "warn"],
  stopped: ["Stopped", ""],
  unfinished: ["Unfinished", ""],
  finished: ["Finished", "good"],
  failed: ["Failed", "bad"],
};
const FIRST_AXIS_STEPS = 50;
const NO_DETAIL = { curves: { loss: [], grad_norm: [], learning_rate: [] }, checkpoints: [], log: [] };

let shown = null; // { view, summary, detail }

/** A run's state, and the step that it has reached, from its line of the overview. */
export function runWords({ state, step, task }) {
  const [label, tone] = STATES[isActive(task) || task?.state === "failed" ? task.state : state];
  return { label, tone, step: (isActive(task) && task.step) || step };
}

export async function showRun(run, overview) {
  const [asked, summary] = [view.current, JSON.stringify(run)];
  // Nothing tells when `ace-tiny train` has taken a step, so a run of its own is read each time.
  if (shown?.view === asked && shown.summary === summary && run.state !== "unfinished" && !$("run").hidden) return;
  const detail = await ask("GET", runRoute(run.name)).catch((error) => {
    if (error.status !== 400) throw error;
    return { ...NO_DETAIL, error: error.message }; // It is damaged, and can still be deleted.
  });
  if (view.current !== asked) return;
  const isNew = shown?.view !== asked;
  shown = { view: asked, summary, detail };
  [$("set").hidden, $("run").hidden] = [true, false]; // The graph needs its size.

  showState(run, detail);
  showLonger(run, detail, overview, isNew);
  showFigures(run, detail);
  showCheckpoints(run.name, detail, isNew, () => showGraph(run, detail));
  showGraph(run, detail);
  showSettings(detail);
  $("curves").onchange = () => showGraph(run, detail);
  $("run-again").hidden = !detail.request;
  $("run-again").onclick = async () => {
    const { song_set } = detail.request;
    fillForm(detail.request);
    if (!overview.sets.some(({ name }) => name === song_set)) showError(`The set “${song_set}” is gone or renamed. Check the songs.`);
    await view.open("set", song_set);
    $("new-run").elements.name.focus();
  };
}

function showState(run, detail) {
  const [{ label, tone, step }, active] = [runWords(run), isActive(run.task)];
  setText($("run-name"), run.name);
  setText($("run-state"), label);
  $("run-state").className = `badge ${tone}`;
  const idle = { stopped: "It resumes from its last checkpoint.", unfinished: "It was begun on the command line, and is resumed there." }[run.state];
  setText($("run-stage"), active ? stageWords(run.task) : (idle ?? ""));
  setProgress($("run-progress"), step, run.task?.state === "running" && !step ? 0 : (run.steps ?? 1));
  setText($("run-error"), active ? "" : inPageWords(detail.error || run.error || detail.outcome?.error || ""));

  const skipped = Object.entries(detail.outcome?.skipped ?? {}).map(([name, reason]) => `${name} was left out. ${reason}`);
  const notices = [
    detail.other_model && "This run was trained on another model than the server's, and is meant for that one.",
    detail.skipped_steps && `${count(detail.skipped_steps, "step")} had gradients that were not finite, and changed nothing.`,
  ];
  setText($("run-notice"), [...notices, ...skipped].filter(Boolean).join(" "));

  const hadFocus = [$("stop-run"), $("resume-run")].find((button) => button === document.activeElement);
  $("stop-run").hidden = !active;
  $("resume-run").hidden = active ? run.task.behind !== "studio" : !detail.request || run.state === "finished";
  setText($("resume-run"), active ? "Resume now" : "Resume");
  if (hadFocus?.hidden) [$("stop-run"), $("resume-run"), $("run-name")].find(({ hidden }) => !hidden).focus();
  $("delete-run").hidden = active;
}

function showLonger(run, { request, settings }, { ranges }, isNew) {
  const [form, wasHidden] = [$("longer"), $("longer").hidden];
  if (isActive(run.task) && form.contains(document.activeElement)) $("stop-run").focus();
  form.hidden = isActive(run.task) || !request || !settings;
  form.querySelector("button").hidden = run.state !== "finished"; // Until then, Resume sends the form.
  if (form.hidden || !(isNew || wasHidden)) return;
  const { steps, learning_rate } = form.elements;
  const isDone = run.state === "finished";
  Object.assign(steps, { min: Math.max(1, run.step + isDone), max: ranges.steps[1], required: true, value: Math.min(run.steps * (isDone ? 2 : 1), ranges.steps[1]) });
  [learning_rate.min, learning_rate.max] = ranges.learning_rate;
  Object.assign(learning_rate, { required: true, value: request.options.learning_rate ?? settings.learning_rate });
}

function showFigures(run, { checkpoints, step_s }) {
  const [{ step }, first, last] = [runWords(run), checkpoints[0]?.loss, checkpoints.at(-1)?.loss];
  const left = run.task?.left_s ?? (step_s && run.task?.state !== "running" ? step_s * (run.steps - step) : null);
  const figures = [
    [step.toLocaleString("en"), run.steps && `of ${run.steps.toLocaleString("en")}`],
    [left ? duration(left) : "–"],
    [last?.toFixed(4) ?? "–", checkpoints.length > 1 && first && `from ${first.toFixed(4)}`],
    [step_s ? `${step_s.toPrecision(step_s < 100 ? 2 : 3)} s` : "–"],
  ];
  $("figures").querySelectorAll("dd").forEach((place, index) => {
    const [value, note] = figures[index];
    place.replaceChildren(value, " ", element("small", {}, note || ""));
  });
}

function showGraph(run, { curves, checkpoints }) {
  const name = $("curves").querySelector(":checked").value;
  const fixed = name === "loss" ? checkpoints.filter(({ loss }) => loss !== null).map(({ step, loss }) => [step, loss]) : [];
  // The axis doubles as the run goes on, so that the start of a long one can be read.
  const reached = Math.max(1, curves.loss.at(-1)?.[0] ?? 0, run.step);
  const steps = Math.max(reached, Math.min(run.steps ?? 1, FIRST_AXIS_STEPS * 2 ** Math.max(0, Math.ceil(Math.log2(reached / FIRST_AXIS_STEPS)))));
  drawGraph({ points: curves[name], fixed, steps, chosen: chosenStep(), isNoisy: name !== "learning_rate" });
  $("legend").hidden = name === "learning_rate";
  $("legend").querySelector(".fixed").hidden = name !== "loss";
}

function showSettings({ settings, request, clips, path, log }) {
  const rows = {
    Songs: clips && `${clips}${request ? `, from ${request.song_set}` : ""}`,
    "Trigger word": request?.trigger,
    Covers: settings && (settings.mlp ? "Attention and MLP" : "Attention"),
    Rank: settings?.rank,
    Alpha: settings?.alpha,
    "Learning rate": settings?.learning_rate,
    Crop: settings && `${settings.crop_s} s`,
    "Batch × accumulation": settings && `${settings.batch} × ${settings.accumulation}`,
    Seed: settings && String(settings.seed),
    Folder: path,
  };
  const known = Object.entries(rows).filter(([, value]) => value);
  if ($("run-settings").textContent !== known.flat().join("")) {
    $("run-settings").replaceChildren(...known.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value))));
  }
  const pane = $("run-log");
  const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 20;
  setText(pane, log.join("\n") || "Nothing since the server started. Each step is in the folder's log.jsonl.");
  if (isAtEnd) pane.scrollTop = pane.scrollHeight;
}

const post = (route, body) => ask("POST", `${runRoute(view.current.name)}/${route}`, body);

$("stop-run").onclick = acting(() => post("stop"));
$("resume-run").onclick = acting(() => ($("longer").hidden ? post("resume") : $("longer").requestSubmit()));
$("longer").onsubmit = acting(() => {
  const { steps, learning_rate } = $("longer").elements;
  return post("resume", { steps: Number(steps.value), learning_rate: Number(learning_rate.value) });
});
$("delete-run").onclick = acting(() => deleteWithUndo(runRoute(view.current.name), `Deleted the run ${view.current.name}`));
