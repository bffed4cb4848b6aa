// A plan goes into the form, where it can be edited before it is rendered.

import { $ } from "../shell/shell.js";
import { replaceDraft, saveDraft } from "./drafts.js";
import { inputs, isAsWritten, showForm, values, written } from "./form.js";

const FIELDS = ["caption", "lyrics", "bpm", "duration", "keyscale", "timesignature", "vocal_language"];

/** The fields that the planner is free to write again. Inspire has a new idea for all that it wrote and that was not edited. */
export const openFields = (mode) => (mode === "inspire" ? FIELDS.filter((name) => name !== "caption" && isAsWritten(name)) : []);

/** `record` is the job that wrote `plan`. Its values are those of the form at that time. */
export function showPlan(plan, { route, fields, values: asked, task = asked.task }) {
  const planned = Object.fromEntries(FIELDS.map((name) => [name, plan[name] === "unknown" ? "" : (plan[name] ?? "")]));
  const audio_codes = plan.audio_codes ?? "";
  const theirs = route === "understand" ? [] : FIELDS.filter((name) => name in fields && asked[name] !== written(asked).fields[name]);
  replaceDraft({ ...asked, ...planned, task, audio_codes, keep_codes: Boolean(audio_codes), plan: false });

  const now = values();
  const wrote = FIELDS.filter((name) => now[name] && !(theirs.includes(name) && now[name] === asked[name]));
  const coded = audio_codes ? FIELDS.filter((name) => !["caption", "duration"].includes(name)) : [];
  const pick = (names) => Object.fromEntries(names.map((name) => [name, now[name]]));
  inputs.written.value = JSON.stringify({ fields: pick(wrote), coded: pick(coded) });
  $("more").open = true;
  showForm();
  saveDraft();
  $("news").textContent = "The plan is in the form. Edit it, or make a take of it.";
}
