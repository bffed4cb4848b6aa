"""Where an archive left off."""

import logging
import os
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from ace_tiny.prompt import Prompt
from ace_tiny.units import Floats
from composer import events
from composer.archive.reader import DamagedArchive, Take, read_takes
from composer.archive.schema import LATENTS_KEY, LOG
from composer.daemon.run_config import Resumed
from composer.music.roles import AUTO, OUTRO
from composer.music.score import MusicTarget, ScoreSettings
from composer.protocol.control import Steer
from composer.protocol.renderer import Controls, Position
from composer.protocol.worker import Geometry

MOST_VALUES = 1 << 24  # of a prefix; one of raw sound holds about a million

log = logging.getLogger(__name__)


def last_take(folder: Path) -> Take | None:
  """The last with music of its own. One that ended while its worker warmed up holds nothing to go on from."""
  takes = read_takes(folder) if os.path.exists(folder / LOG) else []  # noqa: PTH110 (pathlib raises for an overlong name)
  return next((take for take in reversed(takes) if take.samples and take.of(events.Spliced)), None)


def last_wish(take: Take, prompt: Prompt) -> MusicTarget:
  """The listener's last, even if it had yet to land. `prompt` is from `left_off`, and has the piece's tempo and key."""
  told: list[events.Began | events.Commanded] = [*take.of(events.Began), *take.of(events.Commanded)]
  if not (wish := next((event.wish for event in reversed(told) if event.wish), None)):
    states = [section.state for section in take.of(events.Spliced) if section.caption == prompt.caption]
    return MusicTarget(prompt, AUTO, states[-1])
  return MusicTarget(ScoreSettings(caption=wish.caption, bpm=wish.bpm, key=wish.key).over(prompt), wish.role, wish.state)


def left_off(take: Take) -> tuple[Resumed, Prompt]:
  """The latents from where the stored sound ends, and what was wished for there.

  A new take plays these again and goes on from them. They are moved back to lie before any outro, since an ending
  breeds silence. If they are damaged there are none, and the new take makes a fresh opening.
  """
  sections = take.of(events.Spliced)
  if not (sections := [section for section in sections if not (section.final and section.role == OUTRO)] or sections):
    raise DamagedArchive(f"take {take.place.take} has no latents to go on from")
  unclear = DamagedArchive(f"the log does not tell how the last latents of take {take.place.take} were made")
  ready = next(iter(take.of(events.WorkerReady)), None)
  if not ready or not 0 < ready.geometry.prefix_frames * ready.geometry.state_width <= MOST_VALUES:
    raise unclear
  geometry = ready.geometry
  stop = min(_head_sample(take) + geometry.prefix_frames * geometry.frame_samples, sections[-1].at_sample + sections[-1].samples)
  stop_frame = stop // geometry.frame_samples
  last = next((section for section in reversed(sections) if section.at_sample < stop), None)
  prompt = next((request.prompt for request in take.of(events.Requested) if last and request.serial == last.serial), None)
  if stop_frame < 1 or not last or not prompt:
    raise unclear
  rows = _rows(take, sections, geometry, max(0, stop_frame - geometry.prefix_frames), stop_frame)
  began = next(iter(take.of(events.Began)), None)
  lyrics, lyrics_from_s = (began.lyrics, began.lyrics_from_s) if began and began.lyrics is not None else (prompt.lyrics, 0.0)
  resumed = Resumed(rows, geometry, ready.provenance, lyrics_from_s + (stop_frame - len(rows)) * geometry.frame_s, _levels(take))
  return resumed, msgspec.structs.replace(prompt, caption=last.caption, lyrics=lyrics)


def _levels(take: Take) -> Steer:
  status, usual = take.status, Controls()
  steered = (status.gain_db, status.lowpass_hz) != (usual.gain_db, usual.lowpass_hz)
  return Steer(gain_db=status.gain_db, lowpass_hz=status.lowpass_hz) if steered else Steer()


def _head_sample(take: Take) -> int:
  """On the timeline, which runs behind the output by any warm-up sound, loops and pauses."""
  samples = take.samples
  last = [Position(), *(heard.position for heard in take.of(events.Heard) if heard.position.played <= samples)][-1]
  return last.head + samples - last.played


def _rows(take: Take, sections: list[events.Spliced], geometry: Geometry, start: int, stop: int) -> Floats:
  rows = np.full((stop - start, geometry.state_width), np.nan, np.float32)
  for section in sections:  # in order, so that a later splice covers an earlier one
    first = section.at_sample // geometry.frame_samples
    low, high = max(start, first), min(stop, first + section.samples // geometry.frame_samples)
    if low < high:
      path = take.place.latents(section.serial)
      try:
        rows[low - start : high - start] = safetensors.numpy.load(path.read_bytes())[LATENTS_KEY][low - first : high - first]
      except (OSError, safetensors.SafetensorError, KeyError, ValueError):
        log.warning("%s is missing, or cannot be read.", path)
        rows[low - start : high - start] = np.nan
  if np.isfinite(rows).all():
    return rows
  log.warning("The last latents of take %d are damaged, so the music starts from a fresh opening.", take.place.take)
  return rows[:0]
