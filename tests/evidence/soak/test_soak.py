"""A soak of the real processes passes, and each of its checks fails once the defence behind it is off."""

import dataclasses
import json
import math
from collections import Counter
from typing import get_args

import msgspec
import numpy as np
import pytest

from ace_tiny.errors import BadInput
from composer import events
from composer.worker.deadlines import Defences
from evidence.soak.checks import report
from evidence.soak.failing_runs import LEAKS, TRIALS, scripted
from evidence.soak.faulty_backend import WARM_UP, Fault
from evidence.soak.monitors import AudioMeter
from evidence.soak.plan import FATAL, seeded_faults, steady_faults
from evidence.soak.run import run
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
  return run(scripted(490, faults={2: ["crash"], 4: ["gap"], 7: ["nan"], 10: ["loud"], 13: ["silence"], 16: ["quiet"]}))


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


@pytest.mark.parametrize(
  "trial", [trial for trial in TRIALS if trial.off not in ("cutting", "forgetting", "refilling")], ids=lambda trial: trial.off
)
def test_a_check_fails_without_its_defence(trial):
  plan = trial.disarmed()
  if "finished" in trial.checks:  # It is going to stand still, so there is no need to be patient.
    plan = msgspec.structs.replace(plan, patience_s=1)
  assert failed(run(plan)) >= set(trial.checks)


def test_leaks_are_found():
  assert failed(run(scripted(490, {"leaks": True}, defences=Defences(forgetting=False)))) == {"memory", *LEAKS}


def test_checks_with_no_defence_to_switch_off_fail_on_a_spoilt_record(healthy):
  def changed(kind, change):
    spoilt = [msgspec.structs.replace(e, **change(e)) if isinstance(e, kind) else e for e in healthy.events]
    return failed(dataclasses.replace(healthy, events=spoilt))

  assert changed(events.Spliced, lambda event: {"t_s": event.t_s + 1}) == {"slope"}
  assert "buffer" in changed(events.Heard, lambda event: {"position": msgspec.structs.replace(event.position, head=0)})
  assert changed(events.Heard, lambda event: {"position": msgspec.structs.replace(event.position, pcm_sha256="")}) == {"finished"}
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


def test_the_ear_hears_a_peak_between_samples():
  ear = AudioMeter()
  tone = np.sin(np.pi / 2 * np.arange(RATE) + np.pi / 4) * np.hanning(RATE) * 0.9  # Each sample is 3 dB under the wave's peak.
  ear.hear(np.repeat(tone[:, None], 2, axis=1).astype(np.float32))
  assert ear.peak == pytest.approx(0.9, abs=0.01)
