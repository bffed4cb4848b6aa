"""Chooses the precision of a live run on a CPU: the most exact that keeps up, or else the fastest.

Only precisions that pass a trial against FP32 on the user's own checkpoint are considered, with the gates' tolerances.
"""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from ace_tiny.checkpoint.checkpoint import Checkpoint, resident_bytes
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
SEED = 0x7E57
CACHED_TRIALS = 64


class TrialOutputs(NamedTuple):
  """What the trial compares: the first velocity, the latents after all steps, and the sound of the reference's latents."""

  velocity: Floats
  latents: Floats
  pcm: Floats


STAGES: tuple[Stage, ...] = ("dit", "dit", "vae")  # whose tolerances the outputs have


def candidates(ops: Kernels) -> list[Precision]:
  """The precisions that these kernels have instructions for, from the most exact. Only a CPU's tuned kernels give a choice."""
  if not isinstance(ops, CpuKernels):
    return [ops.precision]
  isa = ops.isa
  has: dict[Precision, bool] = {"fp32": True, "int16": isa.int16_dot, "bf16": isa.bf16_dot, "int8": isa.int8_dot or isa.int16_dot}
  return [precision for precision in has if has[precision]]


def best(precisions: Sequence[Precision], rtf: Callable[[Precision], float], passes: Callable[[Precision], bool]) -> Precision:
  """The first that keeps up and passes, or else the fastest that passes. Both are slow to find out, so it asks only as needed."""
  for precision in precisions:
    if rtf(precision) <= MAX_RTF and passes(precision):
      return precision
  return next(filter(passes, sorted(precisions, key=rtf)))


def choose(checkpoint: Checkpoint, choice: ModelChoice, workload: Workload, progress: Callable[[], None]) -> Precision:
  """The precision for a paced run. What the user named stands, and so does "auto" where there is nothing to choose from."""
  default = Engine(checkpoint, choice)
  precisions = candidates(default.ops)
  if choice.precision != "auto" or len(precisions) == 1:
    return choice.precision
  if checkpoint.dit.is_int8:  # The same arithmetic as FP32, on weights that stay as small as their file.
    precisions[0] = "int8-storage"

  @functools.cache
  def rtf(precision: Precision) -> float:
    progress()
    ops = open_kernels(precision, choice.kernels, choice.graphs)
    return predicted_rtf(ops, checkpoint.dit.config, checkpoint.vae.config, default.sampling(repaint=True), workload)

  trial = Trial(checkpoint, choice, precisions[0], progress)
  free_bytes = memory.free_bytes() or 0
  fitting = [p for p in precisions[1:] if resident_bytes(checkpoint, default.ops.at(p)) <= free_bytes]
  chosen = best([precisions[0], *fitting], rtf, trial.passes)
  log.info("%s", _explanation(chosen, rtf(chosen), trial.faults))
  return chosen


def _explanation(chosen: Precision, rtf: float, faults: Mapping[Precision, str]) -> str:
  reason = "the most exact precision that keeps up" if rtf <= MAX_RTF else "the fastest precision that is right for this model"
  refused = "".join(f" Not {precision}: {fault}." for precision, fault in faults.items() if fault)
  return f"Computing in {chosen}, {reason}. A second of music should take {rtf:.2g} s.{refused}"


class Trial:
  """Composes a few seconds at the reference precision and at others, one model in memory at a time. Verdicts are cached."""

  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice, reference: Precision, progress: Callable[[], None]):
    self._checkpoint = checkpoint
    self._choice = choice
    self._reference = reference
    self._progress = progress
    self._cache = FileCache("trials", CACHED_TRIALS)
    self.faults: dict[Precision, str] = {}  # Why each precision that was tried failed; empty for one that passed.

  def passes(self, precision: Precision) -> bool:
    if precision != self._reference and precision not in self.faults:
      self.faults[precision] = self._fault(precision)
    return not self.faults.get(precision)

  def _fault(self, precision: Precision) -> str:
    key = self._engine(precision).provenance(), self._choice.adapter_scale, autotune.version()
    if (verdict := self._cache.find(key)) is not None:
      return verdict.decode()

    log.info("Trying %s against FP32 on these weights, once.", precision)
    try:
      want = self._want
      got = self._run(precision, want.latents)
    except Failure as error:  # As when memory is short, which may pass, so it is not cached.
      return f"its trial could not run ({str(error).rstrip('.')})"
    fault = ""
    for name, stage, output, reference in zip(TrialOutputs._fields, STAGES, got, want, strict=True):
      if (share := distance(output, reference).share_of(limit(stage, precision))) > 1:
        fault = f"the error of its {name} is {share:.2g} times the tolerance"
    self._cache.keep(key, fault.encode())
    return fault

  def _engine(self, precision: Precision) -> Engine:
    return Engine(self._checkpoint, msgspec.structs.replace(self._choice, precision=precision))

  @functools.cached_property
  def _condition(self) -> Floats:
    condition = self._engine(self._reference).condition(PROMPT, "text2music", FRAMES / FRAME_RATE)
    memory.collect_garbage()
    return condition

  @functools.cached_property
  def _want(self) -> TrialOutputs:
    return self._run(self._reference, None)

  def _run(self, precision: Precision, to_decode: Floats | None) -> TrialOutputs:
    inputs, noise = build_input(self._checkpoint.silence, self._condition, FRAMES), philox_noise(SEED, FRAMES)
    self._progress()
    engine = self._engine(precision)
    try:
      velocity = engine.denoiser.velocity(noise, inputs.context, inputs.condition, 1.0)
      latents = engine.denoiser.sample(inputs, noise, Sampling(), on_step=lambda *_: self._progress())
      pcm = np.concatenate(list(engine.decode((latents if to_decode is None else to_decode)[:FINE_FRAMES])))
      return TrialOutputs(velocity, latents, pcm)
    finally:
      del engine
      memory.collect_garbage()
