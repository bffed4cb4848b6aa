"""Reference cases for any Stable Audio 3 checkpoint, computed by the official code in FP32.

To keep them small, noise and source sound are stored as their seeds, and sound as every `PCM_STEP`th sample.
"""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import numpy as np

from ace_tiny.checkpoint.sa3.checkpoint import StableAudioCheckpoint
from ace_tiny.kernels.quantization import Array
from ace_tiny.sampling.sa3 import WideNoise
from ace_tiny.units import CHANNELS, Floats
from evidence.gates.cases import require_own_cases, save_case
from evidence.subprocess_proxy import Proxy, isolated

log = logging.getLogger(__name__)

MODEL = "evidence.reference.stable_audio_model:OfficialModel"
PCM_STEP = 61  # It shares no factor with a patch, so every place in one is checked.
CAPTION = "warm synthwave, night drive, 110 BPM, A minor"
LONG_CAPTION = "Lo-fi hip hop:  dusty Rhodes over brushed drums, café noise and rain (雨), then a slow trumpet\nTrackType: Music"
SCHEDULES = {"type": "logsnr"}, {"type": "full"}
MAX_STEPS = 8

Tensors = dict[str, Array]


def seeded_pcm(seed: int, samples: int) -> Floats:
  return 0.15 * WideNoise(seed, channels=CHANNELS).draw(samples)


def _text(text: str) -> Array:
  return np.frombuffer(text.encode(), np.uint8)


class Oracle:
  """Makes the tensors of each kind of case from seeded inputs, with the official model that `reference` stands for."""

  def __init__(self, checkpoint: StableAudioCheckpoint, reference: Proxy):
    self._config = checkpoint.config
    self._frame_samples = checkpoint.config.autoencoder.frame_samples
    self._reference = reference

  def _noise(self, seed: int, frames: int, draw: int = 0) -> Floats:
    return WideNoise(seed, channels=self._config.dit.io_channels).draw(frames, draw)

  def condition(self, text: str, duration_s: float) -> Tensors:
    given = {"text": _text(text), "duration": np.array(duration_s)}
    return given | {"ids": self._reference.token_ids(text), "condition": self._reference.condition(text, duration_s)}

  def schedule(self) -> Tensors:
    steps, frames, duration_s = 7, 969, 90.0
    times = np.stack([self._reference.schedule(options, steps, frames) for options in SCHEDULES])
    return {"options": _text(msgspec.json.encode(SCHEDULES).decode()), "duration": np.array(duration_s), "times": times}

  def dit(self, frames: int, new: slice, t: float) -> Tensors:
    x, source, kept = self._noise(1, frames), self._noise(2, frames), np.ones((frames, 1), np.float32)
    kept[new] = 0
    condition = self._reference.condition(CAPTION, 180)
    velocity = self._reference.velocity(x, np.hstack([kept, kept * source]), condition, t)
    return {"x": x, "source": source, "kept": kept[:, 0], "condition": condition, "t": np.array(t), "velocity": velocity}

  def encode(self, frames: int) -> Tensors:
    samples = frames * self._frame_samples - 100  # The last patch is not whole.
    return {"seed": np.array(3), "samples": np.array(samples), "latents": self._reference.encode(seeded_pcm(3, samples))}

  def decode(self, frames: int) -> Tensors:
    latents = self._noise(4, frames)
    return {"latents": latents, "pcm": self._reference.decode(latents)[::PCM_STEP]}

  def end_to_end(self, duration_s: float, frames: int, kept: int) -> Tensors:
    """From text and sound to sound. The kept latents are put back before decoding, as Stability's MLX port does."""
    seed, steps = 5, min(self._config.sampling.steps, MAX_STEPS)
    noises = [self._noise(seed, frames, draw) for draw in range(steps + 1)]
    source = seeded_pcm(seed, kept * self._frame_samples)
    latents = self._reference.generate(CAPTION, duration_s, noises, steps, source if kept else None)
    if kept:
      latents[:kept] = self._reference.encode(np.pad(source, ((0, (frames - kept) * self._frame_samples), (0, 0))))[:kept]
    numbers = {"duration": duration_s, "seed": seed, "steps": steps, "kept": kept}
    given = {"text": _text(CAPTION)} | {name: np.array(number) for name, number in numbers.items()}
    return given | {"latents": latents, "pcm": self._reference.decode(latents)[::PCM_STEP]}


# The autoencoder's cases are longer than its windows, and the official code runs each of them whole.
CASE_MAKERS: dict[str, Callable[[Oracle], Tensors]] = {
  "condition_short": lambda oracle: oracle.condition(CAPTION, 180.0),
  "condition_long": lambda oracle: oracle.condition(LONG_CAPTION, 500.0),
  "schedule": Oracle.schedule,
  "dit_inpaint": lambda oracle: oracle.dit(108, slice(31, 80), 0.746),
  "vae_encode": lambda oracle: oracle.encode(108),
  "vae_decode": lambda oracle: oracle.decode(130),
  "e2e_text2music": lambda oracle: oracle.end_to_end(4.0, 108, 0),
  "e2e_continuation": lambda oracle: oracle.end_to_end(180.0, 108, 40),
}


def make_cases(checkpoint: StableAudioCheckpoint, folder: Path, names: Sequence[str]) -> None:
  """Compute the named cases in a child process, and save them in `folder`."""
  require_own_cases(folder, checkpoint.fingerprint)
  with isolated(MODEL, checkpoint) as reference:
    oracle = Oracle(checkpoint, reference)
    for name in names:
      log.info("stable-audio-3 is computing %s", name)
      save_case(folder, name, CASE_MAKERS[name](oracle), checkpoint.fingerprint)
  log.info("the cases are saved; on a machine without PyTorch, run them with --cases %s", folder)
