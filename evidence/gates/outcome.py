"""The result of a case of the gates, and of each of its outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ace_tiny.engine.tolerances import UNMEASURED, Distance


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
  status: Literal["passed", "failed", "not run"]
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
