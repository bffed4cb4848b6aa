"""Every check, on one run."""

import statistics
from typing import Any

from evidence.music import checks as music
from evidence.soak.checks import processes, sound, steering, supply
from evidence.soak.checks.verdict import with_verdicts
from evidence.soak.record import Record

CHECKS = (
  *(processes.finished, processes.faults),
  *(supply.underruns, supply.loops, supply.buffer, supply.dry, supply.warned, supply.whole, supply.slope),
  *(sound.silence, sound.finite, sound.clicks, sound.loudness, sound.peak),
  *(steering.gain, steering.caption),
  *(processes.memory, processes.device, processes.handles, processes.threads, processes.orphans),
)


def report(record: Record) -> dict[str, Any]:
  rescaled = {serial for serial, faults in record.plan.faults.items() if {"loud", "quiet"} & set(faults)}
  verdicts = {check.__name__: check(record) for check in CHECKS} | music.verdicts(record, record.features, rescaled)
  return with_verdicts(record.status, verdicts) | {
    "longest_gap_s": verdicts["silence"].value,
    "faults": record.fired.total(),
    "wall_s": record.wall_s,
    "cpu_percent": round(statistics.mean(record.cpu_percents), 1),
    "least_cpu_percent": min(record.cpu_percents),
  }
