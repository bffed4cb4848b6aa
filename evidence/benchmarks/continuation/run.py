"""One run of the benchmark: which side runs when, how often, and the rows that come of it."""

import contextlib
import logging
import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.errors import BadInput
from ace_tiny.kernels.precision import Precision
from ace_tiny.system.files import cache_folder
from ace_tiny.units import FRAME_RATE, Floats, frames_in
from evidence.benchmarks.continuation import workload
from evidence.gates.limits import distance, limit
from evidence.reference.settings import AVX2_ONLY, TORCH_DEVICES, TUNED_MALLOC
from evidence.subprocess_proxy import isolated

log = logging.getLogger(__name__)

Row = dict[str, Any]
Run = tuple[float, Floats]  # seconds, and the output
Side = Callable[..., Any]

# In the order in which they run. The first four leave in memory only what playing does.
ROWS = ("start", "continuation", "dit", "vae", "profile", "preparation", "block", "lengths")
RACES = ("continuation", "dit", "vae", "block")
OURS = "evidence.benchmarks.continuation.ours:ContinuationRunner"
CAPTIONS = "Warm analog synthwave, night drive", "Sparse piano and tape hiss, slow and tender"


@dataclass(frozen=True)
class BenchmarkPlan:
  lengths_s: tuple[float, ...]
  repeats: int
  budget_s: float  # A row is repeated only while another round fits in this.
  against: bool
  peer_setting: str | None


class Benchmark(contextlib.ExitStack):
  """Our side is started anew for each precision. The peer starts when it is first needed, and stays."""

  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice, plan: BenchmarkPlan):
    super().__init__()
    self._checkpoint, self._choice, self._plan = checkpoint, choice, plan
    self._peer: Side | None = None
    self._peer_runs: dict[tuple[str, str], list[Run]] = defaultdict(list)
    self.provenance: dict[str, str] = {}

  def describe_peer(self) -> dict[str, Any] | None:
    return self._peer("describe") if self._peer else None

  def measure(self, precision: Precision, names: tuple[str, ...]) -> Iterator[Row]:
    choice = msgspec.structs.replace(self._choice, precision=precision)
    with contextlib.ExitStack() as stack:
      if "start" in names:
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ace-tiny-")))
        (cache / "owners").symlink_to(cache_folder("owners").absolute())  # The GPU's lock stays the real one.
        env = {"ACE_TINY_CACHE": str(cache)}
        with contextlib.ExitStack() as cold:
          row, _ = self._start(cold, "cold_start", choice, env)
        yield row
        row, ours = self._start(stack, "warm_start", choice, env)
        yield row
      else:
        ours = stack.enter_context(isolated(OURS, self._checkpoint, choice))
        self.provenance = ours("provenance")
      for name in ROWS[1:]:
        if name in names:
          yield from self._rows(ours, name)

  def _start(self, stack: contextlib.ExitStack, name: str, choice: ModelChoice, env: dict[str, str]) -> tuple[Row, Side]:
    """From a new process to one that is ready to compose."""
    start = time.perf_counter()
    ours = stack.enter_context(isolated(OURS, self._checkpoint, choice, env=env))
    ours("warm")
    seconds, self.provenance = time.perf_counter() - start, ours("provenance")
    return self._row(name, seconds) | ours("memory"), ours

  def _row(self, name: str, seconds: float) -> Row:
    return {"name": name, "precision": self.provenance["precision"], "kernels": self.provenance["kernels"], "seconds": seconds}

  def _rows(self, ours: Side, name: str) -> Iterator[Row]:
    if name in RACES:
      yield self._race(ours, name)
    elif name == "preparation":
      first_s, seconds = (ours("prepare", caption) for caption in CAPTIONS)
      yield self._row(name, seconds) | {"first_seconds": first_s}
    elif name == "profile":
      for network in ("dit", "vae"):
        kernels = ours("profile", network)
        yield self._row(f"{network}_profile", sum(kernel["seconds"] for kernel in kernels)) | {"profile": kernels}
    else:
      yield from self._lengths(ours)

  def _lengths(self, ours: Side) -> Iterator[Row]:
    """`slowdown` is the time for each FLOP, against that of the best length."""
    plan = self._plan
    results = [ours("length", max(1, frames_in(s)), plan.repeats, plan.budget_s / len(plan.lengths_s)) for s in plan.lengths_s]
    best = min(result["seconds"] / result["flop"] for result in results)
    for length_s, result in zip(plan.lengths_s, results, strict=True):
      slowdown = result["seconds"] / result["flop"] / best
      yield self._row(f"length_{length_s:g}s", result["seconds"]) | result | {"slowdown": slowdown}

  def _race(self, ours: Side, name: str) -> Row:
    """The two take turns, and each is judged by its best run. A peer slower than the budget runs once for all precisions."""
    plan, precision = self._plan, self.provenance["precision"]
    ours("rehearse", name)
    peer = self._start_peer(ours) if plan.against else None
    setting = peer("setting", name, precision) if peer else ""
    earlier = self._peer_runs[name, setting]
    runs: list[Run] = []
    peer_runs: list[Run] = []
    if peer and earlier and earlier[0][0] > plan.budget_s:
      peer = None
    if peer:
      peer("rehearse", name, precision)
    peak = ours("peak_flops", name)
    while len(runs) < plan.repeats:
      runs.append(ours("run", name))
      if peer:
        peer_runs.append(peer("run", name, precision))
      if sum(seconds for seconds, _ in runs + peer_runs) * (1 + 1 / len(runs)) > plan.budget_s:
        break
    earlier += peer_runs

    seconds, flop = min(seconds for seconds, _ in runs), workload.row_flop(self._checkpoint, name)
    peak = peak and max(peak, ours("peak_flops", name))  # The probe is brief, and a core may be away for all of one.
    row = self._row(name, seconds) | {"runs_s": [seconds for seconds, _ in runs], "flop": flop}
    row |= {"peak_flops": peak, "share_of_peak": peak and flop / seconds / peak}
    if name == "continuation":
      row |= {"rtf": seconds * FRAME_RATE / len(workload.DECODED)} | ours("memory")
    if plan.against:
      row |= {"peer_setting": setting, "alternated": bool(peer_runs)} | _compare(name, seconds, runs[0][1], peer_runs or earlier)
    return row

  def _start_peer(self, ours: Side) -> Side:
    if not self._peer:
      device = self.provenance["device"].partition(":")[0]
      if device not in TORCH_DEVICES:
        raise BadInput(f"PyTorch has nothing to set against the {device} device. Leave out --against.")
      log.info("trying diffusers' settings on one block")
      arguments = self._checkpoint, TORCH_DEVICES[device], ours("threads"), self._plan.peer_setting
      env = TUNED_MALLOC | (AVX2_ONLY if ours("instructions") == "AVX2" else {})
      self._peer = self.enter_context(
        isolated("evidence.benchmarks.continuation.diffusers_baseline:DiffusersBaseline", *arguments, env=env)
      )
    return self._peer


def _compare(name: str, seconds: float, output: Floats, peer_runs: list[Run]) -> Row:
  """Either side may round as BF16 does, so they agree within twice its limit. A whole continuation has no limit."""
  peer_runs_s, rel_rmse = [seconds for seconds, _ in peer_runs], distance(output, peer_runs[0][1]).rel_rmse
  allowed = math.inf if name == "continuation" else 2 * limit("vae" if name == "vae" else "dit", "bf16").rel_rmse
  return {
    "peer_seconds": min(peer_runs_s),
    "peer_runs_s": peer_runs_s,
    "speedup": min(peer_runs_s) / seconds,
    "rel_rmse": rel_rmse if math.isfinite(rel_rmse) else None,
    "agrees": rel_rmse < allowed,
  }
