"""A checkpoint on a device. Arrays go in and come out as NumPy, and each network is loaded when it is first needed."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version

import numpy as np

from ace_tiny import __version__
from ace_tiny.checkpoint.adapters import Adapter, chosen_adapter
from ace_tiny.checkpoint.checkpoint import Checkpoint, resident_bytes
from ace_tiny.checkpoint.config import default_sampling
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.tokenizer import Tokenizer
from ace_tiny.engine import int8_calibration, selfcheck
from ace_tiny.engine.codec import DECODE_FRAMES, AudioCodes, Codec, vae_kernels
from ace_tiny.engine.conditions import ConditionBuilder, Encoders
from ace_tiny.engine.denoiser import Denoiser
from ace_tiny.engine.dit_input import MIN_FRAMES, Blend, Region, build_input
from ace_tiny.errors import Setting
from ace_tiny.kernels import internals, memory
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.kernels.plain import Kernels
from ace_tiny.kernels.precision import SMALLEST
from ace_tiny.models.switchable_weights import SwitchableWeights
from ace_tiny.models.weights import Weights
from ace_tiny.progress import Progress, no_progress
from ace_tiny.prompt import Prompt, Task
from ace_tiny.sampling.noise import Noise, philox_noise
from ace_tiny.sampling.repaint import renoised
from ace_tiny.sampling.sampler import OnStep, Sampling, from_nearest, schedule
from ace_tiny.units import LATENT_CHANNELS, Floats

# The share of a revision's steps that see the source. With fewer the beat slips, and with more the old sound stays.
COVER_STRENGTH = 0.6

log = logging.getLogger(__name__)

Conditioning = tuple[Floats, Blend | None]


def provenance(ops: Kernels, fingerprint: str, adapter: Adapter | None = None) -> dict[str, str]:
  """What a result depends on besides its inputs, for reports and cache keys."""
  return {
    "device": internals.target(),
    "precision": ops.precision,
    "kernels": ops.name,
    "weights": fingerprint,
    **({"adapter": adapter.fingerprint} if adapter else {}),
    "ace_tiny": __version__,
    "tinygrad": version("tinygrad"),
  }


def _fitting(checkpoint: Checkpoint, choice: ModelChoice, ops: Kernels) -> Kernels:
  """These kernels, or those of the smallest precision if the model fits only at that."""
  if (free_bytes := memory.free_bytes()) is None:
    return ops
  free_bytes += memory.resident_bytes()  # An earlier model goes before this one loads.
  if not resident_bytes(checkpoint, ops.at(SMALLEST)) <= free_bytes < (needed_bytes := resident_bytes(checkpoint, ops)):
    return ops
  log.warning(
    "Using %s, since at %s this model needs %.1f GB, and %.1f GB is free.",
    *(Setting("precision", SMALLEST), ops.precision, needed_bytes / 1e9, free_bytes / 1e9),
  )
  return open_kernels(SMALLEST, choice.kernels, choice.graphs)


class Engine:
  """The networks of one checkpoint. Use it from one thread: tinygrad's compile cache belongs to the thread that opened it."""

  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice, adaptable: frozenset[str] = frozenset()):
    """`adaptable` names the weights that `switch_adapter` may change, besides those of the chosen adapter."""
    self.checkpoint = checkpoint
    self.choice = choice
    self.tokenizer = Tokenizer(checkpoint.text)
    self.adapter = chosen_adapter(choice, checkpoint.dit.shapes)  # the one that it starts with
    self._adaptable = adaptable.union(self.adapter.deltas if self.adapter else ())

    precision = "int8-storage" if choice.precision == "auto" and checkpoint.dit.is_int8 else choice.precision
    self.ops = open_kernels(precision, choice.kernels, choice.graphs)
    if precision == "auto":
      self.ops = _fitting(checkpoint, choice, self.ops)
    self.codec = Codec(Weights(checkpoint.vae, vae_kernels(self.ops)), checkpoint.vae.config)
    self.encoders = Encoders(checkpoint, self.ops)
    self.conditions = ConditionBuilder(self.encoders, self.codec)
    self.audio_codes = AudioCodes(checkpoint, Weights(checkpoint.dit, self.ops.at("fp32")))

  @functools.cached_property
  def denoiser(self) -> Denoiser:
    """The DiT, which is loaded and checked on first use."""
    self.require_memory()
    input_rms = {}
    if self.ops.precision == "int8":
      input_rms = int8_calibration.input_rms(self.checkpoint, lambda prompt: self.condition(prompt, "text2music", 30))
    self._weights = SwitchableWeights(self.checkpoint.dit, self.ops, "decoder.", input_rms, self.adapter, self._adaptable)
    denoiser = Denoiser(self._weights, self.checkpoint.dit.config)
    selfcheck.warn(selfcheck.misses(self.checkpoint, self.provenance, self.encoders, lambda: denoiser.dit))
    return denoiser

  def switch_adapter(self, adapter: Adapter | None, before_each: Callable[[], None] = lambda: None) -> None:
    """Merge another adapter, or none, into the loaded DiT. If `before_each` raises, call this again before sampling."""
    denoiser = self.denoiser
    if any(".time_embed" in name for name in self._adaptable):
      denoiser.forget_times()
    self._weights.switch(adapter, before_each)
    memory.release_spare()

  def selfcheck_misses(self) -> list[str] | None:
    """Each stage that differs from the values logged from the published weights, or None if there are none for these."""
    return selfcheck.misses(self.checkpoint, self.provenance, self.encoders, lambda: self.denoiser.dit)

  def require_memory(self) -> None:
    """Refuse a DiT and a decoder that will not fit. Ask before preparing a condition, which would only delay the refusal."""
    if "denoiser" in vars(self):
      return
    needed = resident_bytes(self.checkpoint, self.ops)
    if self.ops.precision == "fp32":  # Merged matrices stay in FP32.
      dit = self.checkpoint.dit
      needed += sum(4 * math.prod(dit.shapes[name]) - dit.exact_bytes(name) for name in self._adaptable)
    memory.require(needed, "This model at ", Setting("precision", self.ops.precision))

  def sampling(self, *, repaint: bool) -> Sampling:
    """The sampler settings that `compose` uses."""
    return default_sampling(self.checkpoint.dit.config, self.checkpoint.dit.name, repaint=repaint)

  def provenance(self) -> dict[str, str]:
    return provenance(self.ops, self.checkpoint.fingerprint, self.adapter)

  def condition(self, prompt: Prompt, task: Task, duration_s: float) -> Floats:
    """The condition of a prompt with no timbre reference."""
    lyric_ids = self.tokenizer.lyric_ids(prompt)
    caption_ids = self.tokenizer.caption_ids(prompt, task, duration_s)
    [timbre] = self.conditions.rows("timbre", [None])
    return self.conditions.build(lyric_ids, timbre, [caption_ids])[0]

  def compose(
    self,
    condition: Floats,
    frames: int,
    seed: int,
    *,
    source: Floats | None = None,
    region: Region | None = None,
    blend: Blend | None = None,
    on_step: OnStep | None = None,
  ) -> Floats:
    """New latents, by the variant's default sampling.

    With `source`, its frames outside `region` are kept. The default region is all that follows it.
    """
    length = max(frames, MIN_FRAMES)
    self.checkpoint.require_frames(length)

    source = self.checkpoint.silence[:0] if source is None else source[:frames]
    inputs = build_input(self.checkpoint.silence, condition, frames, source, region or (len(source), length), blend=blend)
    sampling = self.sampling(repaint=len(source) > 0)
    return self.denoiser.sample(inputs, philox_noise(seed, length), sampling, fresh=Noise(seed), on_step=on_step)[:frames]

  def revise(
    self, source: Floats, noise_level: float, seed: int, *, cover: Conditioning, free: Conditioning, on_step: OnStep | None = None
  ) -> Floats:
    """The source's beats and chords in another sound, by the last steps of the schedule from the source in noise.

    This is the official cover of less than full strength, on latents: it is conditioned by `cover`, and then by `free`, which is
    the prompt for text2music. A repaint would keep the old sound for about a bar, and lose the beat.
    """
    silence, sampling = self.checkpoint.silence, self.sampling(repaint=False)
    first = build_input(silence, cover[0], len(source), source, blend=cover[1])
    then = build_input(silence, free[0], len(source), blend=free[1])
    times = from_nearest(schedule(sampling.steps, sampling.shift), noise_level)
    start = renoised(source, philox_noise(seed, len(source)), times[0])
    switch = COVER_STRENGTH, then
    return self.denoiser.sample(first, start, sampling, fresh=Noise(seed), times=times, switch=switch, on_step=on_step)

  def decode(self, latents: Floats, start: int = 0, stop: int | None = None) -> Iterator[Floats]:
    """PCM for frames [start, stop), block by block."""
    return self.codec.decode(latents, start, stop)

  def encode(self, pcm: Floats, progress: Progress = no_progress) -> Floats:
    """The latents of the whole frames in `pcm`."""
    return self.codec.encode(pcm, progress)

  def warm(self, frames: Iterable[int], condition_rows: int, *, blended: bool = False) -> None:
    """Load the DiT and the decoder, and compile and capture all that composing these lengths will run.

    `blended` is for a blend or a revision, which step on the host.
    """
    condition = np.zeros((condition_rows, self.checkpoint.dit.config.condition_width), np.float32)
    prefixes = {self.sampling(repaint=True): self.checkpoint.silence[:1], self.sampling(repaint=False): None}
    for sampling in prefixes:
      self.denoiser.embed_schedule(sampling)  # These are kept, so they must not be computed in a warmup.

    with self.ops.warmup(), np.errstate(all="ignore"):
      for length, prefix in itertools.product(frames, [None] if blended else prefixes.values()):
        self.compose(condition, length, seed=0, source=prefix, blend=Blend(condition, 0.5) if blended else None)
      next(self.decode(np.zeros((DECODE_FRAMES, LATENT_CHANNELS), np.float32)))
    memory.release_spare()
