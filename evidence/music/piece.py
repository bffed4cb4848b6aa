"""A run's sound with what was asked of it: where its sections lie, and where it was not meant to be music."""

import itertools
import math
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ace_tiny.units import SAMPLE_RATE
from composer.archive.history import History
from composer.daemon import events
from composer.gestures.performer import LONGEST_ALERT_S
from evidence.music.features import HOP_RATE, Features

RECOVERY_S = 2.0  # after a duck, a rest or a change of volume
ENDS_S = 10.0  # at each end of the piece, where it may be soft


class Section(NamedTuple):
  start_s: float
  caption: str = ""
  bpm: int | None = None  # as asked for
  key: str | None = None


@dataclass(frozen=True)
class Piece:
  features: Features
  sections: list[Section]
  excused: tuple[tuple[float, float], ...] = ()  # fallback loops, rests and ducks, which other checks count

  def spans(self) -> list[tuple[Section, float]]:
    """Each section, and when it stops."""
    return list(zip(self.sections, [*(section.start_s for section in self.sections[1:]), self.features.seconds], strict=True))

  def judged(self) -> NDArray[np.bool_]:
    """For each hop, whether it should be ordinary music."""
    judged = np.ones(len(self.features.bands), bool)
    for start_s, stop_s in ((0, ENDS_S), (self.features.seconds - ENDS_S, math.inf), *self.excused):
      judged[max(0, int(start_s * HOP_RATE)) : math.ceil(min(stop_s, self.features.seconds) * HOP_RATE)] = False
    return judged


def played_piece(run: History, features: Features, spoilt: Container[int]) -> Piece:
  requests = {request.serial: request.prompt for request in run.of(events.Requested)}
  kept: list[events.Spliced] = []
  for spliced in run.of(events.Spliced):
    kept = [*(earlier for earlier in kept if earlier.at_sample < spliced.at_sample), spliced]
  sections = [
    Section(
      run.output_sample(each.at_sample) / SAMPLE_RATE, each.caption, requests[each.serial].bpm, requests[each.serial].keyscale
    )
    for each in kept
  ]
  excused = _excused(run) + [
    (section.start_s, section.start_s + each.samples / SAMPLE_RATE)
    for section, each in zip(sections, kept, strict=True)
    if each.serial in spoilt
  ]
  return Piece(features, [section for section in sections if section.start_s < features.seconds], tuple(excused))


def _excused(run: History) -> list[tuple[float, float]]:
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
