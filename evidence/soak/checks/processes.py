"""Checks of the processes: that they saw the run through, held no more at its end than early on, and are gone."""

import math
import statistics
from collections.abc import Callable

from ace_tiny.units import SAMPLE_RATE
from composer.daemon import events
from evidence.soak.checks.verdict import Verdict, at_most, not_run
from evidence.soak.record import Record

MOST_MEMORY_GROWTH = 0.05
LEAST_LIFE_S = 480.0  # Memory rises and falls with each section, so a quarter must hold several.
LEAST_SECTIONS = 8
LONG_LIFE_S = 3600.0
SHORT_LIFE_BYTES = 32 << 20  # Three sections: over a few minutes the buffer's level does not average out.


def finished(record: Record) -> Verdict:
  status, ear = record.status, record.ear
  whole = not status.error and ear.digest.hexdigest() == status.pcm_sha256
  missing = abs(round(record.plan.seconds * SAMPLE_RATE) - (ear.samples if whole else 0))
  return at_most(0, missing / SAMPLE_RATE, "seconds missing, or all of them after an error or with another digest")


def faults(record: Record) -> Verdict:
  if not record.plan.faults:
    return not_run("no faults were asked for")
  last = math.inf
  if record.status.fallback_loops and finished(record).status == "passed":  # Loops took the place of the later requests.
    last = record.of(events.Requested)[-1].serial - 1
  planned = sum(len(kinds) for serial, kinds in record.plan.faults.items() if serial <= last)
  return at_most(
    0, max(0, planned - record.fired.total()), "planned faults that never fired", fired=dict(sorted(record.fired.items()))
  )


def orphans(record: Record) -> Verdict:
  return at_most(0, record.orphans, "processes left running")


def memory(record: Record) -> Verdict:
  if not (trends := _trends(record, "memory", statistics.mean)):
    return not_run(f"a trend needs {LEAST_LIFE_S:g} s")
  limits = [
    (MOST_MEMORY_GROWTH + (trend["life_s"] < LONG_LIFE_S) * SHORT_LIFE_BYTES / trend["early"], trend["late"] / trend["early"] - 1)
    for trend in trends.values()
  ]
  limit, growth = min(limits, key=lambda pair: pair[0] - pair[1])
  return at_most(limit, growth, "the share by which a process's resident bytes grew", **trends)


def device(record: Record) -> Verdict:
  held = [composed.device_bytes for composed in record.of(events.Composed) if composed.device_bytes]
  if len(held) < LEAST_SECTIONS:
    return not_run(f"a trend needs {LEAST_SECTIONS} sections from a back end with a device")
  early, late = _quarters(held, max)
  return at_most(MOST_MEMORY_GROWTH, late / early - 1, "the share by which the bytes on the device grew", early=early, late=late)


def handles(record: Record) -> Verdict:
  return _count(record, "handles")


def threads(record: Record) -> Verdict:
  return _count(record, "threads")


def _count(record: Record, quantity: str) -> Verdict:
  if not (trends := _trends(record, quantity, statistics.median)):
    return not_run(f"a trend needs {LEAST_LIFE_S:g} s")
  return at_most(0, max(trend["late"] - trend["early"] for trend in trends.values()), f"{quantity} gained by a process", **trends)


def _trends(record: Record, quantity: str, average: Callable[[list[int]], float]) -> dict[str, dict[str, int]]:
  trends = {}
  for role, life in record.lives.items():
    if (life_s := round(life[-1].played_s - life[0].played_s)) >= LEAST_LIFE_S:
      early, late = _quarters([getattr(reading, quantity) for reading in life], average)
      trends[role] = {"life_s": life_s, "early": early, "late": late}
  return trends


def _quarters(values: list[int], average: Callable[[list[int]], float]) -> tuple[int, int]:
  """The second and the last. The first quarter is the warm-up."""
  quarter = len(values) // 4
  return round(average(values[quarter : 2 * quarter])), round(average(values[-quarter:]))
