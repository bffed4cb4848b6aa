"""Extracts what the musical checks need of a run: audio features, where its sections lie, and where it need not be music.

Blocks of audio go by once, and an hour of them leaves about 20 MB.
"""

import itertools
import math
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ace_tiny.analysis.key import CHROMA_RATE, chroma
from ace_tiny.analysis.spectra import TICK_RATE, onsets
from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer import events
from composer.archive.reader import RunHistory
from composer.music.gestures import LONGEST_ALERT_S
from composer.music.loudness import HOP_SAMPLES, BandPowers, Doubles

HOP_RATE = SAMPLE_RATE // HOP_SAMPLES
CHUNK_S, MARGIN_S = 20, 2  # Each chunk is analysed with some of its neighbours, so that its cuts are not heard.
PADDED_CHUNK_SAMPLES = (CHUNK_S + 2 * MARGIN_S) * SAMPLE_RATE
PEAK_BLOCK_SAMPLES, FINGERPRINT_SAMPLES = 2400, 256
SILENCE = 1e-4
RECOVERY_S = 2.0  # after a duck, a rest or a change of volume
ENDS_S = 10.0  # at each end of the piece, where it may be soft


@dataclass(frozen=True)
class Features:
  """The audio features of a whole run."""

  bands: Doubles  # [hops, octaves] of K-weighted power
  onsets: Floats  # [ticks, registers]
  chroma: Floats  # [rows, 12]
  peaks: list[tuple[int, int]]  # The sample of each local peak, and how far back the same waveform last came, or 0.

  @property
  def seconds(self) -> float:
    return len(self.bands) / HOP_RATE


class FeatureExtractor:
  """Computes `Features` from blocks of audio, a chunk at a time."""

  def __init__(self) -> None:
    self._blocks: list[Floats] = [np.zeros((MARGIN_S * SAMPLE_RATE, CHANNELS), np.float32)]
    self._chunks: list[tuple[Doubles, Floats, Floats]] = []
    self._peaks: list[tuple[int, int]] = []
    self._last_seen: dict[bytes, int] = {}
    self._tuning_cents: float | None = None

  def add(self, pcm: Floats) -> None:
    self._blocks.append(np.nan_to_num(pcm, posinf=0, neginf=0))
    while sum(map(len, self._blocks)) >= PADDED_CHUNK_SAMPLES:
      held = np.concatenate(self._blocks)
      self._analyse(held[:PADDED_CHUNK_SAMPLES], CHUNK_S)
      self._blocks = [held[CHUNK_S * SAMPLE_RATE :]]

  def finish(self) -> Features:
    """The features of the whole seconds that were added."""
    held = np.concatenate(self._blocks)
    self._analyse(np.pad(held, ((0, MARGIN_S * SAMPLE_RATE), (0, 0))), len(held) // SAMPLE_RATE - MARGIN_S)
    bands, rises, pitches = map(np.concatenate, zip(*self._chunks, strict=True))
    return Features(bands, rises, pitches, self._peaks)

  def _analyse(self, pcm: Floats, seconds: int) -> None:
    def inside(rate: int) -> slice:
      return slice(MARGIN_S * rate, (MARGIN_S + seconds) * rate)

    self._find_peaks(pcm[:, 0], inside(SAMPLE_RATE))
    pitches = chroma(pcm)
    # Music that is tuned between two semitones must be rounded the same way in every chunk.
    self._tuning_cents = pitches.tuning_cents if self._tuning_cents is None else self._tuning_cents
    classes = np.roll(pitches.whole, round((pitches.tuning_cents - self._tuning_cents) / 100), axis=1)
    self._chunks.append(
      (BandPowers.of(pcm).bands[inside(HOP_RATE)], onsets(pcm)[inside(TICK_RATE)], classes[inside(CHROMA_RATE)])
    )

  def _find_peaks(self, sound: Floats, inside: slice) -> None:
    """Peaks fall on the same samples of a copy wherever it starts, and the signs of its bends survive any gain."""
    blocks = np.abs(sound[: len(sound) // PEAK_BLOCK_SAMPLES * PEAK_BLOCK_SAMPLES]).reshape(-1, PEAK_BLOCK_SAMPLES)
    heights = blocks.max(axis=1)
    highest = (heights == sliding_window_view(np.pad(heights, 2), 5).max(axis=1)) & (heights > SILENCE)
    for at in (np.flatnonzero(highest) * PEAK_BLOCK_SAMPLES + blocks[highest].argmax(axis=1)).tolist():
      if inside.start <= at < inside.stop:
        sample = len(self._chunks) * CHUNK_S * SAMPLE_RATE + at - inside.start
        fingerprint = np.packbits(np.diff(sound[at : at + FINGERPRINT_SAMPLES], 2) > 0).tobytes()
        self._peaks.append((sample, sample - self._last_seen.get(fingerprint, sample)))
        self._last_seen[fingerprint] = sample


class PlayedSection(NamedTuple):
  """When a section began to play, and what was asked of it."""

  start_s: float
  caption: str = ""
  bpm: int | None = None  # as asked for
  key: str | None = None


@dataclass(frozen=True)
class Piece:
  """A run as the musical checks see it."""

  features: Features
  sections: list[PlayedSection]
  excused: tuple[tuple[float, float], ...] = ()  # fallback loops, rests and ducks, which other checks count

  def spans(self) -> list[tuple[PlayedSection, float]]:
    """Each section, and when it stops."""
    return list(zip(self.sections, [*(section.start_s for section in self.sections[1:]), self.features.seconds], strict=True))

  def judged(self) -> NDArray[np.bool_]:
    """For each hop, whether it should be ordinary music."""
    judged = np.ones(len(self.features.bands), bool)
    for start_s, stop_s in ((0, ENDS_S), (self.features.seconds - ENDS_S, math.inf), *self.excused):
      judged[max(0, int(start_s * HOP_RATE)) : math.ceil(min(stop_s, self.features.seconds) * HOP_RATE)] = False
    return judged


def surviving_splices(run: RunHistory) -> list[events.Spliced]:
  """The splices that no later one replaced whole."""
  kept: list[events.Spliced] = []
  for spliced in run.of(events.Spliced):
    while kept and kept[-1].at_sample >= spliced.at_sample:
      kept.pop()
    kept.append(spliced)
  return kept


def played_piece(run: RunHistory, features: Features, spoilt: Container[int]) -> Piece:
  """The piece that a run played. The sections with `spoilt` serial numbers are excused."""
  requests = {request.serial: request.prompt for request in run.of(events.Requested)}
  kept = surviving_splices(run)
  prompts = [each.prompt or requests[each.serial] for each in kept]
  sections = [
    PlayedSection(run.output_sample(each.at_sample) / SAMPLE_RATE, each.caption, prompt.bpm, prompt.keyscale)
    for each, prompt in zip(kept, prompts, strict=True)
  ]
  excused = _excused(run) + [
    (section.start_s, section.start_s + each.samples / SAMPLE_RATE)
    for section, each in zip(sections, kept, strict=True)
    if each.serial in spoilt
  ]
  return Piece(features, [section for section in sections if section.start_s < features.seconds], tuple(excused))


def _excused(run: RunHistory) -> list[tuple[float, float]]:
  """The spans of fallback loops, rests, alerts and changes of volume, each with the time to recover."""
  spans = [
    ((after.committed + before.played - before.head) / SAMPLE_RATE, (after.committed + after.played - after.head) / SAMPLE_RATE)
    for before, after in itertools.pairwise(run.positions)
    if after.fallback_loops > before.fallback_loops
  ]

  def next_s(kind: str, after_s: float) -> float:
    return next((each.heard_s for each in run.of(events.Sensed) if each.event.kind == kind and each.heard_s >= after_s), math.inf)

  spans += [(rest.at_s, next_s("departure", rest.at_s - RECOVERY_S)) for rest in run.of(events.Rested)]
  alerts_s = [each.heard_s for each in run.of(events.Sensed) if each.event.kind == "alert"]
  spans += [(at_s, min(next_s("alert_end", at_s), at_s + LONGEST_ALERT_S)) for at_s in alerts_s]
  for playing, command in itertools.product(run.of(events.Playing), run.of(events.Commanded)):
    if command.steer.gain_db is not None or command.steer.duck_s:
      spans.append((command.t_s - playing.t_s - 1, command.t_s - playing.t_s + (command.steer.duck_s or 0)))
  return [(start_s, stop_s + RECOVERY_S) for start_s, stop_s in spans]
