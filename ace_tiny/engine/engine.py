"""A checkpoint on a device. Arrays go in and come out as NumPy, and each network is loaded when it is first needed."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from importlib.metadata import version

import numpy as np

from ace_tiny import __version__
from ace_tiny.checkpoint.adapters import chosen_adapter
from ace_tiny.checkpoint.checkpoint import Checkpoint, resident_bytes
from ace_tiny.checkpoint.config import default_sampling
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.tokenizer import Tokenizer
from ace_tiny.engine import int8_calibration, selfcheck
from ace_tiny.engine.codec import DECODE_FRAMES, AudioCodes, Codec
from ace_tiny.engine.conditions import ConditionBuilder, Encoders
from ace_tiny.engine.denoiser import Denoiser
from ace_tiny.engine.dit_input import MIN_FRAMES, Region, build_input
from ace_tiny.errors import Setting
from ace_tiny.kernels import internals, memory
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.kernels.precision import INT8_PRECISIONS
from ace_tiny.models.weights import Weights
from ace_tiny.progress import Progress, no_progress
from ace_tiny.prompt import Prompt, Task
from ace_tiny.sampling.noise import philox_noise
from ace_tiny.sampling.sampler import OnStep, Sampling
from ace_tiny.units import LATENT_CHANNELS, Floats


class Engine:
  """The networks of one checkpoint. Use it from one thread: tinygrad's compile cache belongs to the thread that opened it."""

  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice):
    self.checkpoint = checkpoint
    self.choice = choice
    self.tokenizer = Tokenizer(checkpoint.text)
    self.adapter = chosen_adapter(choice, checkpoint.dit.shapes)

    precision = "int8-storage" if choice.precision == "auto" and checkpoint.dit.is_int8 else choice.precision
    self.ops = open_kernels(precision, choice.kernels, choice.graphs)
    # The VAE is a twentieth of the weights and the part most hurt by rounding, so INT8 leaves it at 16 bits.
    vae_ops = self.ops.at_16_bits() if self.ops.precision in INT8_PRECISIONS else self.ops
    self.codec = Codec(Weights(checkpoint.vae, vae_ops), checkpoint.vae.config)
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
    weights = Weights(self.checkpoint.dit, self.ops, "decoder.", input_rms, self.adapter)
    denoiser = Denoiser(weights, self.checkpoint.dit.config)
    selfcheck.warn(selfcheck.misses(self.checkpoint, self.provenance, self.encoders, lambda: denoiser.dit))
    return denoiser

  def selfcheck_misses(self) -> list[str] | None:
    """Each stage that differs from the values logged from the published weights, or None if there are none for these."""
    return selfcheck.misses(self.checkpoint, self.provenance, self.encoders, lambda: self.denoiser.dit)

  def require_memory(self) -> None:
    """Refuse a DiT and a decoder that will not fit. Ask before preparing a condition, which would only delay the refusal."""
    if "denoiser" in vars(self):
      return
    needed = resident_bytes(self.checkpoint, self.ops)
    if self.adapter and self.ops.precision == "fp32":  # Merged matrices stay in FP32.
      needed += sum(4 * math.prod(d.shape) - self.checkpoint.dit.exact_bytes(name) for name, d in self.adapter.deltas.items())
    memory.require(needed, "This model at ", Setting("precision", self.ops.precision))

  def sampling(self, *, repaint: bool) -> Sampling:
    """The sampler settings that `compose` uses."""
    return default_sampling(self.checkpoint.dit.config, self.checkpoint.dit.name, repaint=repaint)

  def provenance(self) -> dict[str, str]:
    """What a result depends on besides its inputs, for reports and cache keys."""
    return {
      "device": internals.target(),
      "precision": self.ops.precision,
      "kernels": self.ops.name,
      "weights": self.checkpoint.fingerprint,
      **({"adapter": self.adapter.fingerprint} if self.adapter else {}),
      "ace_tiny": __version__,
      "tinygrad": version("tinygrad"),
    }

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
    on_step: OnStep | None = None,
  ) -> Floats:
    """New latents, by the variant's default sampling.

    With `source`, its frames outside `region` are kept. The default region is all that follows it.
    """
    length = max(frames, MIN_FRAMES)
    self.checkpoint.require_frames(length)

    source = self.checkpoint.silence[:0] if source is None else source[:frames]
    inputs = build_input(self.checkpoint.silence, condition, frames, source, region or (len(source), length))
    sampling = self.sampling(repaint=len(source) > 0)
    return self.denoiser.sample(inputs, philox_noise(seed, length), sampling, seed=seed, on_step=on_step)[:frames]

  def decode(self, latents: Floats, start: int = 0, stop: int | None = None) -> Iterator[Floats]:
    """PCM for frames [start, stop), block by block."""
    return self.codec.decode(latents, start, stop)

  def encode(self, pcm: Floats, progress: Progress = no_progress) -> Floats:
    """The latents of the whole frames in `pcm`."""
    return self.codec.encode(pcm, progress)

  def warm(self, frames: Iterable[int], condition_rows: int) -> None:
    """Load the DiT and the decoder, and compile and capture all that composing these lengths will run."""
    condition = np.zeros((condition_rows, self.checkpoint.dit.config.condition_width), np.float32)
    prefixes = {self.sampling(repaint=True): self.checkpoint.silence[:1], self.sampling(repaint=False): None}
    for sampling in prefixes:
      self.denoiser.embed_schedule(sampling)  # These are kept, so they must not be computed in a warmup.

    with self.ops.warmup(), np.errstate(all="ignore"):
      for length, prefix in itertools.product(frames, prefixes.values()):
        self.compose(condition, length, seed=0, source=prefix)
      next(self.decode(np.zeros((DECODE_FRAMES, LATENT_CHANNELS), np.float32)))
    memory.release_spare()
