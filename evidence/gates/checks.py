"""Runs and judges the cases. Each kind makes the same calls as playing and `generate`, and is held to its stored outputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, get_args

import numpy as np
from msgspec.structs import replace

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.locate import find_network, has_planner, locate_planner, open_folder
from ace_tiny.checkpoint.published import DIT
from ace_tiny.checkpoint.tokenizer import CAPTION_TOKENS
from ace_tiny.engine.dit_input import DitInput
from ace_tiny.engine.engine import Engine
from ace_tiny.engine.tolerances import Stage, distance, limit
from ace_tiny.errors import BadInput
from ace_tiny.kernels.precision import INTEGER_PRECISIONS, Precision
from ace_tiny.kernels.quantization import Array
from ace_tiny.pipeline.resolve import layout_of, resolve
from ace_tiny.pipeline.task_inputs import TaskInputBuilder, TaskInputs, caption_ids, sample_task
from ace_tiny.planner.planner import Planner
from ace_tiny.progress import no_progress
from ace_tiny.request import TaskType
from ace_tiny.sampling.noise import philox_noise
from ace_tiny.sampling.repaint import Repaint
from ace_tiny.sampling.sampler import Sampling
from ace_tiny.training.lora import Lora
from ace_tiny.training.loss import LossFunction
from ace_tiny.training.objective import Example
from ace_tiny.units import CHANNELS, FRAME_RATE, FRAME_SAMPLES, LATENT_CHANNELS, Floats
from evidence.gates.cases import REQUESTS, Case, CaseRequest
from evidence.gates.outcome import CaseResult, OutputResult

WEIGHTLESS = ("tokens", "noise")
UNQUANTISED = ("condition", "fsq", "e2e", "train")  # Their limits leave no room for rounded weights.


class Output(NamedTuple):
  """One output of ours, its reference, and the stage whose limits apply to it."""

  name: str
  stage: Stage
  got: Array
  want: Array


def _tokens(engine: Engine, case: Case) -> Iterator[Output]:
  for i, text in enumerate(case.strings):
    yield Output(f"ids_{i}", "ids", np.array(engine.tokenizer.encode(text)), case.whole(f"ids_{i}"))


def _noise(engine: Engine, case: Case) -> Iterator[Output]:
  for key in case.shapes:
    rounding, _, seed = key.partition("_")
    yield Output(key, "noise", philox_noise(int(seed), len(case[key]), rounded=rounding == "bf16"), case[key])


def _condition(engine: Engine, case: Case) -> Iterator[Output]:
  text_ids, lyric_ids = case["text_ids"].tolist(), case["lyric_ids"].tolist()
  yield Output("text_hidden", "encoder", engine.encoders.text_hidden(text_ids), case["text_hidden"])
  yield Output("lyric_hidden", "encoder", engine.encoders.embed(lyric_ids), case["lyric_hidden"])
  [condition] = engine.conditions.build(lyric_ids, engine.encoders.timbre_rows(case["timbre_latents"]), [text_ids])
  yield Output("condition", "encoder", condition, case["condition"])


def _fsq(engine: Engine, case: Case) -> Iterator[Output]:
  yield Output("projected", "encoder", engine.audio_codes.project(case["latents"]), case["projected"])
  yield Output("codes", "ids", np.array(engine.audio_codes.tokenize(case["latents"])), case["codes"])
  yield Output("hints", "encoder", engine.audio_codes.detokenize(case["codes"].tolist()), case["hints"])


def _dit(engine: Engine, case: Case) -> Iterator[Output]:
  t = float(case["t"])
  r = float(case["t_r"]) if "t_r" in case else t
  if "time_embed" in case:
    dit = engine.denoiser.dit
    yield Output("time_embed", "dit", dit.time_embed(t).embedding_W.numpy(), case["time_embed"])
    yield Output("time_embed_r", "dit", dit.time_embed_r(t - r).embedding_W.numpy(), case["time_embed_r"])
  for key, strength in {"velocity": 1.0 if case.adapter else 0, "velocity_half": 0.5, "velocity_without": 0}.items():
    if key == "velocity" or (key in case and case.adapter):
      choice = replace(engine.choice, adapter=str(case.adapter), adapter_scale=strength)
      denoiser = (Engine(engine.checkpoint, choice) if strength else engine).denoiser
      yield Output(key, "dit", denoiser.velocity(case["x"], case["context"], case["condition"], t, r), case[key])


def _sample(engine: Engine, case: Case) -> Iterator[Output]:
  """The case gives the DiT's input, so that only the sampler is judged."""
  noise = case["noise"]
  repaint = None
  if "repaint_mask" in case:
    source = np.pad(case["source"], ((0, len(noise) - len(case["source"])), (0, 0)))
    new = np.flatnonzero(case["repaint_mask"])
    repaint = Repaint(source, int(new[0]), int(new[-1]) + 1)

  got = {}

  def keep(done: int, _: int, current: Callable[[], Floats]) -> None:
    if f"x_after_{done}" in case:
      got[f"x_after_{done}"] = current()

  inputs = TaskInputs(DitInput(case["context"], case["condition"], repaint))
  got["latents"] = sample_task(engine, (case.request or CaseRequest()).as_request(), inputs, noise, keep)
  yield from (Output(key, "dit", latents, case[key]) for key, latents in got.items())


def _vae_encode(engine: Engine, case: Case) -> Iterator[Output]:
  pcm = case["pcm"].T
  moments = np.concatenate(list(engine.codec.stream_moments([pcm], len(pcm) // FRAME_SAMPLES)))
  yield Output("mean", "vae", moments[:, :LATENT_CHANNELS], case["mean"])
  yield Output("scale", "vae", moments[:, LATENT_CHANNELS:], case["scale"])


def _audio(engine: Engine, case: Case, latents: Floats, stage: Stage) -> Iterator[Output]:
  """A long case stores excerpts, and the level of every frame."""
  pcm = np.concatenate(list(engine.decode(latents))).T
  want = case.whole("pcm")
  if "pcm_starts" not in case:
    yield Output("pcm", stage, pcm[None], want)
    return
  yield Output("pcm", stage, np.stack([pcm[:, start : start + want.shape[-1]] for start in case.whole("pcm_starts")]), want)
  levels = np.sqrt(np.square(pcm.reshape(CHANNELS, -1, FRAME_SAMPLES), dtype=np.float64).mean(axis=2))
  yield Output("pcm_frame_rms", stage, levels, case.whole("pcm_frame_rms"))


def _end_to_end(engine: Engine, case: Case) -> Iterator[Output]:
  official = case.request or CaseRequest()
  source = case.get("source")
  if source is not None and official.task == "repaint":  # The duration counts kept and new frames together.
    source = np.concatenate([source, engine.checkpoint.silence[len(source) : round(FRAME_RATE * official.duration)]])
  request = resolve(official.as_request(), engine.checkpoint, source)
  layout = layout_of(request, source)

  prompt = request.prompt()
  captions = caption_ids(engine, request)
  # The official model cuts a long prompt from its end, where we shorten the caption. Such a case runs on the official cut.
  if engine.tokenizer.fitted(prompt, "text2music", request.duration) != prompt:
    captions = [engine.tokenizer.encode(prompt.caption_text("text2music", request.duration), CAPTION_TOKENS)]
  yield Output("text_ids", "ids", np.array(captions[0]), case["text_ids"])
  yield Output("lyric_ids", "ids", np.array(engine.tokenizer.lyric_ids(prompt)), case["lyric_ids"])

  inputs = TaskInputBuilder(engine, source, case.get("reference")).build(request, captions)
  if "condition" in case:
    yield Output("condition", "encoder", inputs.first.condition, case["condition"])
  latents = sample_task(engine, request, inputs, philox_noise(request.seed, len(inputs.first.context)))[: layout.frames]
  yield Output("latents", "latents from a seed", latents, case["latents"])

  is_default = Sampling(official.steps, official.shift, official.guidance) == engine.sampling(repaint=True) and not official.dcw
  if official.task == "repaint" and is_default:
    played = engine.compose(inputs.first.condition, layout.frames, request.seed, source=source, region=layout.region)
    yield Output("latents, as `play` composes them", "latents from a seed", played, case["latents"])
  yield from _audio(engine, case, latents, "audio from a seed")


def _planner(engine: Engine, case: Case) -> Iterator[Output]:
  """Logits after a prompt that is read in bulk, and after each further token through the KV cache.

  A shorter sequence runs beside it, as the null prompt does in guidance.
  """
  prompt, continuation = case["prompt_ids"].tolist(), case["continuation_ids"].tolist()
  weights = locate_planner(engine.choice)
  network = Planner(weights, replace(engine.choice, precision="fp32")).network(no_progress)
  network.start([len(prompt) + len(continuation)] * 2)

  steps = [{0: prompt[:3], 1: prompt}, *({0: [token], 1: [token]} for token in continuation)]
  logits = [network.extend(step, range(weights.config.vocab_size), lambda: None)[1] for step in steps]
  yield Output("logits", "planner", np.stack(logits), case["logits"])


def _training(engine: Engine, case: Case) -> Iterator[Output]:
  """In FP32 each factor's gradient is judged alone. In 16 bits, all those of A are judged together, and all those of B."""
  factors = {key: case[key] for key in case.shapes if key.endswith(".weight")}
  lora = Lora(factors, rank=min(len(factor) for factor in factors.values()), alpha=int(case["alpha"]))
  count = sum(key.startswith("clean_") for key in case.shapes)
  examples = [
    Example(case[f"clean_{i}"], case[f"noise_{i}"], float(case[f"t_{i}"]), case[f"condition_{i}"]) for i in range(count)
  ]

  shape = max(len(example.clean) for example in examples), max(len(example.condition) for example in examples)
  loss_function = LossFunction(engine.checkpoint, engine.ops, lora, [shape])
  yield Output("loss", "dit", np.array(loss_function.differentiate([examples])), case["loss"])

  gradients = loss_function.adapters.to_host(loss_function.gradients)
  for name in gradients if engine.ops.precision == "fp32" else ("lora_A", "lora_B"):
    pairs = [(gradient.ravel(), case[f"{key}.grad"].ravel()) for key, gradient in gradients.items() if name in key]
    yield Output(f"{name}.grad", "dit", *map(np.concatenate, zip(*pairs, strict=True)))


# By how a case's name begins, from the model's first stage to its last.
CHECKS: dict[str, Callable[[Engine, Case], Iterator[Output]]] = {
  "tokens": _tokens,
  "noise": _noise,
  "condition": _condition,
  "fsq": _fsq,
  "dit": _dit,
  "sample": _sample,
  "vae_encode": _vae_encode,
  "vae_decode": lambda engine, case: _audio(engine, case, case["latents"], "vae"),
  "e2e": _end_to_end,
  "lm": _planner,
  "train": _training,
}


def run_cases(engine: Engine, cases: Sequence[Case], chosen: Sequence[str]) -> Iterator[CaseResult]:
  """Judge the chosen cases. Those of another variant run on it, if it lies beside the engine's own."""
  order = [*CHECKS, None]
  own = engine.checkpoint.dit
  for dit in sorted({case.dit or own.name for case in cases if case.name in chosen}, key=lambda name: (name != own.name, name)):
    group = [case for case in cases if (case.dit or own.name) == dit]
    todo = sorted((case for case in group if case.name in chosen), key=lambda case: order.index(kind_of(case)))
    if dit != own.name and not find_network(own.store.path.parent, DIT, dit):
      yield from (CaseResult(case.name, "not run", f"the checkpoint has no {dit}") for case in todo)
      continue
    variant = engine if dit == own.name else Engine(open_folder(own.store.path.parent, dit), engine.choice)
    mismatch = _size_mismatch(variant.checkpoint, group)
    yield from (_judge(variant, case, mismatch) for case in todo)


def kind_of(case: Case, kinds: Iterable[str] = CHECKS) -> str | None:
  """The case's key in a table of checks."""
  return next((kind for kind in kinds if f"{case.name}_".startswith(f"{kind}_")), None)


def _why_not(engine: Engine, case: Case) -> str | None:
  """Why the case cannot be run on this engine, if it cannot."""
  name = kind_of(case)
  if name is None or (case.request and case.request.task not in get_args(TaskType)):
    return "ace-tiny does not know this kind of case"
  if (
    (name == "e2e" and not case.request)
    or (name == "tokens" and not case.strings)
    or ("velocity_without" in case and not case.adapter)
  ):
    return f"{REQUESTS} does not give its inputs"
  if name == "e2e" and engine.ops.precision != "fp32":
    return "it has limits only for --precision fp32"
  if name == "train" and engine.ops.precision in INTEGER_PRECISIONS:
    return "training needs floating-point weights"
  if name == "lm" and not has_planner(engine.choice):
    return "the checkpoint has no planner"

  checkpoint = engine.checkpoint
  is_rounded = (checkpoint.dit.has_blocks or checkpoint.text.has_blocks) and case.weights != checkpoint.fingerprint
  if (name in UNQUANTISED and is_rounded) or (name == "lm" and locate_planner(engine.choice).has_blocks):
    return "it has limits only for weights that are not quantised"
  return None


def _size_mismatch(checkpoint: Checkpoint, cases: Sequence[Case]) -> str | None:
  """Cases of another size are told at once, rather than after minutes of running a large model on them."""
  ours = checkpoint.dit.config.condition_width
  for case in cases:
    if "condition" in case and case.shapes["condition"][-1:] != [ours]:
      return f"made on other weights: the condition of {case.name} has shape {case.shapes['condition']}, not {ours} wide"
    if any(
      key in case and case.whole(key).max(initial=0) >= checkpoint.text.config.vocab_size for key in ("text_ids", "lyric_ids")
    ):
      return f"made on other weights: {case.name} has tokens that this text encoder lacks"
  return None


def _judge(engine: Engine, case: Case, mismatch: str | None) -> CaseResult:
  kind = kind_of(case)
  reason = _why_not(engine, case)
  if reason or kind is None:
    return CaseResult(case.name, "not run", reason)
  if mismatch and kind not in WEIGHTLESS:
    return CaseResult(case.name, "failed", mismatch)

  is_rounded = kind in ("dit", "sample") and engine.checkpoint.dit.has_blocks and case.weights != engine.checkpoint.fingerprint
  # Against the weights before rounding, Q8_0 has the limits of 8 bits.
  return judged(case, lambda: CHECKS[kind](engine, case), "int8-storage" if is_rounded else engine.ops.precision)


def judged(case: Case, run: Callable[[], Iterator[Output]], precision: Precision) -> CaseResult:
  """Run a case, and hold each of its outputs to the limits of this precision."""
  try:
    outputs = list(run())
  except BadInput:
    raise
  except Exception as error:  # Each back end fails in its own way, and the report must say that it did.
    return CaseResult(case.name, "failed", f"it could not be run: {error!r:.200}")
  if not outputs:
    raise BadInput(f"{case.path} holds no outputs. Save the case again.")

  measured = [OutputResult(name, distance(got, want), limit(stage, precision)) for name, stage, got, want in outputs]
  for output, result in zip(outputs, measured, strict=True):
    if result.share > 1:
      return CaseResult(case.name, "failed", _fault(output, result), measured)
  return CaseResult(case.name, "passed", None, measured)


def _fault(output: Output, result: OutputResult) -> str:
  if output.got.shape != output.want.shape:
    return f"{output.name} has shape {list(output.got.shape)}, not {list(output.want.shape)}"
  return f"{output.name} is {'past its limit' if math.isfinite(result.distance.rel_rmse) else 'not finite'}"
