"""Each of a soak's checks fails when the run is harmed in the way that it exists to catch."""

from types import SimpleNamespace

import pytest

from evidence.soak import failing_runs as experiment
from evidence.soak.checks import CHECKS
from evidence.soak.failing_runs import FAILING_RUNS, HEALTHY, compare, failing_runs
from evidence.verdict import underruns

# Busy cores can fail a healthy paced run. test_scripted_steering.py has the steered run's checks, test_soak.py the long one's,
# and test_behaviours.py the same two runs with endings.
QUICK_RUNS = [trial for trial in FAILING_RUNS if trial.healthy not in ("paced", "steered", "long", "endings")]


@pytest.mark.parametrize("trial", QUICK_RUNS, ids=lambda trial: trial.harm)
def test_a_check_passes_a_healthy_run_and_fails_a_harmed_one(trial):
  assert [row for row in compare(trial) if not row["shown"]] == []


def test_a_listener_that_stalls_causes_a_real_underrun():
  (trial,) = [trial for trial in FAILING_RUNS if trial.healthy == "paced"]
  assert underruns(trial.inflict(SimpleNamespace(plan=HEALTHY["paced"]))).status == "failed"


def test_each_check_has_a_run_that_fails_it():
  assert {check.__name__ for check in CHECKS} <= {name for trial in FAILING_RUNS for name in trial.checks}


def test_the_experiment_fails_for_a_check_that_is_never_shown_to_fail(monkeypatch):
  (trial,) = [trial for trial in QUICK_RUNS if trial.checks == ("underruns",)]

  def outcome(checks, trials):
    monkeypatch.setattr(experiment, "CHECKS", [check for check in CHECKS if check.__name__ in checks])
    result = failing_runs(trials)
    return result["passed"], result["never_failed"]

  assert outcome(["underruns"], [trial]) == (True, [])
  assert outcome(["underruns", "peak"], [trial]) == (False, ["peak"])
  assert outcome(["underruns"], [trial._replace(inflict=lambda record: record)]) == (False, ["underruns"])
