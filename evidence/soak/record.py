"""All that a soak saw and heard, for the checks to judge."""

from collections import Counter
from dataclasses import dataclass

from composer.archive.history import History
from evidence.music.features import Features
from evidence.soak.ear import Ear
from evidence.soak.hand import Hand
from evidence.soak.plan import Plan
from evidence.soak.vitals import Reading


@dataclass(frozen=True, kw_only=True)
class Record(History):
  plan: Plan
  ear: Ear
  features: Features
  hand: Hand | None
  lives: dict[str, list[Reading]]
  orphans: int
  fired: Counter[str]
  wall_s: float
  cpu_percents: list[float]  # of all cores, by anyone, for each half minute
