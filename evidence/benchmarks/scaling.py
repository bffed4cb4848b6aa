"""`python -m evidence.benchmarks.scaling`: how evenly the CPU's kernels divide among more cores than this machine has.

The kernels are split as for that many cores, and every job is timed alone. A simulation then hands the jobs out as the thread
pool does. It counts uneven and repeated work and the time between kernels, but not the cores' contention for memory.
"""

import ctypes
import heapq
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import SEEDED, ModelChoice
from ace_tiny.cli.options import model_options
from ace_tiny.errors import BadInput
from ace_tiny.kernels import internals
from evidence.benchmarks.continuation.ace_tiny_runner import ContinuationRunner
from evidence.results import Report, measuring_command
from evidence.subprocess_proxy import isolated

RUNNER = "evidence.benchmarks.scaling:JobTimer"
# The speed of each core
PROCESSORS = {"4": [1.0] * 4, "8": [1.0] * 8, "16": [1.0] * 16, "8 + 8 at half speed": [1.0] * 8 + [0.5] * 8}
MIN_EFFICIENCY = 0.7
FRAMES = 1200  # a window of `play`
REPEATS = 3


class JobTimes(NamedTuple):
  """The seconds of each job of each kernel, and those spent outside the kernels."""

  kernels: list[list[float]]
  serial_s: float


class JobTimer(ContinuationRunner):
  """Runs the kernels' jobs one after another on this thread, and times each."""

  def job_times(self) -> dict[str, JobTimes]:
    if not self.instructions():
      raise BadInput("Only the CPU's tuned kernels have jobs. Set DEV=CPU.")
    layers = self.captured_layers(FRAMES)
    internals.launch_cpu_kernels_with(self._launch)
    return {"dit": self._time(layers), "vae": self._time(lambda: self.run("vae"))}

  def _launch(self, address: int, arguments: Sequence[int], job_slot: int, jobs: int) -> None:
    entered = time.perf_counter()
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(address)
    self._kernels.append([])
    for job in range(jobs):
      start = time.perf_counter()
      kernel(*arguments[:job_slot], job, *arguments[job_slot + 1 :])
      self._kernels[-1].append(time.perf_counter() - start)
    self._inside_s += time.perf_counter() - entered

  def _time(self, run: Callable[[], object]) -> JobTimes:
    """Each time is the least of several runs, after one that captures."""
    runs = []
    for _ in range(1 + REPEATS):
      self._kernels: list[list[float]] = []
      self._inside_s = 0.0
      start = time.perf_counter()
      run()
      runs.append(JobTimes(self._kernels, time.perf_counter() - start - self._inside_s))
    kernels = [np.min(repeats, axis=0).tolist() for repeats in zip(*(run.kernels for run in runs[1:]), strict=True)]
    return JobTimes(kernels, min(run.serial_s for run in runs[1:]))


def simulated_s(times: JobTimes, speeds: Sequence[float]) -> float:
  """Each job goes to the first core that is free, the slower on a tie, and each kernel waits for its last job."""
  total_s = times.serial_s
  for jobs in times.kernels:
    cores = sorted((0.0, speed) for speed in speeds)
    for job_s in jobs:
      free_s, speed = cores[0]
      heapq.heapreplace(cores, (free_s + job_s / speed, speed))
    total_s += max(cores)[0]
  return total_s


@measuring_command("evidence.benchmarks.scaling")
@model_options(SEEDED, adapters=False)
def main(choice: ModelChoice) -> tuple[str, Report]:
  """Simulate two DiT layers and a VAE window on 4 to 16 cores. Exits with 1 if a stage wastes over 30% of them."""
  checkpoint = locate(choice)
  times = {}
  for cores in sorted({1, *map(len, PROCESSORS.values())}):
    with isolated(RUNNER, checkpoint, choice, env={"NUM_CPU_THREADS": str(cores)}) as timer:
      times[cores], provenance = timer.job_times(), timer.provenance()

  rows = []
  for name, speeds in PROCESSORS.items():
    for stage, stage_times in times[len(speeds)].items():
      seconds = simulated_s(stage_times, speeds)
      speedup = simulated_s(times[1][stage], [1.0]) / seconds
      shares = {"efficiency": speedup / sum(speeds), "serial_share": stage_times.serial_s / seconds}
      rows.append({"name": f"{stage} on {name}", "seconds": seconds, "speedup": speedup, **shares})
  passed = all(row["efficiency"] >= MIN_EFFICIENCY for row in rows)
  return f"scaling {provenance['precision']}", {"passed": passed, "simulated": True, "provenance": provenance, "rows": rows}


if __name__ == "__main__":
  main()
