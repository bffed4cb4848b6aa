"""All that a soak saw and heard, for the checks to judge."""

from collections import Counter
from dataclasses import dataclass

from composer.archive.reader import RunHistory
from evidence.music.features import Features
from evidence.soak.monitors import AudioMeter, ProcessSample
from evidence.soak.plan import SoakPlan
from evidence.soak.scripted_steering import ScriptedSteering


@dataclass(frozen=True, kw_only=True)
class SoakRecord(RunHistory):
  plan: SoakPlan
  ear: AudioMeter
  features: Features
  hand: ScriptedSteering | None
  lives: dict[str, list[ProcessSample]]
  orphans: int
  fired: Counter[str]
  wall_s: float
  cpu_percents: list[float]  # of all cores, by anyone, for each half minute
