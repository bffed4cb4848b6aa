"""Runs the daemon under test in a process of its own, so that its memory can be measured. Its audio goes to stdout."""

import contextlib
from pathlib import Path

import msgspec

from ace_tiny.errors import Failure
from ace_tiny.prompt import Prompt
from ace_tiny.system.child_process import read_spec
from ace_tiny.system.clock import awake_s
from ace_tiny.system.signals import on_stop
from ace_tiny.units import SAMPLE_RATE
from composer.archive import schema
from composer.archive.writer import EventWriter
from composer.cli.terminal import narrate
from composer.daemon.run_config import RunConfig
from composer.daemon.session import Session, SessionSetup
from composer.music.score import MusicTarget, Score
from composer.protocol.control import Status
from composer.renderer.spec import PIPE, Destination
from evidence.soak.faulty_backend import with_faults
from evidence.soak.plan import CAPTION, SoakPlan


class DaemonSpec(msgspec.Struct, frozen=True):
  """The command line of the daemon under test."""

  plan: bytes  # as JSON
  log: str
  fired: str  # the folder in which each fault leaves its mark
  control: str
  archive: schema.TakePaths | None


def main() -> None:
  spec = read_spec(DaemonSpec)
  plan = msgspec.json.decode(spec.plan, type=SoakPlan)
  config = RunConfig(
    score=Score(MusicTarget(Prompt(CAPTION))),
    seed=plan.seed,
    total_samples=round(plan.seconds * SAMPLE_RATE),
  )
  setup = SessionSetup(
    worker=with_faults(plan.backend, plan.faults, Path(spec.fired)),
    destination=Destination(out=PIPE, realtime=plan.realtime),
    assumed_rtf=plan.assumed_rtf,
    charges_faults=True,
    control=spec.control,
    deadlines=plan.deadlines,
    listeners=(narrate, lambda event, _: schema.append(Path(spec.log), event)),
  )
  writer = EventWriter(spec.archive, paced=plan.realtime) if spec.archive else None
  session = Session(config, setup.with_archive(writer) if writer else setup)
  played_s, moved_s = 0.0, awake_s()  # how far the music has come, and when it got there

  def end_if_stalled(status: Status) -> None:
    nonlocal played_s, moved_s
    if status.seconds != played_s or not played_s:  # The warm-up has deadlines of its own.
      played_s, moved_s = status.seconds, awake_s()
    elif awake_s() - moved_s > plan.patience_s:
      session.interrupt()

  on_stop(session.interrupt)
  with contextlib.closing(writer) if writer else contextlib.nullcontext(), contextlib.suppress(Failure):  # The log has it.
    session.run(end_if_stalled)


if __name__ == "__main__":
  main()
