"""Chooses the precision of a live run on a CPU: the most exact that keeps up, or else the fastest.

Only precisions that pass a trial against FP32 on the user's own checkpoint are considered, with the gates' tolerances.
"""

import abc
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.engine.codec import FINE_FRAMES
from ace_tiny.engine.dit_input import build_input
from ace_tiny.engine.engine import Engine
from ace_tiny.engine.speed import Workload, predicted_rtf
from ace_tiny.engine.tolerances import Stage, distance, limit
from ace_tiny.errors import Failure
from ace_tiny.kernels import autotune, memory
from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.kernels.plain import Kernels
from ace_tiny.kernels.precision import Precision
from ace_tiny.prompt import Prompt
from ace_tiny.sampling.noise import philox_noise
from ace_tiny.sampling.sampler import Sampling
from ace_tiny.system.cache import FileCache
from ace_tiny.units import FRAME_RATE, Floats

log = logging.getLogger(__name__)

MAX_RTF = 0.8  # What is left is for retries, new captions and other programs.

PROMPT = Prompt("warm synthwave with a steady beat, bass and a bright lead", bpm=110)  # Not the one that calibrates INT8.
FRAMES = 200
PREFIX_FRAMES = 64
MAX_STEPS = 8
SEED = 0x7E57

Result = TypeVar("Result")
AnyEngine = TypeVar("AnyEngine")


class TrialOutputs(NamedTuple):
  """What the trial compares: the first velocity, a piece's latents, and a continuation and the sound of the reference's piece."""

  velocity: Floats
  latents: Floats
  continuation: Floats
  pcm: Floats


STAGES: tuple[Stage, ...] = ("dit", "dit", "dit", "vae")  # whose tolerances the outputs have


def candidates(ops: Kernels, is_int8: bool = False) -> list[Precision]:
  """The precisions that these kernels have instructions for, from the most exact. Only a CPU's tuned kernels give a choice.

  The first multiplies in FP32. An INT8 file's weights then stay as small as they are stored.
  """
  if not isinstance(ops, CpuKernels):
    return [ops.precision]
  isa = ops.isa
  has: dict[Precision, bool] = {"int16": isa.int16_dot, "bf16": isa.bf16_dot, "int8": isa.int8_dot or isa.int16_dot}
  return ["int8-storage" if is_int8 else "fp32", *(precision for precision in has if has[precision])]


def best(
  precisions: Sequence[Precision],
  rtf: Callable[[Precision], float],
  passes: Callable[[Precision], bool],
  max_rtf: float = MAX_RTF,
) -> Precision:
  """The first that keeps up and passes, or else the fastest that passes, or else "auto".

  Both are slow to find out, so it asks only as needed.
  """
  for precision in precisions:
    if rtf(precision) <= max_rtf and passes(precision):
      return precision
  return next(filter(passes, sorted(precisions, key=rtf)), "auto")


def choose(
  checkpoint: Checkpoint,
  choice: ModelChoice,
  workload: Workload,
  progress: Callable[[], None],
  adaptable: frozenset[str] = frozenset(),
) -> Precision:
  """The precision for a paced run. What the user named stands, and so does "auto" where there is nothing to choose from.

  `adaptable` is as for `Engine`.
  """
  if choice.precision != "auto":
    return choice.precision
  default = Engine(checkpoint, choice)
  return choose_among(
    candidates(default.ops, checkpoint.dit.is_int8),
    choice,
    lambda ops: predicted_rtf(ops, checkpoint.dit.config, checkpoint.vae.config, default.sampling(repaint=True), workload),
    lambda precision: Engine(checkpoint, msgspec.structs.replace(choice, precision=precision), adaptable).require_memory(),
    lambda reference: Trial(default, reference, progress),
    progress,
  )


def choose_among(
  precisions: list[Precision],
  choice: ModelChoice,
  predict: Callable[[Kernels], float],
  require_memory: Callable[[Precision], None],
  trial_against: Callable[[Precision], "BaseTrial[Any]"],
  progress: Callable[[], None],
  max_rtf: float = MAX_RTF,
) -> Precision:
  """The best of any model's candidates, of which the first is the reference. `predict` gives the RTF on some kernels."""
  if len(precisions) == 1:
    return "auto"

  @functools.cache
  def rtf(precision: Precision) -> float:
    progress()
    ops = open_kernels(precision, choice.kernels, choice.graphs)
    if not isinstance(ops, CpuKernels):  # They failed autotuning at this precision.
      return math.inf
    return predict(ops)

  faults: dict[Precision, str] = {}  # Why each precision that was considered is refused; empty for one that is not.

  @functools.cache
  def fits(precision: Precision) -> bool:
    try:
      require_memory(precision)
    except Failure:
      faults[precision] = "there is too little memory"
    return precision not in faults

  if precisions[0] == "fp32" and not fits("fp32"):  # The same arithmetic, on weights of half the size.
    precisions[0] = "fp16"
  trial = trial_against(precisions[0])

  def passes(precision: Precision) -> bool:
    if fits(precision) and precision not in faults:
      faults[precision] = trial.fault(precision)
    return not faults[precision]

  chosen = best(precisions, rtf, passes, max_rtf)
  if chosen != "auto":  # Or else the model does not fit, which loading it will say.
    log.info("%s", _explanation(chosen, rtf(chosen), max_rtf, faults))
  return chosen


def _explanation(chosen: Precision, rtf: float, max_rtf: float, faults: Mapping[Precision, str]) -> str:
  reason = "the most exact precision that keeps up" if rtf <= max_rtf else "the fastest precision that is right for this model"
  refused = "".join(f" Not {precision}: {fault}." for precision, fault in faults.items() if fault)
  return f"Computing in {chosen}, {reason}. A second of music should take {rtf:.2g} s.{refused}"


class BaseTrial(abc.ABC, Generic[AnyEngine]):
  """Composes a few seconds at the reference precision and at others, one network in memory at a time. Verdicts are cached."""

  def __init__(
    self,
    load: Callable[[ModelChoice], AnyEngine],
    choice: ModelChoice,
    provenance: dict[str, str],
    sampling: Sampling,
    reference: Precision,
    progress: Callable[[], None],
  ):
    """`sampling` is the model's own, since guidance multiplies the error."""
    self._load = load
    self._choice = choice
    self._provenance = provenance
    self._reference = reference
    self._progress = progress
    self._cache = FileCache("trials")
    self._sampling = msgspec.structs.replace(sampling, steps=min(sampling.steps, MAX_STEPS))

  def fault(self, precision: Precision) -> str:
    """Why the precision fails, or nothing if it passes."""
    if precision == self._reference:
      return ""
    key = precision, self._provenance, self._choice.adapter_scale, self._sampling, autotune.version()
    if (verdict := self._cache.find(key)) is not None:
      return verdict.decode()

    log.info("Trying %s against FP32 on these weights, once.", precision)
    try:
      want = self._want
      got = TrialOutputs(*self._compose(precision, want.latents), self._decode(precision, want.latents))
    except Failure as error:  # As when memory is short, which may pass, so it is not cached.
      return f"its trial could not run ({str(error).rstrip('.')})"
    fault = ""
    for name, stage, output, reference in zip(TrialOutputs._fields, STAGES, got, want, strict=True):
      if (share := distance(output, reference).share_of(limit(stage, precision))) > 1:
        fault = f"the error of its {name} is {share:.2g} times the tolerance"
    self._cache.keep(key, fault.encode())
    return fault

  def _run(self, precision: Precision, work: Callable[[AnyEngine], Result]) -> Result:
    """Work with an engine whose memory is then given back."""
    self._progress()
    try:
      return work(self._load(msgspec.structs.replace(self._choice, precision=precision)))
    finally:
      memory.collect_garbage()

  @functools.cached_property
  def _want(self) -> TrialOutputs:
    velocity, latents, continuation = self._compose(self._reference, None)
    return TrialOutputs(velocity, latents, continuation, self._decode("fp32", latents))  # "int8-storage" decodes in 16 bits.

  @abc.abstractmethod
  def _compose(self, precision: Precision, to_continue: Floats | None) -> tuple[Floats, Floats, Floats]:
    """A first velocity, a piece, and a continuation of `to_continue` or else of that piece.

    A trained model chooses between notes as it continues a piece, so that is where a small error grows most.
    """

  @abc.abstractmethod
  def _decode(self, precision: Precision, latents: Floats) -> Floats:
    """The sound of the start of a piece."""


class Trial(BaseTrial[Engine]):
  """The trial of a precision on ACE-Step."""

  def __init__(self, engine: Engine, reference: Precision, progress: Callable[[], None]):
    """`engine` names the model, and is not loaded."""
    load = functools.partial(Engine, engine.checkpoint)
    super().__init__(load, engine.choice, engine.provenance(), engine.sampling(repaint=True), reference, progress)
    self._checkpoint = engine.checkpoint

  @functools.cached_property
  def _condition(self) -> Floats:
    return self._run(self._reference, lambda engine: engine.condition(PROMPT, "text2music", FRAMES / FRAME_RATE))

  def _compose(self, precision: Precision, to_continue: Floats | None) -> tuple[Floats, Floats, Floats]:
    new_input = functools.partial(build_input, self._checkpoint.silence, self._condition, FRAMES)
    inputs, noise = new_input(), philox_noise(SEED, FRAMES)

    def compose(engine: Engine) -> tuple[Floats, Floats, Floats]:
      sample = functools.partial(engine.denoiser.sample, sampling=self._sampling, on_step=lambda *_: self._progress())
      velocity, latents = engine.denoiser.velocity(noise, inputs.context, inputs.condition, 1.0), sample(inputs, noise)
      prefix = (latents if to_continue is None else to_continue)[:PREFIX_FRAMES]
      return velocity, latents, sample(new_input(prefix, (PREFIX_FRAMES, FRAMES)), philox_noise(SEED + 1, FRAMES))

    return self._run(precision, compose)

  def _decode(self, precision: Precision, latents: Floats) -> Floats:
    return self._run(precision, lambda engine: np.concatenate(list(engine.decode(latents[:FINE_FRAMES]))))
