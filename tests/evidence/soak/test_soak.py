"""A soak of the real processes passes, and its faults fall where they should."""

import dataclasses
import json
import math
from collections import Counter
from typing import get_args

import numpy as np
import pytest

from ace_tiny.errors import BadInput
from composer import events
from composer.backends.base import BackendSpec
from evidence.soak.checks import report
from evidence.soak.failing_runs import damage_log, damage_positions, tone_plan
from evidence.soak.faulty_backend import WARM_UP, Fault
from evidence.soak.plan import FATAL, seeded_faults, steady_faults
from evidence.soak.run import AudioMeter, run
from tests.composer.rig import RATE, command

FOR_MUSIC = ("tempo", "key", "beat", "spectrum", "new_sound")


def named(status, result):
  return {check["name"] for check in result["checks"] if check["status"] == status}


def failed(record):
  result = report(record)
  assert result["passed"] == (not named("failed", result))
  return named("failed", result)


@pytest.fixture(scope="module")
def healthy():
  return run(tone_plan(490, faults={2: ["crash"], 4: ["gap"], 7: ["nan"], 10: ["loud"], 13: ["silence"], 16: ["quiet"]}))


def test_a_run_with_faults_passes(healthy):
  result = report(healthy)
  assert (named("failed", result), named("not run", result)) == (set(), {"dry", "warned", "gain", "caption", *FOR_MUSIC})
  assert (result["seconds"], result["faults"], result["rejected_sections"]) == (490, 6, 3)


def test_the_command_finds_a_slow_worker_dry_when_predicted_and_fails_it_for_its_loops(tmp_path):
  with command("soak", "--seconds", 110, "--assume-rtf", 3, "--json", "--record", tmp_path) as process:
    result = json.loads(process.communicate()[0])
  checks = {check["name"]: check for check in result["checks"]}
  assert (process.returncode, result["underruns"], checks["clicks"]["status"]) == (1, 0, "passed")
  # The prebuffer is 58 s less the lag of 0.96 s, and the next section takes 84 s.
  assert checks["dry"]["detail"] == pytest.approx({"predicted_s": 57.04, "dry_s": 57.04})
  assert (result["failed"], result["loop_s"]) == (["loops"], 8 * math.ceil((84 - 57.04) / 8))  # in whole loops
  assert checks["slope"]["detail"]["slope"] == pytest.approx(1 / 3 - 1)
  assert [json.loads(path.read_text())["result"] for path in tmp_path.iterdir()] == [result]


def test_leaks_fail_the_checks_of_the_processes_and_no_other():
  leaking = tone_plan(490, backend=BackendSpec("evidence.soak.tone_backend", options={"leaks": True}))
  assert failed(run(leaking)) == {"memory", "device", "handles", "threads", "orphans"}


def test_damage_to_the_record_of_a_run_with_faults_fails_the_check_for_it(healthy):
  assert failed(damage_log(events.Spliced, lambda event: {"t_s": event.t_s + 1})(healthy)) == {"slope"}
  assert "buffer" in failed(damage_positions(head=0)(healthy))
  assert failed(damage_positions(pcm_sha256="")(healthy)) == {"finished"}
  assert failed(dataclasses.replace(healthy, orphans=1)) == {"orphans"}
  assert failed(dataclasses.replace(healthy, events=[*healthy.events, events.ArchiveStopped("No space left.")])) == {"archive"}


@pytest.mark.parametrize("seconds", [1, 30, 60, 120, 600, 8 * 3600])
def test_seeded_faults_fall_on_requests_that_the_run_makes(seconds):
  faults = seeded_faults(seconds, 5)
  assert faults == seeded_faults(seconds, 5)
  assert all(serial <= seconds / 28 for serial in faults)
  assert all(serial <= seconds / 56 + 1 for serial, kinds in faults.items() if set(kinds) & set(FATAL))
  kinds = Counter(kind for serial, kinds in faults.items() if serial != WARM_UP for kind in kinds)
  assert seconds < 600 or set(kinds) == set(get_args(Fault))
  assert seconds < 8 * 3600 or kinds.total() >= 100


@pytest.mark.parametrize(("seconds", "count"), [(300, 12), (3600, 144)])
def test_steady_faults_fall_throughout_and_a_third_end_the_worker(seconds, count):
  faults = steady_faults(seconds, 25, seed=5)
  kinds = [kind for serial in sorted(faults) for kind in faults[serial]]
  assert len(kinds) == count and [kind in FATAL for kind in kinds] == [True, False, False] * (count // 3)
  assert min(faults) == 2 and max(faults) > seconds / 28
  with pytest.raises(BadInput, match="--fault-every"):
    steady_faults(seconds, 5, seed=5)


def test_a_lost_worker_is_charged_its_time_on_the_virtual_clock(healthy):
  """A section of 28 s is modelled to take 0.77 times that. The second also waits for a new process to start."""
  busy_s = {composed.serial: composed.busy_s for composed in healthy.of(events.Composed)}
  first, second = (ready.after_s for ready in healthy.of(events.WorkerReady))
  assert busy_s[3] == pytest.approx(0.77 * 28) and 0.05 < busy_s[2] - 0.77 * 28 < second - first


def test_the_meter_finds_a_peak_between_samples():
  meter = AudioMeter()
  tone = np.sin(np.pi / 2 * np.arange(RATE) + np.pi / 4) * np.hanning(RATE) * 0.9  # Each sample is 3 dB under the wave's peak.
  meter.add(np.repeat(tone[:, None], 2, axis=1).astype(np.float32))
  assert meter.peak == pytest.approx(0.9, abs=0.01)
