"""Finds where an archive left off, so that a new take can go on from there."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from ace_tiny.units import Floats
from composer import events
from composer.archive.reader import DamagedArchive, Take, read_takes
from composer.archive.schema import LATENTS_KEY, LOG, MusicOptions
from composer.music.playlist import QueuedRequest
from composer.music.roles import AUTO, OUTRO
from composer.music.score import MusicTarget, ScoreSettings
from composer.protocol.control import Steer
from composer.protocol.renderer import Controls
from composer.protocol.worker import Geometry, Ready, same_model

MAX_PREFIX_VALUES = 1 << 24  # A prefix of raw audio holds about a million.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resumed:
  """The state that a run takes over from an earlier one, and the model that made it."""

  rows: Floats  # empty, if they were lost
  geometry: Geometry
  provenance: dict[str, str]
  lyrics_from_s: float = 0.0  # how far the lyrics had come at its first row
  levels: Steer = Steer()  # noqa: RUF009 (it is frozen). The gain and the filter, as they were last steered.

  def require_same_model(self, ready: Ready) -> None:
    """Refuse a worker to which the rows mean something else. Its window lengths may differ."""
    row_shapes = {(geometry.frame_samples, geometry.state_width) for geometry in (ready.geometry, self.geometry)}
    if len(row_shapes) > 1 or not same_model(ready.provenance, self.provenance):
      raise BadInput(
        "The archive was made by another model or adapter, and this one cannot go on from it. Give the options that it had."
      )


def last_take(folder: Path) -> Take | None:
  """The last take with music of its own. One that ended while its worker warmed up holds nothing to go on from.

  What was steered in later such takes of the same options is added to its events.
  """
  take, later = _last_takes(folder)
  if not take:
    return None
  alike = (event for each in later if each.opened.music == take.opened.music for event in each.events)
  return replace(take, events=[*take.events, *(each for each in alike if isinstance(each, events.Commanded | events.QueueMoved))])


def last_requests(folder: Path, music: MusicOptions) -> tuple[QueuedRequest, ...]:
  """The request that was playing and those that were waiting, if the archive was last asked for this prompt or score.

  They may have come while the worker warmed up, in a take with no music.
  """
  take, later = _last_takes(folder)
  queued: list[QueuedRequest] = []
  requests: list[QueuedRequest] = []
  for each in filter(None, (take, *later)):
    before = each.opened.music or MusicOptions()
    if (music.prompt or music.score) and (music.prompt, music.score) != (before.prompt, before.score):
      continue
    for event in each.events:
      if isinstance(event, events.Queued):
        queued.append(QueuedRequest(event.steer, event.hold_s))
      elif isinstance(event, events.QueueMoved):
        requests = [QueuedRequest(event.playing, event.hold_s)] if event.playing else []
        requests += queued[max(0, len(queued) - event.waiting) :]
  return tuple(requests)


def _last_takes(folder: Path) -> tuple[Take | None, list[Take]]:
  """The last take with music, and those after it."""
  takes = read_takes(folder) if os.path.exists(folder / LOG) else []  # noqa: PTH110 (pathlib raises for an overlong name)
  last = max((index for index, take in enumerate(takes) if take.samples and take.of(events.Spliced)), default=-1)
  return takes[last] if last >= 0 else None, takes[last + 1 :]


def last_target(take: Take, prompt: Prompt) -> MusicTarget:
  """What was last steered outside the queue, even if it had yet to play. `prompt` has the piece's tempo and key."""
  commands: list[events.Began | events.Commanded] = [*take.of(events.Began), *take.of(events.Commanded)]
  queue = next(reversed(take.of(events.QueueMoved)), events.QueueMoved())
  target = queue.interrupted or next((event.target for event in reversed(commands) if event.target), None)
  if not target:
    states = [section.state for section in take.of(events.Spliced) if section.caption == prompt.caption]
    return MusicTarget(prompt, AUTO, states[-1])
  settings = ScoreSettings(caption=target.caption, bpm=target.bpm, key=target.key)
  steered = {name: getattr(target, name) for name in ("role", "state", "blend", "weight", "adapter", "adapter_scale")}
  return MusicTarget(settings.over(prompt), **steered)


def resume_point(take: Take) -> tuple[Resumed, Prompt]:
  """The latents from where the stored audio ends, and the prompt that made them.

  A new take plays these again and goes on from them. They are moved back to lie before any outro, since an ending
  breeds silence. If they are damaged there are none, and the new take makes a fresh opening.
  """
  spliced = take.of(events.Spliced)
  if not spliced:
    raise DamagedArchive(f"take {take.paths.take} has no latents to go on from")
  sections = [section for section in spliced if not (section.final and section.role == OUTRO)] or spliced

  unclear = DamagedArchive(f"the log does not tell how the last latents of take {take.paths.take} were made")
  models: list[events.WorkerReady | events.BankOpened] = [*take.of(events.WorkerReady), *take.of(events.BankOpened)]
  ready = next(iter(models), None)
  if not ready or not 0 < ready.geometry.prefix_frames * ready.geometry.state_width <= MAX_PREFIX_VALUES:
    raise unclear

  geometry = ready.geometry
  stop = min(_head_sample(take) + geometry.prefix_frames * geometry.frame_samples, sections[-1].at_sample + sections[-1].samples)
  stop_frame = stop // geometry.frame_samples
  last = next((section for section in reversed(sections) if section.at_sample < stop), None)
  requested = (request.prompt for request in take.of(events.Requested) if last and request.serial == last.serial)
  prompt = last.prompt if last and last.prompt else next(requested, None)
  if stop_frame < 1 or not last or not prompt:
    raise unclear

  rows = _read_latents(take, sections, geometry, max(0, stop_frame - geometry.prefix_frames), stop_frame)
  began = next(iter(take.of(events.Began)), None)
  lyrics, lyrics_from_s = (began.lyrics, began.lyrics_from_s) if began and began.lyrics is not None else (prompt.lyrics, 0.0)
  lyrics_from_s += (stop_frame - len(rows)) * geometry.frame_s
  resumed = Resumed(rows, geometry, ready.provenance, lyrics_from_s, _levels(take))
  return resumed, msgspec.structs.replace(prompt, caption=last.caption, lyrics=lyrics)


def _levels(take: Take) -> Steer:
  default = Controls()
  levels = Steer(gain_db=take.status.gain_db, lowpass_hz=take.status.lowpass_hz)
  return Steer() if (levels.gain_db, levels.lowpass_hz) == (default.gain_db, default.lowpass_hz) else levels


def _head_sample(take: Take) -> int:
  """Where the stored audio ends on the timeline, which runs behind the output by any warm-up sound, loops and pauses."""
  samples = take.samples
  last = next((position for position in reversed(take.positions) if position.played <= samples), take.positions[0])
  return last.head + samples - last.played


def _read_latents(take: Take, sections: list[events.Spliced], geometry: Geometry, start: int, stop: int) -> Floats:
  """The timeline's frames from `start` to `stop`, or none if any of them is damaged."""
  rows = np.full((stop - start, geometry.state_width), np.nan, np.float32)
  for section in sections:  # in order, so that a later splice covers an earlier one
    first = section.at_sample // geometry.frame_samples if section.at_frame is None else section.at_frame
    frames = section.samples // geometry.frame_samples
    low, high = max(start, first), min(stop, first + frames + geometry.lag_frames)  # Its rows may run on past its sound.
    if low < high:
      path = take.paths.latents(section.serial)
      try:
        stored = safetensors.numpy.load(path.read_bytes())[LATENTS_KEY][low - first : high - first]
        rows[low - start : low - start + len(stored)] = stored
      except (OSError, safetensors.SafetensorError, KeyError, ValueError):
        log.warning("%s is missing, or cannot be read.", path)
        rows[low - start : high - start] = np.nan

  if np.isfinite(rows).all():
    return rows
  log.warning("The last latents of take %d are damaged, so the music starts from a fresh opening.", take.paths.take)
  return rows[:0]
