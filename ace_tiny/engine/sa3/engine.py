"""A Stable Audio 3 checkpoint on a device. Arrays go in and come out as NumPy, and each network is loaded when first needed."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.sa3.checkpoint import StableAudioCheckpoint
from ace_tiny.checkpoint.sa3.tensor_shapes import AUTOENCODER, DIT
from ace_tiny.engine import int8_calibration
from ace_tiny.engine.codec import vae_kernels
from ace_tiny.engine.engine import provenance
from ace_tiny.engine.sa3.codec import StableAudioCodec, window_frames
from ace_tiny.engine.sa3.conditions import Conditioner
from ace_tiny.engine.sa3.denoiser import Condition, StableAudioDenoiser, build_context
from ace_tiny.errors import Setting
from ace_tiny.kernels import memory
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.kernels.quantization import Array
from ace_tiny.models.weights import Weights
from ace_tiny.sampling.noise import Retakes
from ace_tiny.sampling.repaint import renoised
from ace_tiny.sampling.sa3 import WideNoise, guided, schedule
from ace_tiny.sampling.sampler import HostStep, OnStep, Sampling, Velocity, from_nearest, sample, steps_between
from ace_tiny.sampling.solvers import SOLVERS
from ace_tiny.units import Floats


class Window(NamedTuple):
  """The frames that one run of the sampler works on."""

  source: Floats  # a latent for every frame
  kept: Array  # True where the source is shown to the model, and comes back unchanged
  noise_level: float = 1.0  # Under 1, sampling starts from the source in about this much noise, and so varies it.


class Blend(NamedTuple):
  """A second condition, and its share of the velocity."""

  condition: Condition
  weight: float


class StableAudioEngine:
  """The networks of one checkpoint. Use it from one thread: tinygrad's compile cache belongs to the thread that opened it."""

  def __init__(self, checkpoint: StableAudioCheckpoint, choice: ModelChoice):
    self.checkpoint = checkpoint
    self.config = checkpoint.config
    self.choice = choice
    self.ops = open_kernels(choice.precision, choice.kernels, choice.graphs)
    self.conditioner = Conditioner(checkpoint, self.ops)
    self.codec = StableAudioCodec(Weights(checkpoint.model, vae_kernels(self.ops)) / AUTOENCODER, self.config.autoencoder)

  @functools.cached_property
  def denoiser(self) -> StableAudioDenoiser:
    """The DiT, which is loaded on first use."""
    self.require_memory()
    input_rms = {}
    if self.ops.precision == "int8":
      input_rms = int8_calibration.cached_levels(self.checkpoint.fingerprint, self._measure_inputs)
    return StableAudioDenoiser(Weights(self.checkpoint.model, self.ops, f"{DIT}.", input_rms), self.config.dit)

  def require_memory(self) -> None:
    """Refuse a model that will not fit. Ask before preparing a condition, which would only delay the refusal."""
    if "denoiser" not in vars(self):
      memory.require(self.checkpoint.resident_bytes(self.ops), "This model at ", Setting("precision", self.ops.precision))

  def provenance(self) -> dict[str, str]:
    return provenance(self.ops, self.checkpoint.fingerprint)

  def condition(self, text: str, duration_s: float) -> Condition:
    return self.conditioner.condition(self.conditioner.text_rows(text), duration_s)

  def noise(self, seed: int, retakes: Retakes = ()) -> WideNoise:
    return WideNoise(seed, retakes, self.config.dit.io_channels)

  def window(self, frames: int, prefix: Floats | None = None) -> Window:
    """A window that goes on from `prefix`, or that is all new."""
    source = np.zeros((frames, self.config.dit.io_channels), np.float32)
    prefix = source[:0] if prefix is None else prefix
    source[: len(prefix)] = prefix
    return Window(source, np.arange(frames) < len(prefix))

  def compose(
    self,
    condition: Condition,
    window: Window,
    noise: WideNoise,
    *,
    sampling: Sampling | None = None,
    times: Sequence[float] = (),
    blend: Blend | None = None,
    on_step: OnStep | None = None,
  ) -> Floats:
    """The window's latents. `sampling` and `times` take the place of the variant's own.

    The model draws the kept frames again, nearly as they were. The source's own are put back, as Stability's MLX port does.
    """
    sampling = sampling or self.config.sampling
    times = times or schedule(self.config.schedule, sampling.steps, self.config.frames_in(condition.duration_s))
    times = from_nearest(list(times), window.noise_level)
    start = noise.draw(len(window.source))
    if window.noise_level < 1:
      start = renoised(window.source, start, times[0])

    velocity = self._velocity(build_context(window.source, window.kept), condition, blend, sampling.guidance)
    advance = HostStep(SOLVERS[sampling.solver](noise), start)
    latents = sample(lambda x, step: advance(x, velocity(x, step.t), step), start, steps_between(times), on_step=on_step)
    return np.where(window.kept[:, None], window.source, latents)

  def warm(self, frames: int, *, blended: bool = False) -> None:
    """Load the DiT and the decoder, and compile and capture all that composing this length will run."""
    condition = self.conditioner.condition(np.zeros((0, self.config.dit.cond_token_dim), np.float32), 0)
    _ = self.denoiser  # Calibrating it must not be part of a warmup.
    with self.ops.warmup(), np.errstate(all="ignore"):
      blend = Blend(condition, 0.5) if blended else None
      self.compose(condition, self.window(frames), self.noise(0), times=(1.0, 0.0), blend=blend)
      next(self.codec.decode(self.window(window_frames(self.config.autoencoder.decoder.config)).source))
    memory.release_spare()

  def _velocity(self, context: Floats, condition: Condition, blend: Blend | None, guidance: float) -> Velocity:
    null = dataclasses.replace(condition, rows=np.zeros_like(condition.rows))
    conditions = [condition, *([blend.condition] if blend else []), *([null] if guidance > 1 else [])]
    first, *others = self.denoiser.velocities(context, conditions)

    def conditioned(x: Floats, t: float) -> Floats:
      return (1 - blend.weight) * first(x, t) + blend.weight * others[0](x, t) if blend else first(x, t)

    return guided(conditioned, others[-1], guidance) if guidance > 1 else conditioned

  def _measure_inputs(self) -> dict[str, Array]:
    """The level of each input of the DiT's matmuls, at the first, a middle and the last step on a few seconds of noise."""
    w = int8_calibration.measured_weights(self.checkpoint.model, "fp16") / DIT
    window = self.window(int8_calibration.FRAMES // 2)
    condition = self.condition(int8_calibration.PROMPT.caption, 60)
    denoiser = StableAudioDenoiser(w, self.config.dit)
    [velocity] = denoiser.velocities(build_context(window.source, window.kept), [condition])
    for draw, t in enumerate(int8_calibration.TIMES):
      velocity(self.noise(int8_calibration.SEED).draw(len(window.source), draw), t)
    return w.levels()
