// Between a take, the form's values and an order: a job's `route`, its request's `fields`, and the takes that it names.
// Seeds are chosen here, so that a job that is sent again makes the same takes.

const STEM_TASKS = ["extract", "lego", "complete"];
const DEFAULT_EXTENSION_S = 30;
const PLANNER_SETTINGS = ["lm_model", "lm_temperature", "lm_cfg_scale", "lm_top_p", "lm_top_k", "lm_negative_prompt"];
// What made a take's own frames, and has no bearing on new ones that are added to it.
const OWN_FIELDS = [
  "task_type", "track", "duration", "audio_codes", "audio_cover_strength", "cover_noise_strength", "repainting_start",
  "repainting_end", "extend", "seed", "retake_variance", "retake_seed", "earlier_retakes",
];

const newSeed = () => Math.floor(Math.random() * 2 ** 32);
const kept = (fields, isKept) => Object.fromEntries(Object.entries(fields).filter(([name, value]) => isKept(name, value)));

export const titleOf = ({ caption, track }) => String(caption ?? "").trim() || track || "Untitled";

/** The take's request, with what its model chose left open again. */
const askedFields = (take) => kept(take.fields ?? {}, (name) => !take.left_open.includes(name));
const styleFields = (take) => kept(askedFields(take), (name) => !OWN_FIELDS.includes(name));
const inheritedName = (take) => (take.fields ? take.name : "");

/** `given` is what the form would submit. */
export function formOrder(given) {
  const { task, stem_task, nofsq, plan, keep_caption, keep_codes, audio_codes, written, source, reference, take_name, ...rest } = given;
  const fields = kept(rest, (name, value) => value !== "" && (plan || !PLANNER_SETTINGS.includes(name)));
  fields.seed ??= newSeed();
  fields.task_type = stem_task ?? { extend: "repaint", cover: nofsq ? "cover-nofsq" : "cover" }[task] ?? task;
  if (task === "extend") fields.extend = Number(fields.extend) || DEFAULT_EXTENSION_S;
  if (Number(fields.retake_variance)) fields.retake_seed ??= newSeed();
  if (fields.lrc) fields.lrc = true;
  if (keep_codes) fields.audio_codes = audio_codes;
  if (plan && keep_caption) fields.use_cot_caption = false;
  return { route: plan ? "lm" : "synth", fields, title: take_name || titleOf(fields), name: take_name, sourceId: source, referenceId: reference };
}

/** The planner starts from the form, less its codes and the fields in `open`. */
export function planOrder(given, lm_mode, open) {
  const { fields } = formOrder({ ...kept(given, (name) => !open.includes(name)), plan: true, keep_codes: false });
  const verb = { inspire: "Inspire", format: "Format", generate: "Plan" }[lm_mode];
  return { route: "lm", fields: { ...fields, lm_mode }, title: `${verb}: ${titleOf(fields)}`, showsPlan: true };
}

export function understandOrder(given, take) {
  const fields = kept(given, (name, value) => value && ["synth_model", ...PLANNER_SETTINGS].includes(name));
  return { route: "understand", fields: { ...fields, seed: newSeed() }, title: `Describe: ${take.title}`, sourceId: take.id, showsPlan: true };
}

/** If the take is itself a variation, its own retake joins the earlier ones. */
export function variationOrder(take, retake_variance) {
  const varied = askedFields(take);
  const retakes = [varied.earlier_retakes, varied.retake_variance && `${varied.retake_seed}:${varied.retake_variance}`];
  const fields = { ...varied, earlier_retakes: retakes.filter(Boolean).join(", "), retake_variance, retake_seed: newSeed() };
  const links = { parentId: take.id, sourceId: take.source, referenceId: take.reference };
  return { route: "synth", fields, title: `Variation of ${take.title}`, name: inheritedName(take), ...links };
}

export function extensionOrder(take, extend) {
  const fields = { ...styleFields(take), extend, seed: newSeed() };
  const links = { sourceId: take.id, referenceId: take.reference_title && take.reference }; // It may have been erased.
  return { route: "synth", fields, title: `Extension of ${take.title}`, name: inheritedName(take), ...links };
}

function asValues(fields, take) {
  return {
    ...(take.fields && { output_format: "mp3" }), // A request leaves out each field that is at the server's default.
    ...fields,
    lyrics: fields.lyrics === "[Instrumental]" ? "" : fields.lyrics,
    vocal_language: fields.vocal_language === "unknown" ? "" : fields.vocal_language,
    keep_caption: fields.use_cot_caption === false,
    reference: take.reference,
  };
}

/** The values that make a take again. Its name is not among them, or every later take would have it. */
export function reuseValues(take) {
  const fields = askedFields(take);
  const stems = STEM_TASKS.includes(fields.task_type);
  const nofsq = fields.task_type === "cover-nofsq";
  return {
    ...(fields.task_type === "repaint" && { repainting_start: 0, repainting_end: fields.duration }),
    ...asValues(fields, take),
    task: fields.extend ? "extend" : stems ? "stems" : nofsq ? "cover" : (fields.task_type ?? "text2music"),
    stem_task: stems ? fields.task_type : null,
    nofsq,
    keep_codes: Boolean(fields.audio_codes),
    source: take.source,
  };
}

/** The values that start `task` on a take, in its own style. */
export const sourceValues = (take, task) => ({ ...asValues(styleFields(take), take), task, source: take.id, take_name: inheritedName(take) });
