"""Every check, on one run."""

import statistics
from typing import Any

import msgspec

from evidence.music import checks as music
from evidence.soak.checks import processes, sound, steering, supply
from evidence.soak.record import Record

CHECKS = (
  *(processes.finished, processes.faults),
  *(supply.underruns, supply.buffer, supply.dry, supply.warned, supply.whole, supply.slope),
  *(sound.silence, sound.finite, sound.clicks, sound.loudness, sound.peak),
  *(steering.gain, steering.caption),
  *(processes.memory, processes.device, processes.handles, processes.threads, processes.orphans),
)


def report(record: Record) -> dict[str, Any]:
  rescaled = {serial for serial, faults in record.plan.faults.items() if {"loud", "quiet"} & set(faults)}
  verdicts = {check.__name__: check(record) for check in CHECKS} | music.verdicts(record, record.features, rescaled)
  checks = [{"name": name, **msgspec.structs.asdict(verdict)} for name, verdict in verdicts.items()]
  return msgspec.structs.asdict(record.status) | {
    "passed": all(check["status"] != "failed" for check in checks),
    "faults": record.fired.total(),
    "wall_s": record.wall_s,
    "cpu_percent": round(statistics.mean(record.cpu_percents), 1),
    "least_cpu_percent": min(record.cpu_percents),
    "checks": checks,
  }
