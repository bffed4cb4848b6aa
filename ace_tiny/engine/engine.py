"""A checkpoint on a device. Arrays go in and come out as NumPy, and each network is loaded when it is first needed."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import version

import numpy as np
from msgspec.structs import astuple

from ace_tiny import __version__
from ace_tiny.audio.timbre_excerpt import timbre_excerpt
from ace_tiny.checkpoint.adapters import chosen_adapter
from ace_tiny.checkpoint.checkpoint import Checkpoint, resident_bytes
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.checkpoint.config import Sampling
from ace_tiny.checkpoint.tokenizer import Tokenizer
from ace_tiny.engine import audio_codes, int8_calibration, selfcheck
from ace_tiny.engine.codec import DECODE_FRAMES, Codec
from ace_tiny.engine.denoiser import Denoiser, OnStep
from ace_tiny.engine.encoders import Encoders
from ace_tiny.kernels import internals, memory
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.models.weights import Weights
from ace_tiny.prompt import Prompt, Task
from ace_tiny.sampling.guidance import Apg
from ace_tiny.sampling.noise import philox_noise
from ace_tiny.sampling.sampler import MIN_FRAMES, Repaint, Velocity, published_sampling, sample, schedule
from ace_tiny.sampling.solvers import solver
from ace_tiny.units import LATENT_CHANNELS, Floats


class Engine:
  """For one thread: tinygrad's compile cache belongs to the thread that opened it."""

  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice):
    self.checkpoint, self.tokenizer = checkpoint, Tokenizer(checkpoint.text)
    self.choice, self.adapter = choice, chosen_adapter(choice, checkpoint.dit.shapes)
    precision = "int8-storage" if choice.precision == "auto" and checkpoint.dit.is_int8 else choice.precision
    self.ops = open_kernels(precision, choice.kernels, choice.graphs)
    # The VAE is a twentieth of the weights and the part most hurt by rounding, so INT8 leaves it at 16 bits.
    vae_ops = self.ops.at_16_bits() if self.ops.precision in ("int8", "int8-storage") else self.ops
    self.codec = Codec(Weights(checkpoint.vae, vae_ops), checkpoint.vae.config)

  @functools.cached_property
  def encoders(self) -> Encoders:
    return Encoders(self.checkpoint, self.ops)

  @functools.cached_property
  def denoiser(self) -> Denoiser:
    self.require_memory()
    input_rms = {}
    if self.ops.precision == "int8":
      input_rms = int8_calibration.input_rms(self.checkpoint, lambda prompt: self.condition(prompt, "text2music", 30))
    weights = Weights(self.checkpoint.dit, self.ops, "decoder.", input_rms, self.adapter)
    self.denoiser = Denoiser(weights, self.checkpoint.dit.config)
    selfcheck.warn_on_miss(self)  # It reads the attribute, which is therefore set first.
    return self.denoiser

  def require_memory(self) -> None:
    """For the DiT and the decoder. Ask before preparing a condition, which needs little and would only delay the refusal."""
    if "denoiser" not in vars(self):
      needed = resident_bytes(self.checkpoint, self.ops)
      if self.adapter and self.ops.precision == "fp32":  # Merged matrices stay in FP32.
        needed += sum(4 * math.prod(d.shape) - self.checkpoint.dit.exact_bytes(name) for name, d in self.adapter.deltas.items())
      memory.require(needed, f"This model at --precision {self.ops.precision}")

  def sampling(self, *, repaint: bool) -> Sampling:
    return published_sampling(self.checkpoint.dit.config, self.checkpoint.dit.name, repaint=repaint)

  def provenance(self) -> dict[str, str]:
    return {
      "device": internals.target(),
      "precision": self.ops.precision,
      "kernels": self.ops.name,
      "weights": self.checkpoint.fingerprint,
      **({"adapter": self.adapter.fingerprint} if self.adapter else {}),
      "ace_tiny": __version__,
      "tinygrad": version("tinygrad"),
    }

  def condition(self, prompt: Prompt, task: Task, duration_s: float, reference: Floats | None = None) -> Floats:
    """The rows that the DiT attends to: lyrics, one of timbre, then text."""
    lyric = self.encoders.lyric_rows(self.tokenizer.lyric_ids(prompt))
    [text] = self.encoders.text_rows([self.tokenizer.caption_ids(prompt, task, duration_s)])
    return np.concatenate([lyric, self.encoders.timbre_rows(reference), text])

  def compose(
    self,
    condition: Floats,
    frames: int,
    seed: int,
    *,
    source: Floats | None = None,
    region: tuple[int, int] | None = None,
    on_step: OnStep | None = None,
  ) -> Floats:
    """New latents. With `source`, its frames outside `region` are kept; the default region is all that follows it."""
    silence, length = self.checkpoint.silence, max(frames, MIN_FRAMES)
    self.checkpoint.require_frames(length)
    source = silence[:0] if source is None else source[:frames]
    repaint = Repaint(np.concatenate([source, silence[len(source) : length]]), *(region or (len(source), length)))
    new = np.broadcast_to(repaint.distances() == 0, repaint.source.shape)
    context = np.hstack([np.where(new, silence[:length], repaint.source), new], dtype=np.float32)
    noise = philox_noise(seed, length)
    steps, shift, guidance, name = astuple(self.sampling(repaint=len(source) > 0))
    if guidance <= 1 and name == "euler":
      return self.denoiser.denoise(noise, context, condition, steps=steps, shift=shift, repaint=repaint, on_step=on_step)[:frames]
    velocity = self.guided_flow(context, condition, Apg(guidance)) if guidance > 1 else self.denoiser.flow(context, condition)
    step = solver(name, seed)
    for done, latents in enumerate(sample(velocity, noise, schedule(steps, shift), step, None, repaint), 1):
      if on_step:
        on_step(done, latents.copy)
    return latents[:frames]

  def guided_flow(self, context: Floats, condition: Floats, apg: Apg) -> Velocity:
    conditioned = self.denoiser.flow(context, condition)
    # Cross-attention has no positions, so one row of the null condition is as good as many.
    null = self.denoiser.flow(context, self.checkpoint.dit.read("null_condition_emb")[0].astype(np.float32), null=True)
    return lambda x, t: apg(conditioned(x, t), null(x, t))

  def decode(self, latents: Floats, start: int = 0, stop: int | None = None) -> Iterator[Floats]:
    return self.codec.decode(latents, start, stop)

  def encode(self, pcm: Floats, on_window: Callable[[], None] | None = None) -> Floats:
    """The posterior's mean, where the official model draws an unseeded sample."""
    latents = self.codec.moments(pcm, on_window)[:, :LATENT_CHANNELS].copy()
    memory.release_spare()
    return latents

  def reference_latents(self, pcm: Floats, on_window: Callable[[], None] | None = None) -> Floats:
    """What the timbre encoder reads of a recording."""
    return self.encode(timbre_excerpt(pcm), on_window)

  def codes(self, latents: Floats, on_chunk: audio_codes.OnChunk | None = None) -> list[int]:
    """One audio code for every five frames, the last filled up with silence."""
    return audio_codes.codes(self.checkpoint, self.ops, latents, on_chunk)

  def hints(self, codes: Sequence[int], on_chunk: audio_codes.OnChunk | None = None) -> Floats:
    """What is left of the latents in their codes, five frames for each."""
    return audio_codes.hints(self.checkpoint, self.ops, codes, on_chunk)

  def warm(self, frames: Iterable[int], condition_rows: int) -> None:
    """Load the DiT and the decoder, and compile and capture all that composing these lengths will run."""
    condition = np.zeros((condition_rows, self.checkpoint.dit.config.condition_width), np.float32)
    prefixes = {self.sampling(repaint=True): self.checkpoint.silence[:1], self.sampling(repaint=False): None}
    for sampling in prefixes:
      self.denoiser.steps(sampling.steps, sampling.shift)  # These are kept, so they must be computed in earnest.
    with self.ops.rehearsal(), np.errstate(all="ignore"):
      for length, prefix in itertools.product(frames, prefixes.values()):
        self.compose(condition, length, seed=0, source=prefix)
      next(self.decode(np.zeros((DECODE_FRAMES, LATENT_CHANNELS), np.float32)))
    memory.release_spare()
