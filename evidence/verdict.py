"""The outcome of a check on a soak or a replay, and the report that gathers them."""

from typing import Any, Literal

import msgspec

from composer.archive.reader import RunHistory
from composer.protocol.control import Status
from composer.status import shortcomings


class Verdict(msgspec.Struct, frozen=True):
  """One measured figure against its limit."""

  status: Literal["passed", "failed", "not run"]
  measure: str  # what the value is, or why there is none
  value: float | None = None
  limit: float | None = None
  detail: dict[str, Any] = {}


def at_most(limit: float, value: float, measure: str, **detail: Any) -> Verdict:
  """Passes if the value is no more than the limit."""
  return Verdict("passed" if value <= limit else "failed", measure, round(float(value), 4), round(limit, 4), detail)


def not_run(reason: str) -> Verdict:
  return Verdict("not run", reason)


def underruns(run: RunHistory) -> Verdict:
  return at_most(0, run.status.underruns, "times that the output had nothing to play")


def report_of(verdicts: dict[str, Verdict], **figures: object) -> dict[str, Any]:
  """A report that has passed unless one of the verdicts has failed."""
  failed = [name for name, verdict in verdicts.items() if verdict.status == "failed"]
  checks = [{"name": name, **msgspec.structs.asdict(verdict)} for name, verdict in verdicts.items()]
  return {"passed": not failed, "failed": failed, **figures, "checks": checks}


def with_verdicts(status: Status, verdicts: dict[str, Verdict]) -> dict[str, Any]:
  """A run's report. What the run itself found wrong counts as a failed check, unless a check of that name has judged it."""
  verdicts = verdicts | {name: Verdict("failed", words) for name, words in shortcomings(status).items() if name not in verdicts}
  return msgspec.structs.asdict(status) | report_of(verdicts)
