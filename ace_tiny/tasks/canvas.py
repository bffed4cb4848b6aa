"""Where a source lies in the piece that is composed, and which part of that piece is new."""

import math
from dataclasses import dataclass

import numpy as np

from ace_tiny.tasks.request import Request
from ace_tiny.tasks.sounds import is_pcm, samples_in
from ace_tiny.units import FRAME_RATE, FRAME_SAMPLES, SAMPLE_RATE, Floats, frames_in
from device.errors import BadInput

DURATION_STEP_S = 0.1  # A duration is rounded to this, so one that is nearer to the source's length means that length.


def names_region(request: Request) -> bool:
  start_s, end_s = request.repainting_start, request.repainting_end
  return (start_s != 0 or end_s > 0) and (start_s, end_s) != (-1, -1)  # Older files say "none" with -1 in both.


@dataclass(frozen=True)
class Canvas:
  frames: int
  lead_frames: int = 0  # before the source, when outpainting
  region: tuple[int, int] | None = None

  @staticmethod
  def around(source: Floats, request: Request) -> "Canvas":
    frames, start_s, end_s = samples_in(source) // FRAME_SAMPLES, request.repainting_start, request.repainting_end
    if not (request.task_type == "repaint" or (request.task_type == "lego" and names_region(request))):
      is_shorter = 0 < request.duration <= frames / FRAME_RATE - DURATION_STEP_S
      return Canvas(frames_in(request.duration) if is_shorter else frames)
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
    return Canvas(frames, lead, (start, max(stop, start + 1)))

  def placed(self, source: Floats, silence: Floats) -> Floats:
    """The source, cut or with silence around it. PCM keeps what follows its last whole frame, unless the region ends there."""
    if not is_pcm(source):
      source = source[: self.frames]
      return np.concatenate([silence[: self.lead_frames], source, silence[: self.frames - self.lead_frames - len(source)]])
    lead, whole = self.lead_frames * FRAME_SAMPLES, self.frames * FRAME_SAMPLES
    if lead or len(source) < whole:
      source = np.pad(source, ((lead, max(0, whole - lead - len(source))), (0, 0)))
    return source if self.region and self.region[1] < self.frames else source[:whole]


def _frame_at(time_s: float) -> int:
  return math.floor(round(time_s * FRAME_RATE, 6))  # 4.6 s is frame 115, though 4.6 * 25 is a hair under it.
