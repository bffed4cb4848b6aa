"""Stable Audio 3 as a back end. Its state is its latents.

A frame here is a pair of the model's, since its decoder works on pairs. That is 8,916.46 samples at 48 kHz, and is played as
8,916, so the music runs 52 parts in a million fast: 0.09 cents, about the error of a sound card's clock.
"""

import logging
import math
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import safetensors.numpy
import soxr

from ace_tiny.checkpoint.locate import log as locate_log
from ace_tiny.checkpoint.model_choice import SA3_SMALL, ModelChoice
from ace_tiny.checkpoint.sa3.config import ModelConfig
from ace_tiny.checkpoint.sa3.locate import is_on_disk as is_stored
from ace_tiny.checkpoint.sa3.locate import locate
from ace_tiny.checkpoint.sa3.published import model_config
from ace_tiny.checkpoint.sa3.tokenizer import prompt_text
from ace_tiny.engine.dit_input import looped
from ace_tiny.errors import BadInput
from ace_tiny.kernels.precision import Precision
from ace_tiny.prompt import Prompt
from ace_tiny.system.cache import FileCache
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.backends.base import Backend, BackendSpec, Progress
from composer.backends.identity_file import Identity, text_key
from composer.music.roles import with_role
from composer.protocol.worker import Compose, Geometry, Hello, Revision

if TYPE_CHECKING:  # The daemon imports this module too, and must stay clear of tinygrad.
  from ace_tiny.engine.sa3.denoiser import Condition
  from ace_tiny.engine.sa3.engine import StableAudioEngine
  from ace_tiny.engine.speed import Workload

log = logging.getLogger(__name__)

RESAMPLER_REACH_FRAMES = 1
# What the model is told of the piece's length. Told a window's own, it fades out, and it has been heard to do so with 120 s.
ENDLESS_DURATION_S = 180
GUARD_FRAMES = 32  # 5.9 s. The official model composes 6 s beyond an ending, too.
# On the usual schedule, the two levels of noise leave 3 and 4 steps.
REVISION = Revision(window_frames=96, prefix_frames=12, guard_frames=16, preview_frames=12, noise_small=0.75, noise_large=0.89)
NO_TIMBRE = "Stable Audio 3 takes no timbre. Leave out --ref-audio, or go on from the recording with --src-audio."


def geometry_of(config: ModelConfig) -> Geometry:
  """With the memory tokens, each window is a multiple of 64 tokens. The usual one keeps 12 s, and adds 30 s."""
  return Geometry(
    frame_samples=round(2 * SAMPLE_RATE / config.frame_rate),
    state_width=2 * config.dit.io_channels,
    window_frames=(160, 192, 256),
    opening_frames=192,
    prefix_frames=64,
    loose_prefix_frames=44,
    lag_frames=config.autoencoder.decoder.config.reach_pairs + RESAMPLER_REACH_FRAMES,
    guard_frames=GUARD_FRAMES,
    final_guard_frames=GUARD_FRAMES,
    long_window_frames=(384,),
    revision=REVISION,
    blends=True,
  )


def usual_workload(config: ModelConfig) -> "Workload":
  """The usual section, in the model's own frames."""
  from ace_tiny.engine.speed import Workload

  geometry = geometry_of(config)
  window = geometry.window_frames[-1]
  return Workload(2 * window, 2 * (window - geometry.prefix_frames - geometry.guard_frames))


def speed_advice(choice: ModelChoice) -> str:
  """For a machine on which ACE-Step does not keep up: that the small model should, or nothing if it would not."""
  from ace_tiny.engine.auto_precision import MAX_RTF
  from ace_tiny.engine.sa3.auto_precision import candidates
  from ace_tiny.engine.sa3.speed import predicted_rtf
  from ace_tiny.kernels.devices import open_kernels

  config = msgspec.convert(model_config(SA3_SMALL), ModelConfig)
  for precision in candidates(open_kernels("auto", choice.kernels, choice.graphs)):
    if (rtf := predicted_rtf(open_kernels(precision, choice.kernels, choice.graphs), config, usual_workload(config))) <= MAX_RTF:
      return f"Stable Audio 3 should keep up here, at {rtf:.2g} s for each second of music: try `ace-tiny play --composer sa3`."
  return ""


class StableAudioBackend(Backend):
  """Composes each section by inpainting what follows its prefix, or revises a draft, and decodes what is to be heard."""

  def __init__(self, engine: "StableAudioEngine"):
    self.geometry = geometry_of(engine.config)
    self._choice = engine.choice  # the user's own
    self._model_samples = 2 * engine.config.autoencoder.frame_samples  # in one of this back end's frames
    self._paced_precision: Precision | None = None  # It is chosen once, since a loaded DiT would count against the free memory.
    self._previewed: tuple[Compose, Floats] | None = None  # a request, and its state
    self._use_engine(engine)

  def prepare(self, hello: Hello, progress: Progress) -> None:
    """Load and compile all that a run will need."""
    if hello.reference is not None:
      raise BadInput(NO_TIMBRE)
    if any(row and row[0] != "[" for row in hello.prompt.lyrics.splitlines()):
      log.warning("Stable Audio 3 does not sing, so the lyrics are not used.")
    identity = Identity.from_bytes(hello.identity) if hello.identity else None
    self._choose_precision(hello.paced, progress)
    self._engine.require_memory()
    self._texts.use(identity)

    if hello.paced:  # Steering must know how long a new caption takes, and the first pass is all compiling.
      progress("loading")
      self._engine.conditioner.warm()
      progress("preparing")
      self._engine.conditioner.text_rows(prompt_text(hello.prompt))
    paced_windows = (REVISION.window_frames, *self.geometry.long_window_frames) if hello.paced else ()
    for frames in (*self.geometry.window_frames, *paced_windows):
      self._warm(frames, progress, blended=hello.paced)

  def preview(self, request: Compose, progress: Progress) -> Floats:
    state = self._sample(request, progress)
    self._previewed = request, state
    start = 0 if request.prefix is None else len(request.prefix)
    return self._sound(state, start, start + request.preview_frames, progress)

  def compose(self, request: Compose, progress: Progress) -> tuple[Floats, Floats]:
    """The latents and the PCM of one section."""
    previewed, self._previewed = self._previewed, None
    state = previewed[1] if previewed and previewed[0] is request else self._sample(request, progress)
    start, stop = request.span(self.geometry)
    return state[start:], self._sound(state, start, stop, progress)

  def provenance(self) -> dict[str, str]:
    untrained = {"untrained": "yes"} if self._engine.checkpoint.model.is_seeded else {}
    return {"backend": "sa3", **self._engine.provenance(), **untrained}

  def device_bytes(self) -> int:
    from ace_tiny.kernels.memory import resident_bytes

    return resident_bytes()

  def _use_engine(self, engine: "StableAudioEngine") -> None:
    self._engine = engine
    self._texts = CachedTexts(engine)
    self._warmed: set[tuple[int, bool]] = set()

  def _choose_precision(self, paced: bool, progress: Progress) -> None:
    """A paced run computes in a precision that keeps up. Any other has the user's own, so that a seed gives the same samples."""
    from ace_tiny.engine.sa3 import auto_precision
    from ace_tiny.engine.sa3.engine import StableAudioEngine
    from ace_tiny.kernels.memory import collect_garbage

    checkpoint, precision = self._engine.checkpoint, self._choice.precision
    if paced:
      precision = self._paced_precision = self._paced_precision or auto_precision.choose(
        checkpoint, self._choice, usual_workload(checkpoint.config), lambda: progress("loading")
      )
    if precision != self._engine.choice.precision:
      self._use_engine(StableAudioEngine(checkpoint, msgspec.structs.replace(self._choice, precision=precision)))
      collect_garbage()

  def _sample(self, request: Compose, progress: Progress) -> Floats:
    """The window's state, up to its guard."""
    from ace_tiny.engine.sa3.engine import Blend

    engine, frames = self._engine, request.window_frames
    prefix = request.prefix if request.source is None else self._encoded(request.source, progress)
    window = engine.window(2 * frames, None if prefix is None else self._latents(prefix))
    if prefix is not None and request.draft is not None:
      source = looped(np.concatenate([prefix, request.draft]), frames)
      window = window._replace(source=self._latents(source), noise_level=request.noise)

    weight = request.weight if request.blend else 0.0
    prompts = [prompt for prompt, share in ((request.prompt, 1 - weight), (request.blend, weight)) if prompt and share]
    first, *others = (self._condition(prompt, request, progress) for prompt in prompts)
    blend = Blend(others[0], weight) if others else None
    self._warm(frames, progress, blended=bool(blend))
    progress("composing")
    latents = engine.compose(first, window, engine.noise(request.seed), blend=blend, on_step=lambda *_: progress("composing"))
    return latents.reshape(frames, -1)[: request.kept_frames]

  def _condition(self, prompt: Prompt, request: Compose, progress: Progress) -> "Condition":
    """Only the last section is told that the piece ends, in whole seconds as the model was in training."""
    duration_s = math.floor(request.kept_frames * self.geometry.frame_s) if request.final else ENDLESS_DURATION_S
    return self._engine.conditioner.condition(self._texts.rows(prompt_text(prompt), progress), duration_s)

  def _latents(self, state: Floats) -> Floats:
    return state.reshape(2 * len(state), -1)

  def _encoded(self, pcm: Floats, progress: Progress) -> Floats:
    frames = len(pcm) // self.geometry.frame_samples
    resampled = soxr.resample(pcm, self.geometry.frame_samples, self._model_samples)[: frames * self._model_samples]
    return self._engine.codec.encode(resampled, lambda *_: progress("loading")).reshape(frames, -1)

  def _sound(self, state: Floats, start: int, stop: int, progress: Progress) -> Floats:
    """The PCM of frames [start, stop). With a frame more at each end for the resampler, sections join with no seam."""
    first, last = max(0, start - RESAMPLER_REACH_FRAMES), min(len(state), stop + RESAMPLER_REACH_FRAMES)
    blocks = []
    progress("composing")
    for block in self._engine.codec.decode(self._latents(state), 2 * first, 2 * last):
      blocks.append(block)
      progress("composing")
    samples = self.geometry.frame_samples
    pcm: Floats = soxr.resample(np.concatenate(blocks), self._model_samples, samples)
    return pcm[(start - first) * samples : (stop - first) * samples]

  def _warm(self, frames: int, progress: Progress, *, blended: bool) -> None:
    if (frames, blended) not in self._warmed:
      progress("loading")
      self._engine.warm(2 * frames, blended=blended)
      self._warmed |= {(frames, False), (frames, blended)}


class CachedTexts:
  """The text encoder's rows, taken from the identity in use, else from a cache on disk, else encoded."""

  def __init__(self, engine: "StableAudioEngine"):
    self._engine = engine
    self._provenance = engine.provenance()
    self._cache = FileCache("conditions")
    self._identity_rows: dict[str, Floats] = {}  # These stay out of the cache, as a file may say anything.

  def use(self, identity: Identity | None) -> None:
    """Take rows from this identity from now on, and no longer from an earlier one."""
    self._identity_rows = {}
    if identity:
      config = self._engine.config
      identity.require_weights(self._engine.checkpoint.fingerprint)
      for key, (role, _, _) in identity.texts().items():
        tokens, width = identity.rows[key].shape
        if tokens > config.prompt_tokens or width != config.dit.cond_token_dim:
          raise BadInput(f"The identity's {key:.80} does not fit this model. Make it again with `ace-tiny prepare`.")
        self._identity_rows[prompt_text(with_role(identity.prompt, identity.roles[role]))] = identity.rows[key]

  def rows(self, text: str, progress: Progress) -> Floats:
    if text in self._identity_rows:
      return self._identity_rows[text]
    if content := self._cache.find((self._provenance, text)):
      return safetensors.numpy.load(content)["rows"]
    progress("preparing")
    rows = self._engine.conditioner.text_rows(text)
    self._cache.keep((self._provenance, text), safetensors.numpy.save({"rows": np.ascontiguousarray(rows)}))
    return rows


def identity(prompt: Prompt, roles: dict[str, str], choice: ModelChoice) -> Identity:
  """Encode the prompt for every role. The text is the same in every window, and there are no rows of lyrics or timbre."""
  checkpoint = locate(choice)
  from ace_tiny.engine.sa3.engine import StableAudioEngine

  encode = StableAudioEngine(checkpoint, choice).conditioner.text_rows
  rows = {text_key(role, "text2music", 0): encode(prompt_text(with_role(prompt, words))) for role, words in roles.items()}
  rows |= dict.fromkeys(("lyric", "timbre"), np.zeros((0, checkpoint.config.dit.cond_token_dim), np.float32))
  return Identity(prompt, roles, checkpoint.fingerprint, rows)


def is_on_disk(spec: BackendSpec) -> bool:
  return is_stored(spec.choice)


def fetch(spec: BackendSpec) -> str:
  """Download the weights if need be, and return their fingerprint."""
  spec.require_no_adapter()
  return locate(spec.choice).fingerprint


def load(spec: BackendSpec) -> StableAudioBackend:
  from ace_tiny.engine.sa3.engine import StableAudioEngine

  locate_log.setLevel(logging.ERROR)  # `fetch` has given its warnings.
  return StableAudioBackend(StableAudioEngine(locate(spec.choice), spec.choice))
