"""Reports on what `--record` wrote or `--json` printed: a gate, a benchmark, or the figures of a soak or a replay."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ace_tiny.errors import BadInput
from composer.protocol.control import Status
from evidence.reports.archive_report import figures
from evidence.reports.page import Check, RunReport
from evidence.results import VERSION

MAX_BYTES, MAX_DEPTH, MAX_COLUMNS = 8 << 20, 16, 100
STAMP = ("command", "commit", "date", "hardware")

Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class NotAResult(BadInput):
  """It is JSON, but of something else."""


class _Case(msgspec.Struct):
  """A case of a gate."""

  name: str
  status: str
  output: str = ""
  rel_rmse: float | None = None
  limit: dict[str, Any] = {}
  reason: str | None = None


class _Row(msgspec.Struct):
  """A row of a benchmark."""

  name: str = ""
  precision: str = ""
  peer_setting: str = ""
  seconds: Seconds | None = None
  peer_seconds: Seconds | None = None
  rel_rmse: float | None = None
  agrees: bool | None = None

  @property
  def label(self) -> str:
    return f"{self.name} {self.precision}{f', against {self.peer_setting}' if self.peer_setting else ''}".strip()


class _Result(msgspec.Struct):
  """The fields of a result that the page does more with than list."""

  passed: bool | None = None
  error: str | None = None
  checks: list[Check] = []
  cases: list[_Case] = []
  rows: list[_Row] = []


def read(path: Path) -> RunReport:
  try:
    if path.stat().st_size > MAX_BYTES:
      raise BadInput(f"{path} is larger than the limit of {MAX_BYTES >> 20} MB for a result. Move it away.")
    match json.loads(path.read_bytes()):
      case {"command": str(), "version": int(version)} if version != VERSION:
        raise BadInput(f"{path} is a result of version {version}, and this reads {VERSION}. Upgrade ace-tiny.")
      case {"command": str(), "result": dict(result)} as stamped:
        return _run(path.stem, result, {key: stamped[key] for key in STAMP if key in stamped})
      case {"passed": bool()} as result:
        return _run(path.stem, result, {})
  except OSError as error:
    raise BadInput(f"Cannot read {path}: {error.strerror}. Check the name and its permissions.") from error
  except (ValueError, OverflowError, RecursionError, msgspec.ValidationError) as error:
    raise BadInput(f"Cannot read {path} as a result: {error}. Record it again, or move it away.") from error
  raise NotAResult(f"{path} is not a result. Name what --record or --json wrote.")


def _run(name: str, result: dict[str, Any], stamp: dict[str, Any]) -> RunReport:
  known, played = msgspec.convert(result, _Result), "pcm_sha256" in result
  rows = [{key: value for key, value in row.items() if not isinstance(value, dict | list)} for row in result.get("rows", [])]
  if len({key for row in rows for key in row}) > MAX_COLUMNS:
    raise ValueError(f"its rows have more than {MAX_COLUMNS} columns")
  provenance = stamp | {key: result[key] for key in ("hardware", "provenance", "peer") if result.get(key)}
  rest = {key: value for key, value in result.items() if key not in (*provenance, "passed", "checks", "cases")}
  rest["rows"] = [
    {key: row[key] for key in row if key not in shown} for row, shown in zip(rest.get("rows", []), rows, strict=True)
  ]
  return RunReport(
    title=name,
    subtitle=stamp.get("command", ""),
    outcome="no verdict" if known.passed is None else "passed" if known.passed else "failed",
    notices=([known.error] if known.error else [])
    + (["These are the figures alone. For the timeline and the sound, run it with --archive DIR."] if played else []),
    checks=[*known.checks, *map(_gate, known.cases), *(_agreement(row) for row in known.rows if row.agrees is not None)],
    figures=figures(msgspec.convert(result, Status)) if played else {},
    timings=[(row.label, row.seconds, row.peer_seconds) for row in known.rows if row.seconds and row.peer_seconds],
    rows=rows,
    provenance={key.removeprefix("provenance."): value for key, value in _flat(provenance)},
    details=dict(_flat(rest)),
  )


def _gate(case: _Case) -> Check:
  measure = case.reason or f"relative RMSE of {case.output or 'the worst output'}"
  return msgspec.convert(
    {"name": case.name, "status": case.status, "measure": measure, "value": case.rel_rmse, "limit": case.limit.get("rel_rmse")},
    Check,
  )


def _agreement(row: _Row) -> Check:
  return Check(row.label, "passed" if row.agrees else "failed", "whether both implementations compute the same", row.rel_rmse)


def _flat(value: Any, *path: str) -> Iterator[tuple[str, object]]:
  """Each plain value, or list of them, under its dotted name."""
  if len(path) > MAX_DEPTH:
    raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
  if isinstance(value, list) and any(isinstance(each, dict | list) for each in value):
    value = dict(enumerate(value, 1))
  if isinstance(value, Mapping):
    for key, each in value.items():
      yield from _flat(each, *path, str(key))
  elif value != []:
    yield ".".join(path), value
