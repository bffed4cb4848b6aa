"""What every benchmark shares: timing, alternating between implementations, and comparing their best runs.

Reports and flags call the baseline `peer`.
"""

import logging
import math
import time
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ace_tiny.engine.tolerances import Stage, distance, limit
from ace_tiny.errors import BadInput, Failure
from ace_tiny.kernels.precision import Precision

log = logging.getLogger(__name__)

TRIAL_REPEATS = 3
TORCH_DEVICES = {"CPU": "cpu", "CUDA": "cuda", "NV": "cuda", "AMD": "cuda", "METAL": "mps"}

# For a baseline's process. By default glibc returns each large activation to the system, and then faults its pages in again.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 31), "MALLOC_ARENA_MAX": "1"}

Row = dict[str, Any]  # of a report


class TimedRun(NamedTuple):
  """How long one run of the work took, and what it computed."""

  seconds: float
  output: Any


def timed(work: Callable[[], object]) -> TimedRun:
  """Runs `work` once. It must wait for the device before it returns."""
  start = time.perf_counter()
  output = work()
  return TimedRun(time.perf_counter() - start, output)


def alternate(
  implementations: Sequence[Callable[[], TimedRun]], repeats: int, budget_s: float = math.inf
) -> list[list[TimedRun]]:
  """Runs the implementations in turn, so that a busy machine slows all alike, and returns the runs of each.

  There are `repeats` rounds, or as many as fit in `budget_s`, and always one.
  """
  rounds: list[list[TimedRun]] = []
  while len(rounds) < repeats:
    rounds.append([run() for run in implementations])
    spent_s = sum(run.seconds for runs in rounds for run in runs)
    if spent_s + spent_s / len(rounds) > budget_s:
      break
  return [list(runs) for runs in zip(*rounds, strict=True)]


def time_settings(settings: Iterable[str], build: Callable[[str], Callable[[], object]]) -> dict[str, float]:
  """The best time of each setting that works here. One that is already far behind is not repeated."""
  times: dict[str, float] = {}
  for setting in sorted(settings, reverse=True):  # FP32 first, since BF16 can be slower by tens where it is emulated.
    try:
      run = build(setting)
      run()
      for _ in range(TRIAL_REPEATS):
        times[setting] = min(timeit.timeit(run, number=1), times.get(setting, math.inf))
        if times[setting] > 2 * min(times.values()):
          break
    except (RuntimeError, AttributeError) as error:  # This build or processor lacks the operator.
      log.info("The baseline cannot run as %s here: %.120s", setting, " ".join(str(error).split()))
  if not times:
    raise Failure("The baseline runs in none of the settings that were tried. Leave out --peer-setting, or name another.")
  return times


def best_seconds(runs: Sequence[TimedRun]) -> float:
  return min(run.seconds for run in runs)


def tolerance(stage: Stage) -> float:
  """The relative error within which two implementations agree. Each may round as BF16 does, so it is twice that gate's limit."""
  return 2 * limit(stage, "bf16").rel_rmse


def compare_times(runs: Sequence[TimedRun], baseline_runs: Sequence[TimedRun]) -> Row:
  seconds, peer_seconds = best_seconds(runs), best_seconds(baseline_runs)
  return {"seconds": seconds, "peer_seconds": peer_seconds, "speedup": peer_seconds / seconds}


def compare(runs: Sequence[TimedRun], baseline_runs: Sequence[TimedRun], max_rel_rmse: float) -> Row:
  """Compares the best times of ace-tiny and a baseline, and the outputs of their first runs."""
  rel_rmse = distance(runs[0].output, baseline_runs[0].output).rel_rmse
  return compare_times(runs, baseline_runs) | {"rel_rmse": finite(rel_rmse), "agrees": rel_rmse < max_rel_rmse}


def compare_errors(errors: Mapping[Stage, float], peer_errors: Mapping[Stage, float], precision: Precision) -> Row:
  """Judges both sides' errors against FP32: ace-tiny's by the gate of its precision, and the baseline's by `tolerance`."""
  is_right = all(error <= limit(stage, precision).rel_rmse for stage, error in errors.items())
  return {
    **{f"{stage}_error": finite(error) for stage, error in errors.items()},
    **{f"peer_{stage}_error": finite(error) for stage, error in peer_errors.items()},
    "agrees": is_right and all(error < tolerance(stage) for stage, error in peer_errors.items()),
  }


def finite(value: float) -> float | None:
  return value if math.isfinite(value) else None


def torch_device(device: str, remedy: str = "Set DEV=CPU.") -> str:
  """PyTorch's name for a tinygrad device."""
  family = device.partition(":")[0]
  if family not in TORCH_DEVICES:
    raise BadInput(f"PyTorch has nothing to set against the {family} device. {remedy}")
  return TORCH_DEVICES[family]
