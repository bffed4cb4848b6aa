"""Runs a folder of cases on one checkpoint, and judges each against its limits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.checkpoint.locate import find_network, open_folder
from ace_tiny.checkpoint.published import DIT
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import BadInput
from evidence.gates import checks
from evidence.gates.cases import Case
from evidence.gates.limits import Distance, distance, limit

Status = Literal["passed", "failed", "not run"]
UNMEASURED = Distance(math.nan, math.nan, math.nan)


@dataclass(frozen=True)
class OutputResult:
  """How far one output of a case is from its reference, and how far it may be."""

  output: str
  distance: Distance
  limit: Distance

  @property
  def share(self) -> float:
    return self.distance.share_of(self.limit)

  def as_json(self) -> dict[str, Any]:
    return {"output": self.output, **_finite(self.distance), "limit": _finite(self.limit)}


@dataclass(frozen=True)
class CaseResult:
  """Whether a case passed, and if not why not."""

  name: str
  status: Status
  reason: str | None = None
  outputs: Sequence[OutputResult] = ()

  @property
  def worst(self) -> OutputResult | None:
    """The output that is nearest to its limit, or farthest past it."""
    return max(self.outputs, key=lambda output: output.share, default=None)

  def as_json(self) -> dict[str, Any]:
    headline = self.worst.as_json() if self.worst else _finite(UNMEASURED)
    outputs = [output.as_json() for output in self.outputs]
    return {"name": self.name, "status": self.status, **headline, "reason": self.reason, "outputs": outputs}


def _finite(measures: Distance) -> dict[str, float | None]:
  return {name: value if math.isfinite(value) else None for name, value in vars(measures).items()}


def passed(results: Sequence[CaseResult]) -> bool:
  """Whether something passed and nothing failed."""
  statuses = {result.status for result in results}
  return "passed" in statuses and "failed" not in statuses


def run_cases(engine: Engine, choice: ModelChoice, cases: Sequence[Case], chosen: Sequence[str]) -> Iterator[CaseResult]:
  """Judge the chosen cases. Those of another variant run on it, if it lies beside the engine's own."""
  order = [*checks.CHECKS, None]
  own = engine.checkpoint.dit
  for dit in sorted({case.dit or own.name for case in cases if case.name in chosen}, key=lambda name: (name != own.name, name)):
    group = [case for case in cases if (case.dit or own.name) == dit]
    todo = sorted((case for case in group if case.name in chosen), key=lambda case: order.index(checks.kind(case)))
    if dit != own.name and not find_network(own.store.path.parent, DIT, dit):
      yield from (CaseResult(case.name, "not run", f"the checkpoint has no {dit}") for case in todo)
      continue
    variant = engine if dit == own.name else Engine(open_folder(own.store.path.parent, dit), choice)
    mismatch = _size_mismatch(variant.checkpoint, group)
    yield from (_judge(variant, case, mismatch) for case in todo)


def _size_mismatch(checkpoint: Checkpoint, cases: Sequence[Case]) -> str | None:
  """Cases of another size are told at once, rather than after minutes of running a large model on them."""
  ours = checkpoint.dit.config.condition_width
  for case in cases:
    if "condition" in case and case.shapes["condition"][-1:] != [ours]:
      return f"made on other weights: the condition of {case.name} has shape {case.shapes['condition']}, not {ours} wide"
    if any(
      key in case and case.whole(key).max(initial=0) >= checkpoint.text.config.vocab_size for key in ("text_ids", "lyric_ids")
    ):
      return f"made on other weights: {case.name} has tokens that this text encoder lacks"
  return None


def _judge(engine: Engine, case: Case, mismatch: str | None) -> CaseResult:
  kind = checks.kind(case)
  reason = checks.why_not(engine, case)
  if reason or kind is None:
    return CaseResult(case.name, "not run", reason)
  if mismatch and kind not in checks.WEIGHTLESS:
    return CaseResult(case.name, "failed", mismatch)

  try:
    outputs = list(checks.CHECKS[kind](engine, case))
  except BadInput:
    raise
  except Exception as error:  # Each back end fails in its own way, and the report must say that it did.
    return CaseResult(case.name, "failed", f"it could not be run: {error!r:.200}")
  if not outputs:
    raise BadInput(f"{case.path} holds no outputs. Save the case again.")

  is_rounded = kind in ("dit", "sample") and engine.checkpoint.dit.has_blocks and case.weights != engine.checkpoint.fingerprint
  # Against the weights before rounding, Q8_0 has the limits of 8 bits.
  precision = "int8-storage" if is_rounded else engine.ops.precision
  measured = [OutputResult(name, distance(got, want), limit(stage, precision)) for name, stage, got, want in outputs]
  for output, result in zip(outputs, measured, strict=True):
    if result.share > 1:
      return CaseResult(case.name, "failed", _fault(output, result), measured)
  return CaseResult(case.name, "passed", None, measured)


def _fault(output: checks.Output, result: OutputResult) -> str:
  if output.got.shape != output.want.shape:
    return f"{output.name} has shape {list(output.got.shape)}, not {list(output.want.shape)}"
  return f"{output.name} is {'past its limit' if math.isfinite(result.distance.rel_rmse) else 'not finite'}"
