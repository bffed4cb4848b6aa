"""What each kind of case runs, by the same calls that playing and `generate` make, and which stored outputs it is held to."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, get_args

import numpy as np
from msgspec.structs import replace

from ace_tiny.checkpoint.config import Sampling
from ace_tiny.checkpoint.tokenizer import CAPTION_TOKENS
from ace_tiny.kernels.precision import Precision
from ace_tiny.pipeline.resolve import layout_of, resolve
from ace_tiny.pipeline.sampling import sample
from ace_tiny.pipeline.task_inputs import DitInput, TaskInputBuilder, TaskInputs, caption_ids
from ace_tiny.request import TaskType
from ace_tiny.sampling.noise import philox_noise
from ace_tiny.sampling.sampler import Repaint
from ace_tiny.units import CHANNELS, FRAME_RATE, FRAME_SAMPLES, LATENT_CHANNELS, Floats
from evidence.gates import planner, training
from evidence.gates.cases import REQUESTS, Case, Recipe
from evidence.gates.limits import Array, Stage

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine


class Output(NamedTuple):
  name: str
  stage: Stage
  got: Array
  want: Array


def _tokens(engine: "Engine", case: Case) -> Iterator[Output]:
  for i, text in enumerate(case.strings):
    yield Output(f"ids_{i}", "ids", np.array(engine.tokenizer.encode(text)), case.whole(f"ids_{i}"))


def _noise(engine: "Engine", case: Case) -> Iterator[Output]:
  for key in case.shapes:
    rounding, _, seed = key.partition("_")
    yield Output(key, "noise", philox_noise(int(seed), len(case[key]), rounded=rounding == "bf16"), case[key])


def _condition(engine: "Engine", case: Case) -> Iterator[Output]:
  encoders, text_ids, lyric_ids = engine.encoders, case["text_ids"].tolist(), case["lyric_ids"].tolist()
  yield Output("text_hidden", "encoder", encoders.text_hidden(text_ids), case["text_hidden"])
  yield Output("lyric_hidden", "encoder", encoders.embed(lyric_ids), case["lyric_hidden"])
  rows = encoders.lyric_rows(lyric_ids), encoders.timbre_rows(case["timbre_latents"]), *encoders.text_rows([text_ids])
  yield Output("condition", "encoder", np.concatenate(rows), case["condition"])


def _fsq(engine: "Engine", case: Case) -> Iterator[Output]:
  from ace_tiny.engine.audio_codes import projected  # It imports tinygrad, which `--help` must not.

  yield Output("projected", "encoder", projected(engine.checkpoint, engine.ops, case["latents"]), case["projected"])
  yield Output("codes", "ids", np.array(engine.codes(case["latents"])), case["codes"])
  yield Output("hints", "encoder", engine.hints(case["codes"].tolist()), case["hints"])


def _dit(engine: "Engine", case: Case) -> Iterator[Output]:
  t = float(case["t"])
  r = float(case["t_r"]) if "t_r" in case else t
  if "time_embed" in case:
    dit = engine.denoiser.dit
    yield Output("time_embed", "dit", dit.time_embed(t).embedding_W.numpy(), case["time_embed"])
    yield Output("time_embed_r", "dit", dit.time_embed_r(t - r).embedding_W.numpy(), case["time_embed_r"])
  for key, strength in {"velocity": 1.0 if case.adapter else 0, "velocity_half": 0.5, "velocity_without": 0}.items():
    if key == "velocity" or (key in case and case.adapter):
      choice = replace(engine.choice, adapter=str(case.adapter), adapter_scale=strength)
      denoiser = (type(engine)(engine.checkpoint, choice) if strength else engine).denoiser
      yield Output(key, "dit", denoiser.velocity(case["x"], case["context"], case["condition"], t, r), case[key])


def _sample(engine: "Engine", case: Case) -> Iterator[Output]:
  noise, repaint, steps = case["noise"], None, {}
  if "repaint_mask" in case:
    source, new = case["source"], np.flatnonzero(case["repaint_mask"])
    repaint = Repaint(np.pad(source, ((0, len(noise) - len(source)), (0, 0))), int(new[0]), int(new[-1]) + 1)

  def keep(done: int, _: int, current: Callable[[], Floats]) -> None:
    if (key := f"x_after_{done}") in case:
      steps[key] = current()

  staged = TaskInputs(DitInput(case["context"], case["condition"]), repaint=repaint)
  latents = sample(engine, (case.request or Recipe()).as_request(), staged, noise, keep)
  for key, got in (steps | {"latents": latents}).items():
    yield Output(key, "dit", got, case[key])


def _vae_encode(engine: "Engine", case: Case) -> Iterator[Output]:
  moments = engine.codec.moments(case["pcm"].T)
  yield Output("mean", "vae", moments[:, :LATENT_CHANNELS], case["mean"])
  yield Output("scale", "vae", moments[:, LATENT_CHANNELS:], case["scale"])


def _vae_decode(engine: "Engine", case: Case) -> Iterator[Output]:
  return _audio(engine, case, case["latents"], "vae")


def _audio(engine: "Engine", case: Case, latents: Floats, stage: Stage) -> Iterator[Output]:
  """A long case stores excerpts, and the level of every frame."""
  pcm, want = np.concatenate(list(engine.decode(latents))).T, case.whole("pcm")
  if "pcm_starts" not in case:
    yield Output("pcm", stage, pcm[None], want)
    return
  yield Output("pcm", stage, np.stack([pcm[:, start : start + want.shape[-1]] for start in case.whole("pcm_starts")]), want)
  levels = np.sqrt(np.square(pcm.reshape(CHANNELS, -1, FRAME_SAMPLES), dtype=np.float64).mean(axis=2))
  yield Output("pcm_frame_rms", stage, levels, case.whole("pcm_frame_rms"))


def _end_to_end(engine: "Engine", case: Case) -> Iterator[Output]:
  recipe, source = case.request or Recipe(), case.get("source")
  if source is not None and recipe.task == "repaint":  # The duration counts kept and new frames together.
    source = np.concatenate([source, engine.checkpoint.silence[len(source) : round(FRAME_RATE * recipe.duration)]])
  request = resolve(recipe.as_request(), engine.checkpoint, source)
  [ids, *_], prompt, tokenizer = caption_ids(engine, request), request.prompt(), engine.tokenizer
  # The official model cuts a long prompt from its end, where we shorten the caption. Such a case runs on the official cut.
  if is_long := tokenizer.fitted(prompt, "text2music", request.duration) != prompt:
    ids = tokenizer.encode(prompt.caption_text("text2music", request.duration), CAPTION_TOKENS)
  yield Output("text_ids", "ids", np.array(ids), case["text_ids"])
  yield Output("lyric_ids", "ids", np.array(engine.tokenizer.lyric_ids(request.prompt())), case["lyric_ids"])
  staged, canvas = TaskInputBuilder(engine, source, case.get("reference"), lambda *_: None)(request), layout_of(request, source)
  if is_long:
    before_text = staged.view.condition[: -len(caption_ids(engine, request)[0])]
    staged = TaskInputs(DitInput(staged.view.context, np.concatenate([before_text, *engine.encoders.text_rows([ids])])))
  if "condition" in case:
    yield Output("condition", "encoder", staged.view.condition, case["condition"])
  latents = sample(engine, request, staged, philox_noise(request.seed, len(staged.view.context)), lambda *_: None)
  yield Output("latents", "latents from a seed", latents[: canvas.frames], case["latents"])
  usual = Sampling(recipe.steps, recipe.shift, recipe.guidance) == engine.sampling(repaint=True) and not recipe.dcw
  if recipe.task == "repaint" and usual:
    played = engine.compose(staged.view.condition, canvas.frames, request.seed, source=source, region=canvas.region)
    yield Output("latents, as `play` composes them", "latents from a seed", played, case["latents"])
  yield from _audio(engine, case, latents[: canvas.frames], "audio from a seed")


def _planner(engine: "Engine", case: Case) -> Iterator[Output]:
  got = planner.logits(engine.choice, case["prompt_ids"].tolist(), case["continuation_ids"].tolist())
  yield Output("logits", "planner", got, case["logits"])


# By how a case's name begins, from the model's first stage to its last.
CHECKS: dict[str, Callable[["Engine", Case], Iterator[Output]]] = {
  "tokens": _tokens,
  "noise": _noise,
  "condition": _condition,
  "fsq": _fsq,
  "dit": _dit,
  "sample": _sample,
  "vae_encode": _vae_encode,
  "vae_decode": _vae_decode,
  "e2e": _end_to_end,
  "lm": _planner,
  "train": lambda engine, case: (Output(*output) for output in training.outputs(engine, case)),
}
WEIGHTLESS = ("tokens", "noise")
UNQUANTISED = ("condition", "fsq", "e2e", "train")  # Their limits leave no room for rounded weights.


def kind(case: Case) -> str | None:
  return next((kind for kind in CHECKS if f"{case.name}_".startswith(f"{kind}_")), None)


def why_not(case: Case, precision: Precision) -> str | None:
  """Why the case cannot be run, if it cannot."""
  if kind(case) is None or (case.request and case.request.task not in get_args(TaskType)):
    return "ace-tiny does not know this kind of case"
  if (
    (kind(case) == "e2e" and not case.request)
    or (kind(case) == "tokens" and not case.strings)
    or ("velocity_without" in case and not case.adapter)
  ):
    return f"{REQUESTS} does not give its inputs"
  if kind(case) == "e2e" and precision != "fp32":
    return "it has limits only for --precision fp32"
  if kind(case) == "train" and precision in ("int8", "int8-storage"):
    return "training needs 16 bits or more"
  return None
