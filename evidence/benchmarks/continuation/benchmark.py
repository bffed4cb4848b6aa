"""Schedules the runs of `ace-tiny bench`, and makes the rows of its report."""

import contextlib
import logging
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import msgspec

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.kernels.precision import Precision
from ace_tiny.system.files import cache_folder, link
from ace_tiny.units import FRAME_RATE, frames_in
from evidence.benchmarks.continuation import workload
from evidence.benchmarks.harness import (
  TUNED_MALLOC,
  Row,
  TimedRun,
  alternate,
  best_seconds,
  compare,
  compare_errors,
  compare_times,
  tolerance,
  torch_device,
)
from evidence.subprocess_proxy import Proxy, isolated

log = logging.getLogger(__name__)

RUNNER = "evidence.benchmarks.continuation.ace_tiny_runner:ContinuationRunner"
BASELINE = "evidence.benchmarks.continuation.diffusers_baseline:DiffusersBaseline"
REFERENCE = "evidence.benchmarks.continuation.fp32_reference:Fp32Reference"

# In the order in which they run. The first four leave in memory only what playing does.
ROWS = ("start", "continuation", "dit", "vae", "profile", "preparation", "block", "lengths")
# The parts that the baseline runs too, and how far the outputs may differ. A whole continuation is judged against FP32.
TOLERANCES = {"dit": tolerance("dit"), "vae": tolerance("vae"), "block": tolerance("dit")}
CAPTIONS = "Warm analog synthwave, night drive", "Sparse piano and tape hiss, slow and tender"

# When ace-tiny is held to AVX2, so are PyTorch's three sources of kernels.
AVX2_ONLY = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


@dataclass
class ContinuationBenchmark(contextlib.ExitStack):
  """Measures rows. ace-tiny starts anew for each precision; the baseline starts when it is first needed, and stays until exit."""

  checkpoint: Checkpoint
  choice: ModelChoice
  lengths_s: tuple[float, ...]
  repeats: int
  budget_s: float  # A row is repeated only while another round fits in this.
  with_baseline: bool
  baseline_setting: str | None

  def __post_init__(self) -> None:
    super().__init__()
    self.provenance: dict[str, str] = {}
    self.baseline: Proxy | None = None
    self._reference: Proxy | None = None
    self._baseline_runs: dict[tuple[str, str], list[TimedRun]] = defaultdict(list)  # by row and setting

  def measure(self, precision: Precision, names: tuple[str, ...]) -> Iterator[Row]:
    """Yields the rows of these names at one precision."""
    choice = msgspec.structs.replace(self.choice, precision=precision)
    if self.with_baseline and "continuation" in names and not self._reference:  # First, while there is memory for its DiT.
      self._reference = self.enter_context(isolated(REFERENCE, self.checkpoint))
    with contextlib.ExitStack() as stack:
      if "start" in names:
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ace-tiny-")))
        link(cache / "owners", cache_folder("owners").absolute())  # The GPU's lock stays the real one.
        with contextlib.ExitStack() as cold:
          row, _ = self._time_start(cold, "cold_start", choice, cache)
        yield row
        row, runner = self._time_start(stack, "warm_start", choice, cache)
        yield row
      else:
        runner = stack.enter_context(isolated(RUNNER, self.checkpoint, choice))
        self.provenance = runner.provenance()

      for name in ROWS[1:]:
        if name in names:
          yield from self._rows(runner, name)

  def _time_start(self, stack: contextlib.ExitStack, name: str, choice: ModelChoice, cache: Path) -> tuple[Row, Proxy]:
    """Times a new process until it is ready to compose."""
    start = time.perf_counter()
    runner = stack.enter_context(isolated(RUNNER, self.checkpoint, choice, env={"ACE_TINY_CACHE": str(cache)}))
    runner.warm_up("continuation")
    seconds = time.perf_counter() - start
    self.provenance = runner.provenance()
    return self._row(name, seconds) | runner.memory(), runner

  def _row(self, name: str, seconds: float) -> Row:
    return {"name": name, "precision": self.provenance["precision"], "kernels": self.provenance["kernels"], "seconds": seconds}

  def _rows(self, runner: Proxy, name: str) -> Iterator[Row]:
    if name == "continuation" or name in TOLERANCES:
      yield self._compared_row(runner, name)
    elif name == "preparation":
      first_s, seconds = map(runner.time_condition, CAPTIONS)
      yield self._row(name, seconds) | {"first_seconds": first_s}
    elif name == "profile":
      for network in ("dit", "vae"):
        kernels = runner.profile(network)
        yield self._row(f"{network}_profile", sum(kernel["seconds"] for kernel in kernels)) | {"profile": kernels}
    else:
      yield from self._length_rows(runner)

  def _length_rows(self, runner: Proxy) -> Iterator[Row]:
    """`slowdown` is the time for each FLOP, against that of the best length."""
    budget_s = self.budget_s / len(self.lengths_s)
    results = [runner.time_length(max(1, frames_in(length_s)), self.repeats, budget_s) for length_s in self.lengths_s]
    best = min(result["seconds"] / result["flop"] for result in results)
    for length_s, result in zip(self.lengths_s, results, strict=True):
      slowdown = result["seconds"] / result["flop"] / best
      yield self._row(f"length_{length_s:g}s", result["seconds"]) | result | {"slowdown": slowdown}

  def _compared_row(self, runner: Proxy, name: str) -> Row:
    """Alternates ace-tiny with the baseline, if there is one. A baseline slower than the budget runs once for all precisions."""
    precision = self.provenance["precision"]
    runner.warm_up(name)
    implementations = [lambda: runner.run(name)]
    if self.with_baseline:
      baseline = self._started_baseline(runner)
      setting = baseline.setting(name, precision)
      history = self._baseline_runs[name, setting]
      if not history or history[0].seconds <= self.budget_s:
        baseline.warm_up(name, precision)
        implementations.append(lambda: baseline.run(name, precision))

    peak = runner.peak_flops(name)
    runs, *alternated = alternate(implementations, self.repeats, self.budget_s)
    peak = peak and max(peak, runner.peak_flops(name))  # The probe is short, and a core may be away for all of one.

    seconds = best_seconds(runs)
    flop = workload.row_flop(self.checkpoint, name)
    row = self._row(name, seconds) | {
      "runs_s": [run.seconds for run in runs],
      "flop": flop,
      "peak_flops": peak,
      "share_of_peak": peak and flop / seconds / peak,
    }
    if name == "continuation":
      row |= {"rtf": seconds * FRAME_RATE / len(workload.DECODED)} | runner.memory()
    if self.with_baseline:
      baseline_runs = alternated[0] if alternated else history
      if alternated:
        history += baseline_runs
      row |= {"peer_setting": setting, "alternated": bool(alternated), "peer_runs_s": [run.seconds for run in baseline_runs]}
      if name in TOLERANCES:
        return row | compare(runs, baseline_runs, TOLERANCES[name])
      assert self._reference
      errors, peer_errors = (self._reference.errors(side[0].output) for side in (runs, baseline_runs))
      row |= compare_times(runs, baseline_runs) | compare_errors(errors, peer_errors, cast(Precision, precision))
    return row

  def _started_baseline(self, runner: Proxy) -> Proxy:
    if not self.baseline:
      device = torch_device(self.provenance["device"], "Leave out --against.")
      log.info("trying diffusers' settings on one block")
      env = TUNED_MALLOC | (AVX2_ONLY if runner.instructions() == "AVX2" else {})
      self.baseline = self.enter_context(
        isolated(BASELINE, self.checkpoint, device, runner.threads(), self.baseline_setting, env=env)
      )
    return self.baseline
