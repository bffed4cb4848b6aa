// Joins the Studio's parts: what each button of the form and of a take does, the keys, and the start.

import { $, repeats, request, showError, showLink, showUntrained } from "../shell/shell.js";
import { markSafe, openDraft, replaceDraft, same, saveDraft, typedWords } from "./drafts.js";
import { BLANK, checkValues, clearProblem, form, inPageWords, inputs, offer, setValues, showForm, showProblem, submitted, values } from "./form.js";
import { Job } from "./jobs.js";
import { parseRequest } from "./library.js";
import "./log.js";
import { moveStoredTakes } from "./migration.js";
import { extensionOrder, formOrder, planOrder, reuseValues, sourceValues, understandOrder, variationOrder } from "./orders.js";
import { checkPiece, goLive } from "./piece.js";
import { openFields, showPlan } from "./plans.js";
import { middleThird, reference, source } from "./sounds.js";
import { newId, read, recall, write } from "./store.js";
import { announce, focusSearch, openList, refresh } from "./take_list.js";
import { isTyping } from "./takes.js";

const CHECK_MS = 5000;

const jobHooks = {
  onTakes: (ids, record) => (markSafe(record.values), announce(ids, record.title)),
  onReuse: (given) => (replaceDraft(given), inputs.caption.focus()),
  onPlan: showPlan,
  wantsPlan: (record) => same(record.values, values()) && record.values.task === inputs.task.value,
};

const send = (order) => new Job({ id: newId(), madeAt: Date.now(), ...order }, jobHooks).start();

/** Put a take in the form as the source of `task`. Words that were typed for it stay, and so does the caption if it has none. */
function workOn(take, task) {
  const [repainting_start, repainting_end] = middleThird(take);
  const given = { ...sourceValues(take, task), repainting_start, repainting_end };
  replaceDraft({ caption: inputs.caption.value, ...given, ...typedWords() }, given);
  source.show(take);
  showForm();
  (task === "repaint" ? $("source").querySelector("canvas") : inputs.caption).focus();
}

const NO_CAPTION = "This recording has no caption. Describe its music here";

const takeHooks = {
  inWords: inPageWords,
  vary: (take) => send(variationOrder(take, Number($("variance").value))),
  extend(take) {
    if (take.fields?.caption) return send(extensionOrder(take, Number($("extension").value)));
    workOn(take, "extend");
    if (!inputs.caption.value) showProblem(inputs.caption, `${NO_CAPTION}.`);
  },
  live(take) {
    if (take.fields?.caption) return goLive(take);
    if (inputs.caption.value.trim()) return goLive(take, inputs.caption.value);
    showProblem(inputs.caption, `${NO_CAPTION}, and press Go live again.`);
  },
  reuse(take) {
    replaceDraft(reuseValues(take), reuseValues(take));
    inputs.caption.focus();
  },
  repaint: (take) => workOn(take, "repaint"),
  cover: (take) => workOn(take, "cover"),
  timbre: (take) => (reference.choose(take), $("reference").querySelector(".player button").focus()),
  describe: (take) => send({ ...understandOrder(submitted(), take), values: values(), task: "text2music" }),
};

const isRepeat = repeats();
let lastSent = null;

/** Send the form, unless this only repeats the press before it. */
function sendForm(event, purpose, order) {
  const sent = JSON.stringify([purpose, values()]);
  if ((isRepeat(event) && sent === lastSent) || !checkValues()) return;
  lastSent = sent;
  send({ ...order(submitted()), values: values() });
}

form.onsubmit = (event) => (event.preventDefault(), sendForm(event, "make", formOrder));
for (const button of $("planning").querySelectorAll("button")) {
  button.onclick = (event) => sendForm(event, button.value, (given) => planOrder(given, button.value, openFields(button.value)));
}
$("understand").onclick = () => source.take && send({ ...understandOrder(submitted(), source.take), values: values() });
$("clear").onclick = () => (replaceDraft(BLANK), inputs.caption.focus());
$("open").onclick = () => $("request-file").click();
$("request-file").onchange = ({ target }) => openRequest(target.files[0]).catch((error) => showError(inPageWords(error.message))).finally(() => (target.value = ""));

/** The server reads the file, since it knows the official app's fields too. The source and the timbre stay. */
async function openRequest(file) {
  const { requests, warnings } = parseRequest(await (await request("parse", { method: "POST", body: file })).text());
  const given = reuseValues({ fields: requests[0], left_open: [], source: inputs.source.value, reference: inputs.reference.value });
  replaceDraft(given, given);
  if (requests.length > 1) warnings.push(`This is the first of the file's ${requests.length} requests.`);
  showError(warnings.map(inPageWords).join(" "));
  inputs.caption.focus();
}

// The region's inputs belong to the form, but lie outside it.
$("studio").oninput = ({ target }) => (target.form ?? target) === form && (showForm(), clearProblem(), saveDraft());

// Cards come and go, so the second half of a double click may land on another card's button.
$("studio").addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button") || event.target.closest(".player")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

document.addEventListener("keydown", (event) => {
  if ($("studio").hidden) return;
  const submits = event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.target.closest("a");
  const act = submits ? () => form.requestSubmit() : !isTyping(event) && { "/": focusSearch, c: () => inputs.caption.focus() }[event.key?.toLowerCase()];
  if (!act) return;
  event.preventDefault();
  act();
});
$("skip").onclick = (event) => (event.preventDefault(), focusSearch());

for (const select of $("one-click").querySelectorAll("select")) {
  select.value = read(select.id) ?? select.value;
  select.onchange = () => write(select.id, select.value);
}

let knownProps = null;

async function loadProps() {
  const text = await (await request("props", { signal: AbortSignal.timeout(2 * CHECK_MS) })).text();
  if (text === knownProps) return;
  const props = JSON.parse((knownProps = text));
  offer(props);
  showUntrained(props.untrained);
}

async function check(wasDown) {
  let down = false;
  try {
    await Promise.all([loadProps(), checkPiece()]);
    showLink("Ready", "good");
    if (wasDown) refresh();
    for (const sound of [source, reference]) sound.follow(true);
  } catch (error) {
    down = true;
    showLink(error.status === 401 ? "Locked" : "Reconnecting", "bad");
    if (error.status === 401) return showError(error);
  }
  setTimeout(check, CHECK_MS, down);
}

// The Training tab says so, with the adapter's name, its trigger word and the caption of its previews.
document.addEventListener("adapter-exported", ({ detail }) => {
  const [{ adapter, trigger }, words] = [detail, inputs.caption.value || detail.caption];
  setValues({ ...values(), adapter, synth_model: "", caption: words.includes(trigger) ? words : `${trigger}, ${words}` });
  inputs.adapter.closest("details").open = true;
  inputs.adapter.focus();
  saveDraft();
  loadProps().catch(showError);
});

openDraft();
openList(takeHooks);
check(false);
const jobs = (await recall("jobs")).map((record) => new Job(record, jobHooks));
await moveStoredTakes(refresh); // First, since a job may name a source that is still in the browser.
for (const sound of [source, reference]) sound.follow(true);
for (const job of jobs) job.resume();
