"""The check that each section gets before it is played or used as a prefix."""

from dataclasses import dataclass, replace

import msgspec
import numpy as np

from ace_tiny.analysis.beats import track_beats
from ace_tiny.analysis.grid import Grid
from ace_tiny.analysis.key import Key, estimate_key
from ace_tiny.audio.files import MAX_LEVEL
from ace_tiny.prompt import Prompt
from ace_tiny.units import CHANNELS, SAMPLE_RATE
from composer.listening.measure import HOP_SAMPLES, Measure
from composer.listening.silence import leading_silence_samples, sounding_samples
from composer.protocol.worker import Compose, Geometry, Section

LEAST_SAMPLES = 5 * SAMPLE_RATE  # of new sound, for a trimmed section to be worth keeping
START_HOPS, END_HOPS = slice(25, 100), slice(-50, None)  # its first three new seconds, and its last two
FADED_START_DB = 10.0
NO_GRID, NO_KEY = Grid(), Key()


class Unfit(Exception):
  pass


@dataclass(frozen=True)
class Fit:
  section: Section  # as trimmed
  measure: Measure
  final: bool
  trimmed: bool = False
  grid: Grid = NO_GRID
  key: Key = NO_KEY


def as_it_came(section: Section, request: Compose, geometry: Geometry) -> Fit:
  start, stop = request.span(geometry)
  shapes = (request.kept_frames - start, geometry.state_width), ((stop - start) * geometry.frame_samples, CHANNELS)
  if (section.state.shape, section.pcm.shape) != shapes:
    raise Unfit("it has the wrong length")
  with np.errstate(all="ignore"):
    return Fit(section, Measure.of(section.pcm), request.final)


def require_unfaded_start(fit: Fit, last: Measure) -> None:
  """A fade can begin in a section's last second, which is decoded only with the next section. That one then carries it on."""
  before_lufs = min(last.loudness_lufs, Measure(last.bands[END_HOPS]).loudness_lufs)
  if len(start := fit.measure.bands[START_HOPS]) and Measure(start).loudness_lufs < before_lufs - FADED_START_DB:
    raise Unfit("it goes on from a fade")


def without_leading_silence(fit: Fit, geometry: Geometry) -> Fit:
  """For an opening, which joins nothing and so may start anywhere."""
  frames = leading_silence_samples(fit.measure) // geometry.frame_samples
  if not frames:
    return fit
  samples = frames * geometry.frame_samples
  if len(fit.section.pcm) - samples < LEAST_SAMPLES:
    raise Unfit("it is silent nearly to its end")
  section = msgspec.structs.replace(fit.section, state=fit.section.state[frames:], pcm=fit.section.pcm[samples:])
  return Fit(section, Measure(fit.measure.bands[samples // HOP_SAMPLES :]), fit.final, trimmed=True)


def checked(
  fit: Fit, geometry: Geometry, *, given_samples: int, needed_samples: int | None, floor_lufs: float, may_dip: bool
) -> Fit:
  """Cut a section off where it falls silent or fades.

  Its first `given_samples` are the user's own, and not judged. A final section may fade, and may end early unless
  `needed_samples` says how long it must last.
  """
  section = fit.section
  if not (np.isfinite(section.state).all() and (np.abs(section.pcm) < MAX_LEVEL).all()):
    raise Unfit("it is not finite")
  given_hops = given_samples // HOP_SAMPLES
  new = Measure(fit.measure.bands[given_hops:])
  sounding = sounding_samples(new, may_fade=fit.final, may_dip=may_dip, floor_lufs=floor_lufs)
  too_short = fit.final and len(section.pcm) < (needed_samples or 0)  # An opening has lost its leading silence.
  if sounding == len(new.bands) * HOP_SAMPLES and not too_short:
    return fit
  final = fit.final and (needed_samples is None or given_hops * HOP_SAMPLES + sounding >= needed_samples)
  if fit.final and not final:
    sounding = sounding_samples(new, may_dip=may_dip, floor_lufs=floor_lufs)
  if sounding < (needed_samples - given_samples if final and needed_samples else LEAST_SAMPLES) or not sounding:
    raise Unfit("it is silent, or soon falls silent")
  frames = (given_hops * HOP_SAMPLES + sounding) // geometry.frame_samples
  samples = (frames - (0 if final else geometry.lag_frames)) * geometry.frame_samples
  section = msgspec.structs.replace(section, state=section.state[:frames], pcm=section.pcm[:samples])
  return Fit(section, Measure(fit.measure.bands[: samples // HOP_SAMPLES]), final, trimmed=True)


def analysed(fit: Fit, prompt: Prompt, start_s: float, previous: Grid) -> Fit:
  if not np.isfinite(fit.measure.bands).all():  # Only with the checks off.
    return fit
  grid = track_beats(fit.section.pcm, start_s=start_s, bpm=prompt.bpm, beats_per_bar=beats_per_bar(prompt), previous=previous)
  return replace(fit, grid=grid, key=estimate_key(fit.section.pcm))


def beats_per_bar(prompt: Prompt) -> int | None:
  beats = (prompt.timesignature or "").partition("/")[0].strip()
  return int(beats) if beats in ("2", "3", "4", "5", "6", "7") else None
