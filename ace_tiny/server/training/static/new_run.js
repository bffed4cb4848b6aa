// The form that starts a run on the set that is shown.

import { $ } from "../shell/shell.js";
import { ask, count, inPageWords, setText } from "./api.js";
import { saveAll } from "./song.js";
import { freeName } from "./song_set.js";
import { acting, view } from "./view.js";

const AUTOMATIC = { alpha: "2 × rank", crop_s: "automatic", batch: "automatic", accumulation: "automatic" };
const MAX_NAME_CHARACTERS = 28; // of up to 4 bytes, which leaves room for a number

const form = $("new-run");
const inputs = form.elements;
const options = [...form.querySelectorAll("input")].filter(({ name }) => !["name", "trigger", "mlp"].includes(name));

export function showForm({ total, uncaptioned }, { defaults, ranges, runs }) {
  form.hidden = !total;
  const stem = [...(view.current.name ?? "")].slice(0, MAX_NAME_CHARACTERS).join("");
  inputs.name.placeholder = freeName((number) => `${stem} v${number}`, runs);
  for (const input of options.filter(({ type }) => type === "number")) {
    input.placeholder = AUTOMATIC[input.name] ?? defaults[input.name];
    [input.min, input.max] = ranges[input.name];
  }
  const isNamed = uncaptioned && !inputs.caption.value.trim() && !inputs.trigger.value.trim();
  setText($("run-hint"), isNamed ? `File names will serve as the captions of ${count(uncaptioned, "song")}.` : "");
}

/** Put an earlier run's settings in the form. */
export function fillForm(request) {
  form.reset();
  for (const input of options) input.value = request.options[input.name] ?? "";
  inputs.trigger.value = request.trigger;
  inputs.mlp.value = request.options.mlp ? "yes" : "";
  form.querySelector("details").open = options.some((input) => input.value && input.closest("details"));
}

function refuse(input, message) {
  input.closest("details")?.setAttribute("open", "");
  input.focus();
  if (input.form) input.ariaInvalid = true;
  $("run-problem").textContent = message;
}

form.oninput = () => {
  for (const input of inputs) input.ariaInvalid = null;
  $("run-problem").textContent = "";
};

form.onsubmit = async (event) => {
  event.preventDefault();
  const wrong = options.find(({ validity }) => !validity.valid);
  if (wrong) {
    const range = `from ${wrong.min} to ${Number(wrong.max).toLocaleString("en")}`;
    return refuse(wrong, `“${wrong.labels[0].firstChild.textContent}” must be a ${wrong.step === "any" ? "" : "whole "}number ${range}.`);
  }
  const unsaved = await saveAll();
  if (unsaved) return refuse(unsaved, "A song has text that is not saved. Correct it first.");
  start();
};

const start = acting(async () => {
  const given = options.filter(({ value }) => value).map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]);
  const body = {
    name: inputs.name.value.trim() || inputs.name.placeholder,
    song_set: view.current.name,
    trigger: inputs.trigger.value,
    options: { ...Object.fromEntries(given), mlp: Boolean(inputs.mlp.value) },
  };
  try {
    const { name } = await ask("POST", "training/runs", body);
    inputs.name.value = "";
    await view.open("run", name);
    $("run-name").focus();
    scrollTo(0, 0);
  } catch (error) {
    $("run-problem").textContent = inPageWords(error.message);
  }
});
