"""Short soaks that must fail: each has a defence switched off, or a back end that leaks."""

from typing import Any, NamedTuple

import msgspec

from composer.backends.base import BackendSpec
from composer.worker.deadlines import Deadlines, Defences
from evidence.soak.checks import CHECKS, report
from evidence.soak.plan import SoakPlan
from evidence.soak.run import run

QUICK = Deadlines(least_step_s=1.0, first_back_off_s=0.01)


class Trial(NamedTuple):
  off: str
  checks: tuple[str, ...]  # those that must fail
  plan: SoakPlan

  def disarmed(self) -> SoakPlan:
    without = msgspec.structs.replace(self.plan.defences, **{self.off: False})
    return msgspec.structs.replace(self.plan, defences=without)


def scripted(seconds: float, options: dict[str, Any] | None = None, **plan: Any) -> SoakPlan:
  return SoakPlan(
    backend=BackendSpec("evidence.soak.tone_backend", options=options or {}), seconds=seconds, deadlines=QUICK, **plan
  )


RAW = Defences(levelling=False, limiter=False)  # Either would turn what is not finite into something else.
TRIALS = (
  Trial("loops", ("underruns", "silence", "dry"), scripted(90, assumed_rtf=3)),
  Trial("crossfades", ("clicks",), scripted(90, assumed_rtf=3)),
  Trial("refilling", ("buffer",), scripted(90)),
  Trial("checks", ("silence",), scripted(10, faults={1: ["gap"]})),
  Trial("checks", ("finite",), scripted(20, faults={1: ["nan"]}, defences=RAW)),
  Trial("limiter", ("peak",), scripted(10, {"level": 1.6}, defences=Defences(levelling=False))),
  Trial("levelling", ("loudness",), scripted(20, {"level": 0.02})),
  Trial("restarts", ("finished",), scripted(90, faults={3: ["crash"]}, patience_s=15)),
  Trial("deadlines", ("finished", "faults"), scripted(120, faults={3: ["hang"], 4: ["nan"]}, patience_s=15)),
  Trial("forgetting", ("memory",), scripted(490)),
  Trial("cutting", ("caption",), scripted(60, realtime=True, steer=True)),
)
LEAKS = ("device", "handles", "threads", "orphans")


def defences() -> dict[str, Any]:
  """Each trial runs twice. Its checks must pass with the defence, and fail without it."""
  rows = [row for trial in TRIALS for row in _compared(f"no {trial.off}", trial.checks, trial.plan, trial.disarmed())]
  rows += _compared("a back end that leaks", LEAKS, scripted(490), scripted(490, {"leaks": True}))
  untried = sorted({check.__name__ for check in CHECKS} - {row["check"] for row in rows})
  return {"passed": all(row["shown"] for row in rows), "trials": rows, "with_no_defence_to_switch_off": untried}


def _compared(harm: str, names: tuple[str, ...], sound: SoakPlan, harmed: SoakPlan) -> list[dict[str, Any]]:
  before, after = (
    {check["name"]: {key: check[key] for key in ("status", "value", "limit")} for check in report(run(plan))["checks"]}
    for plan in (sound, harmed)
  )
  return [
    {
      "check": name,
      "harm": harm,
      "shown": (before[name]["status"], after[name]["status"]) == ("passed", "failed"),
      "unharmed": before[name],
      "harmed": after[name],
    }
    for name in names
  ]
