// The form: its values by name, what it shows for each task, and messages in the words of its labels.

import { $, element } from "../shell/shell.js";
import { offerRegion, reference, source } from "./sounds.js";
import { shortName } from "./takes.js";

const TASKS = {
  text2music: ["Make a take", "A new track from a description."],
  extend: ["Extend the source", "Compose more after a recording, or with a minus sign before it."],
  repaint: ["Repaint the region", "Compose part of a recording afresh, and keep the rest."],
  cover: ["Make a cover", "The same song in another style."],
  stems: ["Make the stem", "Take out or add an instrument. This needs a base or sft model."],
};
const CODES_A_SECOND = 5;

export const form = $("order");
export const inputs = form.elements;
const named = [...inputs].filter((input) => input.name);
const names = [...new Set(named.map((input) => input.name))];
const property = (name) => (inputs[name].type === "checkbox" ? "checked" : "value");
let hasPlanner = false;
let untimedModels = []; // the choices of model that are known not to time lyrics

/** Those of hidden inputs too. */
export const values = () => Object.fromEntries(names.map((name) => [name, inputs[name][property(name)]]));
export const BLANK = values();

/** Only those that count for the task. */
export const submitted = () => Object.fromEntries(new FormData(form));

/** The last plan: the `fields` that the planner wrote, and the values that its codes were written for, as `coded`. */
export const written = (given = { written: inputs.written.value }) => ({ fields: {}, coded: {}, ...JSON.parse(given.written || "{}") });
export const isAsWritten = (name) => written().fields[name] === inputs[name].value;

export function setValues(given) {
  for (const name of names) {
    const value = given[name] ?? BLANK[name];
    if (inputs[name].options) choose(inputs[name], String(value));
    else inputs[name][property(name)] = value;
  }
  if (!TASKS[inputs.task.value]) inputs.task.value = BLANK.task;
  showForm();
}

/** A choice that the server no longer offers stays, so that no other takes its place unseen. */
function choose(select, value) {
  if (![...select.options].some((option) => option.value === value)) select.add(element("option", { value }, shortName(value)));
  select.value = value;
}

export function offer({ models, adapters, times_lyrics }) {
  untimedModels = times_lyrics ? [] : ["", models.dit[0]];
  hasPlanner = document.body.classList.toggle("has-planner", models.lm.length > 0);
  const lists = { synth_model: models.dit, vae: models.vae, lm_model: models.lm, adapter: adapters };
  for (const [name, choices] of Object.entries(lists)) {
    const [select, chosen] = [inputs[name], inputs[name].value];
    const usual = name === "synth_model" ? `Default (${shortName(choices[0] ?? "")})` : "Default";
    select.replaceChildren(new Option(usual, ""), ...choices.map((choice) => new Option(shortName(choice), choice)));
    choose(select, chosen);
  }
  showForm();
}

const codesSeconds = () => (inputs.audio_codes.value.match(/\d+/g)?.length ?? 0) / CODES_A_SECOND;

/** Bring all that follows from the values up to date. */
export function showForm() {
  const task = inputs.task.value;
  const hasLyrics = inputs.lyrics.value.replace(/\[.*?\]/g, "").trim() || inputs.plan.checked;
  const has = {
    planner: hasPlanner,
    codes: inputs.audio_codes.value || document.activeElement === inputs.audio_codes,
    timing: hasLyrics && !untimedModels.includes(inputs.synth_model.value),
    retakes: inputs.earlier_retakes.value || document.activeElement === inputs.earlier_retakes,
    mp3: inputs.output_format.value === "mp3",
  };
  [$("make").textContent, $("task-hint").textContent] = TASKS[task];
  for (const group of $("studio").querySelectorAll("[data-tasks], [data-needs]")) {
    const { tasks, needs } = group.dataset;
    group.hidden = Boolean((tasks && !tasks.split(" ").includes(task)) || (needs && !has[needs]));
  }
  for (const input of named) {
    input.disabled = Boolean(input.closest("[data-tasks][hidden], [data-needs][hidden]"));
    input.classList.toggle("written", isAsWritten(input.name));
  }

  const planned = inputs.plan.checked && !inputs.plan.disabled;
  if (planned) $("make").textContent = "Plan and make a take";
  inputs.caption.required = task !== "stems";
  inputs.lyrics.placeholder = planned ? "Leave empty to have them written" : "Leave empty for an instrumental";
  inputs.duration.placeholder = planned ? "any" : "30";
  $("understand").hidden = !inputs.source.value;
  for (const sound of [source, reference]) sound.follow();
  offerRegion(task === "repaint");
  showCodes();
  showFolds();
}

function showCodes() {
  const edited = inputs.keep_codes.checked && Object.entries(written().coded).some(([name, value]) => inputs[name].value !== value);
  $("codes-note").className = edited ? "muted warn" : "muted";
  $("codes-note").textContent = edited
    ? "They were written before your edits. Press Plan to write them anew."
    : `They hold the melody and the form, for ${codesSeconds()} s.`;
}

const changedIn = (fold) => [...fold.querySelectorAll("[name]:enabled")].filter(({ name }) => inputs[name][property(name)] !== BLANK[name]);

/** A closed fold says how many of its settings are not the defaults. */
function showFolds() {
  for (const fold of form.querySelectorAll(".folds > details")) {
    const count = changedIn(fold).length;
    fold.querySelector(".changed").textContent = count ? `${count} set` : "";
  }
}

for (const button of form.querySelectorAll(".reset")) {
  button.onclick = () => {
    for (const { name } of changedIn(button.closest("details"))) inputs[name][property(name)] = BLANK[name];
    form.dispatchEvent(new Event("input", { bubbles: true }));
  };
}

const labelOf = (input) => input?.labels?.[0]?.querySelector("span")?.textContent;
const TASK_NAMES = Object.fromEntries([
  ...[...inputs.task].map((radio) => [radio.value, labelOf(radio)]),
  ...[...inputs.stem_task.options].map((option) => [option.value, option.text]),
]);
const OTHER_NAMES = { audio: "Source", ref_audio: "Timbre", audio_codes: "Audio codes" };

/** The server names each field or form part in backticks (see CLIENT_TERMS in messages.py), and the page shows its label there. */
export function inPageWords(message) {
  const label = (name) => OTHER_NAMES[name] ?? labelOf(inputs[name]) ?? name.replaceAll("_", " ");
  return message
    .replace(/(?:[Tt]he (?:form )?part |[Tt]he request's )?`(\w+)`/g, (_, name) => `“${label(name)}”`)
    .replace(/(?<=task )\w+/g, (name) => (TASK_NAMES[name] ? `“${TASK_NAMES[name]}”` : name));
}

function markWrong(input) {
  input.closest("details")?.setAttribute("open", "");
  input.ariaInvalid = true;
}

export function showProblem(input, message) {
  markWrong(input);
  input.focus();
  $("problem").textContent = message;
  $("problem").scrollIntoView({ block: "nearest" });
}

export function clearProblem() {
  for (const input of $("studio").querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
  $("problem").textContent = "";
}

/** Whether the form can be sent. If not, the first fault is shown, and unfolded if need be. */
export function checkValues() {
  clearProblem();
  const wrong = named.find((input) => input.willValidate && !input.validity.valid);
  const awaited = [source, reference].find((sound) => sound.uploading);
  if (wrong) showProblem(wrong, `“${labelOf(wrong)}” ${rule(wrong)}.`);
  else if (awaited) showProblem(awaited.button, "A recording is still being uploaded. Wait for its waveform.");
  else if (!inputs.source.disabled && !inputs.source.value) showProblem(source.button, "This task works on a recording. Upload one first.");
  return !$("problem").textContent;
}

function rule({ validity, min, max, step, maxLength }) {
  if (validity.valueMissing) return "is empty. Describe the music";
  if (validity.tooLong) return `may have ${maxLength} characters`;
  return `must be a ${step === "any" ? "" : "whole "}number from ${min} to ${BigInt(max).toLocaleString("en")}`;
}

/** Unfold and mark the inputs that a refusal names. It may come late, so the focus stays where it is. */
export function markRefused(message) {
  for (const input of named) {
    if (message.includes(`\`${input.name}\``) || message.includes(`is not a ${labelOf(input)?.toLowerCase()}.`)) markWrong(input);
  }
}

// Codes fix the length, and the planner would write others.
inputs.duration.oninput = inputs.plan.oninput = () => (inputs.keep_codes.checked = false);
inputs.keep_codes.oninput = inputs.audio_codes.oninput = () => {
  if (!inputs.keep_codes.checked) return;
  inputs.plan.checked = false;
  inputs.duration.value = codesSeconds() || "";
};
