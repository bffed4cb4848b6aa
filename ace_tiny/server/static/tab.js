import { $, repeats, request, showError, showLink, showUntrained } from "../shell/shell.js";
import { draftSources, markSafe, openDraft, replaceDraft, saveDraft, typedWords } from "./drafts.js";
import { checkValues, clearProblem, form, inputs, offer, order, showTask, values, valuesOf } from "./form.js";
import { Job } from "./jobs.js";
import { keepSource, middleThird, source } from "./source.js";
import { find, forget, newId, recall } from "./store.js";
import { UNDO_MS, showTake, titleOf } from "./takes.js";

const CHECK_MS = 5000;
const SCROLL_MS = 500; // Until then, the second half of a double tap finds the same button under it.

const addTake = (take) =>
  showTake(take, {
    async onReuse(fields) {
      const [given, sourced] = [valuesOf(fields), fields.task_type !== "text2music"];
      replaceDraft(given, sourced ? await find("sources", take.sourceId) : source, given);
      if (sourced && !source) showError("This browser does not have the take's source. Upload it, or press Repaint on its take.");
      inputs.caption.focus();
    },
    async onRepaint(sound, fields) {
      const [repainting_start, repainting_end] = middleThird(sound);
      const given = { ...valuesOf(fields), task: "repaint", seed: "", repainting_start, repainting_end };
      const kept = await keepSource(sound);
      replaceDraft({ ...given, ...typedWords() }, kept, given);
      $("source").querySelector("canvas").focus();
      $("source").scrollIntoView({ block: "nearest" });
    },
  });

const newJob = (record) =>
  new Job(record, {
    onTake: (take, made) => (addTake(take), markSafe(made)),
    onReuse: async (given) => (replaceDraft(given, await find("sources", given.source)), inputs.caption.focus()),
  });

// The region's inputs belong to the form, but lie outside it.
$("studio").oninput = () => (showTask(), clearProblem(), saveDraft());

// Cards come and go, so the second half of a double click may land on another card's button.
$("studio").addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button") || event.target.closest(".player")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

const isRepeat = repeats();
let lastSent = null;

form.onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  form.requestSubmit();
};
form.onsubmit = (event) => {
  event.preventDefault();
  const sent = JSON.stringify(values());
  if ((isRepeat(event) && sent === lastSent) || !checkValues()) return;
  lastSent = sent;
  const [route, fields] = order();
  const sound = fields.task_type === "text2music" ? null : source;
  const job = newJob({ id: newId(), title: titleOf(fields), madeAt: Date.now(), route, fields, values: values(), sourceId: sound?.id });
  setTimeout(() => job.root.scrollIntoView({ block: "nearest" }), SCROLL_MS);
  job.start(sound);
};

async function check(known) {
  try {
    const text = await (await request("props", { signal: AbortSignal.timeout(2 * CHECK_MS) })).text();
    if (text !== known) {
      const props = JSON.parse((known = text));
      offer(props);
      showUntrained(props.untrained);
    }
    showLink("Ready", "good");
  } catch (error) {
    showLink(error.status === 401 ? "Locked" : "Reconnecting", "bad");
    if (error.status === 401) return showError(error);
  }
  setTimeout(check, CHECK_MS, known);
}

/** A new one is spared, since another tab may be about to name it. */
async function forgetUnusedSources(records) {
  const used = new Set([...draftSources(), ...records.flatMap((record) => [record.sourceId, record.values?.source])]);
  for (const { id, madeAt } of await recall("sources")) {
    if (!used.has(id) && Date.now() - madeAt > UNDO_MS) await forget("sources", id);
  }
}

await openDraft();
showTask();
check();
const [takes, jobs] = [await recall("takes"), await recall("jobs")];
takes.forEach(addTake);
for (const record of jobs) newJob(record).resume();
forgetUnusedSources([...takes, ...jobs]);
