// The form: its values by name, the request that they make, and messages in the words of its labels.

import { $, element } from "../shell/shell.js";
import { offerRegion, source } from "./source.js";
import { shortName } from "./takes.js";

const STEM_TASKS = ["extract", "lego", "complete"];
const TASKS = {
  text2music: ["Make a take", "A new track from a description."],
  repaint: ["Repaint the region", "Compose part of a recording afresh, and keep the rest."],
  cover: ["Make a cover", "The same song in another style."],
  stems: ["Make the stem", "Take out or add an instrument. This needs a base or sft model."],
};

export const form = $("order");
export const inputs = form.elements;
const names = [...new Set([...inputs].map((input) => input.name).filter(Boolean))];
const property = (name) => (inputs[name].type === "checkbox" ? "checked" : "value");
let hasPlanner = false;

/** Those of hidden inputs too, and the source's id. */
export const values = () => ({ ...Object.fromEntries(names.map((name) => [name, inputs[name][property(name)]])), source: source?.id });
export const BLANK = values();

export function setValues(given) {
  for (const name of names) {
    const value = given[name] ?? BLANK[name];
    if (inputs[name].options) choose(inputs[name], value);
    else inputs[name][property(name)] = value;
  }
  showTask();
}

/** A choice that the server no longer offers stays, so that no other takes its place unseen. */
function choose(select, value) {
  if (![...select.options].some((option) => option.value === value)) select.add(element("option", { value }, shortName(value)));
  select.value = value;
}

export function offer({ models, adapters }) {
  hasPlanner = models.lm.length > 0;
  const lists = [[inputs.synth_model, models.dit, `Default (${shortName(models.dit[0] ?? "")})`], [inputs.adapter, adapters, "Default"]];
  for (const [select, choices, usual] of lists) {
    const chosen = select.value;
    select.replaceChildren(new Option(usual, ""), ...choices.map((name) => new Option(shortName(name), name)));
    choose(select, chosen);
  }
  showTask();
}

export function showTask() {
  const task = inputs.task.value;
  const lacking = { planning: !hasPlanner, codes: !inputs.audio_codes.value };
  [$("make").textContent, $("task-hint").textContent] = TASKS[task];
  for (const group of document.querySelectorAll("[data-tasks]")) {
    group.hidden = !group.dataset.tasks.split(" ").includes(task) || Boolean(lacking[group.id]);
    for (const input of group.querySelectorAll("[name]")) input.disabled = group.hidden;
  }
  const planned = inputs.plan.checked && !inputs.plan.disabled;
  inputs.caption.required = task !== "stems";
  inputs.lyrics.placeholder = planned ? "Leave empty to have them written" : "Leave empty for an instrumental";
  inputs.duration.placeholder = planned ? "any" : "30";
  offerRegion(task === "repaint");
}

/** The values that make a take again. Its request leaves out each field that is at the server's default. */
export function valuesOf(fields) {
  const stems = STEM_TASKS.includes(fields.task_type);
  return {
    output_format: "mp3",
    ...(fields.task_type === "repaint" && { repainting_start: 0, repainting_end: fields.duration }),
    ...fields,
    task: stems ? "stems" : fields.task_type,
    stem_task: stems ? fields.task_type : null,
    lyrics: fields.lyrics === "[Instrumental]" ? "" : fields.lyrics,
    vocal_language: fields.vocal_language === "unknown" ? "" : fields.vocal_language,
    keep_codes: Boolean(fields.audio_codes),
  };
}

/** The route and the request. The seed is chosen here, so that a job that is sent again makes the same takes. */
export function order() {
  const { task, stem_task, plan, keep_codes, audio_codes, ...given } = Object.fromEntries(new FormData(form));
  const seed = given.seed || Math.floor(Math.random() * 2 ** 32);
  return [plan ? "lm" : "synth", { ...given, ...(keep_codes && { audio_codes }), seed, task_type: stem_task ?? task }];
}

const labelOf = (input) => input?.labels?.[0]?.querySelector("span")?.textContent;
const TASK_NAMES = Object.fromEntries([
  ...[...inputs.task].map((radio) => [radio.value, labelOf(radio)]),
  ...[...inputs.stem_task.options].map((option) => [option.value, option.text]),
]);
const OTHER_NAMES = { audio: "Source", audio_codes: "Keep the take's plan" };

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

function showProblem(input, message) {
  markWrong(input);
  input.focus();
  $("problem").textContent = message;
  $("problem").scrollIntoView({ block: "nearest" });
}

export function clearProblem() {
  for (const input of document.querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
  $("problem").textContent = "";
}

/** Whether the form can be sent. If not, the first fault is shown, and unfolded if need be. */
export function checkValues() {
  clearProblem();
  const wrong = [...inputs].find((input) => input.willValidate && !input.validity.valid);
  if (wrong) showProblem(wrong, `“${labelOf(wrong)}” ${rule(wrong)}.`);
  else if (inputs.task.value !== "text2music" && !source) showProblem($("choose"), "This task works on a recording. Upload one first.");
  return !$("problem").textContent;
}

function rule({ validity, min, max, step }) {
  if (validity.valueMissing) return "is empty. Describe the music";
  return `must be a ${step === "any" ? "" : "whole "}number from ${min} to ${Number(max).toLocaleString("en")}`;
}

/** Unfold and mark the inputs that a refusal names. It may come late, so the focus stays where it is. */
export function markRefused(message) {
  for (const input of inputs) {
    if (message.includes(`\`${input.name}\``) || message.includes(`is not a ${labelOf(input)?.toLowerCase()}.`)) markWrong(input);
  }
}

// A plan fixes the length, and the planner would write another.
inputs.duration.oninput = inputs.plan.oninput = () => (inputs.keep_codes.checked = false);
inputs.keep_codes.oninput = () => {
  inputs.plan.checked = false;
  if (inputs.keep_codes.checked) inputs.duration.value = inputs.audio_codes.value.split(",").length / 5;
};
