"""Reads and checks a source or a reference, and lays the source and its repainted region out in the track.

Such a sound is PCM as [samples, 2], or latents as [frames, 64].
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ace_tiny.audio.files import read_audio
from ace_tiny.audio.latent_files import is_latent_file, read_latents
from ace_tiny.errors import BadInput
from ace_tiny.request import MAX_DURATION_S, Request
from ace_tiny.units import CHANNELS, FRAME_RATE, FRAME_SAMPLES, LATENT_CHANNELS, SAMPLE_RATE, Floats, frames_in

MIN_SOUND_FRAMES = 3
DURATION_STEP_S = 0.1  # A duration is rounded to this, so one that is nearer to the source's length means that length.


def read_sound(path: Path | None) -> Floats | None:
  """PCM from an audio file, or latents from a latent file."""
  if path is None:
    return None
  return read_latents(path) if is_latent_file(path) else read_audio(path)


def is_pcm(sound: Floats) -> bool:
  return bool(sound.shape[1] == CHANNELS)


def samples_in(sound: Floats) -> int:
  return len(sound) * (1 if is_pcm(sound) else FRAME_SAMPLES)


def require_sound(name: str, sound: Floats | None) -> None:
  """Refuse an array of the wrong type, shape or length, or one that is not finite."""
  if sound is None:
    return
  if sound.ndim != 2 or sound.shape[1] not in (CHANNELS, LATENT_CHANNELS) or sound.dtype != np.float32:
    raise BadInput(
      f"The {name} is {sound.dtype} of shape {list(sound.shape)}. Give float32: 48 kHz PCM as [samples, 2], or latents as "
      "[frames, 64]."
    )
  if not MIN_SOUND_FRAMES * FRAME_SAMPLES <= samples_in(sound) <= MAX_DURATION_S * SAMPLE_RATE:
    length_s = samples_in(sound) / SAMPLE_RATE
    raise BadInput(f"The {name} lasts {length_s:g} s. Give {MIN_SOUND_FRAMES / FRAME_RATE:g} to {MAX_DURATION_S} s.")
  if not np.isfinite([sound.min(), sound.max()]).all():
    raise BadInput(f"The {name} holds values that are not finite. Export it again.")


def names_region(request: Request) -> bool:
  """Whether the request sets a region to repaint."""
  start_s, end_s = request.repainting_start, request.repainting_end
  return (start_s != 0 or end_s > 0) and (start_s, end_s) != (-1, -1)  # Older files say "none" with -1 in both.


@dataclass(frozen=True)
class SourceLayout:
  """How long the track is, where the source lies in it, and which frames are new."""

  frames: int
  lead_frames: int = 0  # before the source, when outpainting
  region: tuple[int, int] | None = None

  @staticmethod
  def around(source: Floats, request: Request) -> "SourceLayout":
    """The layout that a request's task, duration and region give to a source."""
    frames = samples_in(source) // FRAME_SAMPLES
    if not (request.task_type == "repaint" or (request.task_type == "lego" and names_region(request))):
      is_shorter = 0 < request.duration <= frames / FRAME_RATE - DURATION_STEP_S
      return SourceLayout(frames_in(request.duration) if is_shorter else frames)

    start_s, end_s = request.repainting_start, request.repainting_end
    if request.extend:
      length_s = samples_in(source) / SAMPLE_RATE
      start_s, end_s = (length_s, length_s + request.extend) if request.extend > 0 else (request.extend, 0)
    if end_s < 0:
      end_s = 0 if start_s < 0 else samples_in(source) / SAMPLE_RATE
    if end_s <= start_s:
      raise BadInput(
        f"The region from {start_s:g} s to {end_s:g} s is empty. Set `repainting_end` later than `repainting_start`."
      )

    lead = max(0, round(-start_s * FRAME_RATE))
    # A region that starts past the source's end starts at that end, or the silence between would be kept.
    start, stop = min(max(0, _frame_at(start_s)), frames), lead + _frame_at(end_s)
    frames = max(lead + frames, stop)
    start = min(start, frames - 1)
    return SourceLayout(frames, lead, (start, max(stop, start + 1)))

  def placed(self, source: Floats, silence: Floats) -> Floats:
    """The source, cut or with silence around it."""
    if not is_pcm(source):
      source = source[: self.frames]
      return np.concatenate([silence[: self.lead_frames], source, silence[: self.frames - self.lead_frames - len(source)]])
    return self.placed_pcm(source)

  def placed_pcm(self, source: Floats) -> Floats:
    """It keeps what follows its last whole frame, unless the region ends there."""
    lead, whole = self.lead_frames * FRAME_SAMPLES, self.frames * FRAME_SAMPLES
    if lead or len(source) < whole:
      source = np.pad(source, ((lead, max(0, whole - lead - len(source))), (0, 0)))
    return source if self.region and self.region[1] < self.frames else source[:whole]


def _frame_at(time_s: float) -> int:
  return math.floor(round(time_s * FRAME_RATE, 6))  # 4.6 s is frame 115, though 4.6 * 25 is just under it.
