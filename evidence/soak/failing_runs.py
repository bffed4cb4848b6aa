"""Shows that each of a soak's checks can fail: it passes on a healthy run, and fails once that run is harmed.

The harm is a back end fault where there is one that the composer cannot hide. Otherwise it is damage to a real run's audio,
log or measurements, of the kind that the check exists to catch.
"""

import copy
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ace_tiny.units import FRAME_RATE, Floats
from composer import events
from composer.backends.base import BackendSpec
from composer.worker.service import Deadlines
from evidence.music.features import FeatureExtractor
from evidence.soak.checks import CHECKS, report
from evidence.soak.plan import SoakPlan
from evidence.soak.run import AudioMeter, Damage, SoakRecord, run

QUICK = Deadlines(min_step_s=1.0, first_back_off_s=0.01)
MAX_KEPT_S = 40

Harm = Callable[[SoakRecord], SoakRecord]  # from the healthy run's record


class FailingRun(NamedTuple):
  """A harm, and the checks that must notice it."""

  harm: str
  checks: tuple[str, ...]
  healthy: str  # a key of HEALTHY
  inflict: Harm


def tone_plan(seconds: float, **settings: Any) -> SoakPlan:
  """A soak of the tone back end, with deadlines that soon notice a hang."""
  return SoakPlan(**{"backend": BackendSpec("evidence.soak.tone_backend"), "seconds": seconds, "deadlines": QUICK, **settings})


def soaked(plan: SoakPlan) -> SoakRecord:
  """The record of this plan. It is run only once, since one trial's harm may be another's healthy run."""
  return _soaked(msgspec.json.encode(plan))[0]


@functools.cache
def _soaked(encoded_plan: bytes) -> tuple[SoakRecord, list[Floats]]:
  """With each second of its audio, if the run is short."""
  plan = msgspec.json.decode(encoded_plan, type=SoakPlan)
  seconds: list[Floats] = []

  def keep(pcm: Floats, second: int) -> Floats:
    if plan.seconds <= MAX_KEPT_S:
      seconds.append(pcm)
    return pcm

  return run(plan, damage=keep), seconds


def rerun(**changes: Any) -> Harm:
  """Run the soak again with other settings."""
  return lambda record: soaked(msgspec.structs.replace(record.plan, **changes))


def rerun_backend(**options: Any) -> Harm:
  """Run the soak again with these options for its back end."""
  return lambda record: rerun(backend=BackendSpec(record.plan.backend.module, options=record.plan.backend.options | options))(
    record
  )


def damage_audio(damage: Damage) -> Harm:
  """Measure a short run's audio again, damaged."""

  def measured_again(record: SoakRecord) -> SoakRecord:
    audio, extractor = AudioMeter(), FeatureExtractor()
    for second, played in enumerate(_soaked(msgspec.json.encode(record.plan))[1]):
      audio.add(pcm := damage(played, second))
      extractor.add(pcm)
    return replace(record, audio=audio, features=extractor.finish())

  return measured_again


def damage_log(kind: type[events.Event], change: Callable[[Any], dict[str, Any]]) -> Harm:
  """Replace fields in each event of one kind."""
  return lambda record: replace(
    record,
    events=[msgspec.structs.replace(event, **change(event)) if isinstance(event, kind) else event for event in record.events],
  )


def damage_positions(**fields: Any) -> Harm:
  """Replace fields in each position that the renderer reported."""
  return damage_log(events.Heard, lambda heard: {"position": msgspec.structs.replace(heard.position, **fields)})


def _stall(pcm: Floats, second: int) -> Floats:
  """Stop reading once, for longer than the pipe and the renderer's pacer can cover."""
  time.sleep(4 if second == 1 else 0)
  return pcm


def _drop_predictions(record: SoakRecord) -> SoakRecord:
  unwarned = damage_log(events.Playing, lambda _: {"dry_in_s": None})(record)
  return damage_log(events.Predicted, lambda _: {"dry_at_s": None})(unwarned)


def _delay_mutes(record: SoakRecord) -> SoakRecord:
  steering = copy.copy(record.steering)
  assert steering
  steering.gain_delays_s = [delay_s + 0.1 for delay_s in steering.gain_delays_s]
  return replace(record, steering=steering)


HEALTHY = {
  "short": tone_plan(MAX_KEPT_S),
  "plain": tone_plan(90),
  "slow": tone_plan(90, assumed_rtf=3),
  "struck": tone_plan(120, faults={3: ["crash"], 4: ["nan"]}),
  "long": tone_plan(490),
  "paced": tone_plan(6, realtime=True),
  "steered": tone_plan(60, realtime=True, steer=True),
  "endings": SoakPlan(backend=BackendSpec("evidence.soak.behaviours", options={"behaviours": ["endings"]}), seconds=240),
}
BACKEND_FAULTS = (
  FailingRun("a back end that is too slow", ("loops",), "plain", rerun(assumed_rtf=3)),
  FailingRun("a back end whose sections do not join", ("clicks",), "short", rerun_backend(clicks=True)),
  FailingRun("a back end too quiet to be levelled", ("loudness",), "short", rerun_backend(level=0.006)),
  FailingRun("a back end whose endings have no guard tail", ("whole",), "endings", rerun_backend(guarded=False)),
  FailingRun("a back end that keeps crashing", ("finished", "faults"), "struck", rerun(faults={3: ["crash"] * 9})),
  FailingRun(
    "a back end that hangs for longer than the soak waits",
    ("finished", "faults"),
    "struck",
    rerun(faults={3: ["hang"], 4: ["nan"]}, deadlines=Deadlines(min_step_s=3600), patience_s=2),
  ),
  FailingRun("a back end that leaks", ("memory", "device", "handles", "threads", "orphans"), "long", rerun_backend(leaks=True)),
)
DAMAGED_RECORDS = (
  FailingRun("audio with a gap of 3 s", ("silence", "dips"), "short", damage_audio(lambda pcm, s: pcm * (not 20 <= s < 23))),
  FailingRun("audio with a second of NaN", ("finite",), "short", damage_audio(lambda pcm, s: pcm * (np.nan if s == 5 else 1))),
  FailingRun("audio that clips", ("peak",), "short", damage_audio(lambda pcm, s: np.clip(8 * pcm, -1, 1))),
  FailingRun("a listener that stalls for 4 s", ("underruns",), "paced", lambda record: run(record.plan, damage=_stall)),
  FailingRun("a log with an underrun", ("underruns",), "plain", damage_positions(underruns=1)),
  FailingRun("a log with loops, though the worker keeps up", ("buffer",), "plain", damage_positions(head=0)),
  FailingRun("a log that never predicts the dry buffer", ("dry", "warned"), "slow", _drop_predictions),
  FailingRun("a log with each splice 1 s late", ("slope",), "plain", damage_log(events.Spliced, lambda e: {"t_s": e.t_s + 1})),
  FailingRun(
    "a log with each new caption 20 s late",
    ("caption",),
    "steered",
    damage_log(events.Requested, lambda request: {"start_frame": request.start_frame + 20 * FRAME_RATE}),
  ),
  FailingRun("each mute heard 0.1 s late", ("gain",), "steered", _delay_mutes),
)
FAILING_RUNS = (*BACKEND_FAULTS, *DAMAGED_RECORDS)


def failing_runs(trials: Sequence[FailingRun] = FAILING_RUNS) -> dict[str, Any]:
  """Passes if each harm turns its checks from passed to failed, and no check goes without such a demonstration."""
  rows = [row for trial in trials for row in compare(trial)]
  never_failed = sorted({check.__name__ for check in CHECKS} - {row["check"] for row in rows if row["shown"]})
  return {"passed": all(row["shown"] for row in rows) and not never_failed, "trials": rows, "never_failed": never_failed}


def compare(trial: FailingRun) -> list[dict[str, Any]]:
  """A row for each of the trial's checks, with its verdicts before and after the harm."""
  healthy = soaked(HEALTHY[trial.healthy])
  before, after = (
    {check["name"]: {key: check[key] for key in ("status", "value", "limit")} for check in report(record)["checks"]}
    for record in (healthy, trial.inflict(healthy))
  )
  return [
    {
      "check": name,
      "harm": trial.harm,
      "shown": (before[name]["status"], after[name]["status"]) == ("passed", "failed"),
      "unharmed": before[name],
      "harmed": after[name],
    }
    for name in trial.checks
  ]
