"""The schedule and the arithmetic of the report, with scripted runners in place of the two models."""

import contextlib
import importlib.util
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from evidence.benchmarks.continuation import benchmark
from evidence.benchmarks.harness import TimedRun

BENCH = "bench", "--model", "miniature"


class ScriptedRunners:
  """Stands in for `isolated`, and notes whose turn it was and whether each start found a filled cache."""

  def __init__(self):
    self.seconds = {"ace-tiny": 2, "baseline": 5}
    self.outputs = {"ace-tiny": 1.0, "baseline": 1.01}
    self.errors = {1.0: {"dit": 0.01, "vae": 0.02}, 1.01: {"dit": 0.04, "vae": 0.02}}  # against FP32, by output
    self.turns, self.caches = [], []
    self.peaks = iter(())

  @contextlib.contextmanager
  def isolated(self, factory, checkpoint, choice=None, *_, env=None):
    name = "ace-tiny" if factory == benchmark.RUNNER else "baseline"
    if cache := (env or {}).get("ACE_TINY_CACHE"):
      self.caches.append((Path(cache) / "compiled").exists())
      (Path(cache) / "compiled").touch()

    def run(*_):
      self.turns.append(name)
      return TimedRun(self.seconds[name] + self.turns.count(name) % 2, np.full(4, self.outputs[name]))

    yield Mock(
      run=run,
      errors=lambda output: self.errors[output[0]],
      peak_flops=lambda row: next(self.peaks, None),
      provenance=lambda: {"device": "CPU::x86_64", "precision": choice.precision, "kernels": "tuned"},
      memory=dict,
      describe=dict,
      setting=lambda row, precision: "bf16",
    )


@pytest.fixture
def script(monkeypatch):
  script = ScriptedRunners()
  monkeypatch.setattr(benchmark, "isolated", script.isolated)
  monkeypatch.setattr("evidence.cli.bench.require_pytorch", lambda: None)
  return script


def test_the_implementations_alternate_within_the_budget_and_their_best_runs_are_compared(command, script):
  result = command(*BENCH, "--against", "diffusers", "--precision", "bf16", "--rows", "continuation", "--budget", 25)
  [row] = result.report["rows"]
  assert script.turns == ["ace-tiny", "baseline"] * 3
  assert (row["seconds"], row["peer_seconds"], row["speedup"], row["rtf"]) == (2, 5, 2.5, pytest.approx(2 / 28))


def test_a_baseline_slower_than_the_budget_runs_once_and_the_rows_say_so(command, script):
  rows = command(*BENCH, "--against", "diffusers", "--rows", "dit", "--budget", 3).report["rows"]
  assert script.turns == ["ace-tiny", "baseline", "ace-tiny"]
  assert [(row["precision"], row["alternated"], row["peer_seconds"]) for row in rows] == [("bf16", True, 6), ("int8", False, 6)]


@pytest.mark.parametrize("peaks", [(4e9, 2e9), (2e9, 4e9)])
def test_one_disturbed_probe_does_not_lower_the_peak(command, script, peaks):
  script.peaks = iter(peaks)
  [row] = command(*BENCH, "--precision", "bf16", "--rows", "dit").report["rows"]
  assert row["peak_flops"] == 4e9


@pytest.mark.parametrize("output", [1.1, np.nan])
def test_speed_with_a_wrong_output_fails(command, script, output):
  script.outputs["ace-tiny"] = output
  result = command(*BENCH, "--against", "diffusers", "--rows", "dit")
  assert (result.code, result.report["passed"]) == (1, False)


@pytest.mark.parametrize(
  ("precision", "side", "stage", "error"),
  [("bf16", 1.0, "dit", 0.031), ("bf16", 1.0, "vae", np.nan), ("int16", 1.0, "dit", 0.01), ("bf16", 1.01, "dit", 0.07)],
)
def test_a_continuation_fails_if_either_side_is_too_far_from_fp32(command, script, precision, side, stage, error):
  arguments = *BENCH, "--against", "diffusers", "--rows", "continuation", "--precision"
  assert command(*arguments, "bf16").code == 0
  script.errors[side][stage] = error
  assert command(*arguments, precision).code == 1


def test_each_cold_start_has_an_empty_cache_and_the_warm_one_inherits_it(command, script):
  rows = command(*BENCH, "--rows", "Start", "--precisions", "fp32, int8").report["rows"]
  assert [row["name"] for row in rows] == ["cold_start", "warm_start"] * 2 and script.caches == [False, True] * 2


@pytest.mark.parametrize(
  "arguments",
  [
    ("--rows", "dit,x"),
    ("--rows", ""),
    ("--lengths", "601"),
    ("--peer-setting", "bf16"),
    ("--precision=fp32", "--precisions=int8"),
  ],
)
def test_wrong_options_are_refused(command, script, arguments):
  assert command(*BENCH, *arguments).code == 2


def test_every_row_is_measured_on_the_miniature(command):
  names = "continuation,dit,vae,profile,preparation,block,lengths"
  result = command(*BENCH, "--precision", "fp32", "--rows", names, "--lengths", "10,40", "--repeats", 1)
  rows = {row["name"]: row for row in result.report["rows"]}
  assert list(rows) == [
    "continuation",
    "dit",
    "vae",
    "dit_profile",
    "vae_profile",
    "preparation",
    "block",
    "length_10s",
    "length_40s",
  ]
  assert all(row["seconds"] > 0 for row in rows.values())
  assert all(kernel["kernel"].isprintable() for kernel in rows["dit_profile"]["profile"])
  # The miniature has four layers, each with two attentions.
  assert sum(kernel["launches"] for kernel in rows["dit_profile"]["profile"] if "attention" in kernel["kernel"]) == 8


@pytest.mark.skipif(not importlib.util.find_spec("diffusers"), reason="needs the reference extra")
def test_the_baseline_does_the_same_work(command):
  options = "--precision", "fp32", "--rows", "continuation,dit,vae,block", "--repeats", 1, "--peer-setting", "fp32-packed"
  rows = command(*BENCH, "--against", "diffusers", *options).report["rows"]
  errors = [rows[0][f"{side}{stage}_error"] for side in ("", "peer_") for stage in ("dit", "vae")]
  assert len(rows) == 4 and max(errors + [row["rel_rmse"] for row in rows[1:]]) < 1e-4
