"""The `soak` command."""

import contextlib
from pathlib import Path

import click

from ace_tiny.checkpoint.model_choice import MINIATURE, ModelChoice
from ace_tiny.cli.options import SEED, Finite, Seconds, json_option, model_options, print_json
from composer.archive.writer import ArchiveWriter, require_available
from composer.backends.base import BackendSpec
from composer.cli.options import archive_option, composer_option
from composer.cli.run_options import assume_rtf_option
from composer.events import Judged
from evidence.cli.options import print_verdicts
from evidence.results import model_label, record_option, record_result
from evidence.soak.checks import report
from evidence.soak.plan import SoakPlan, seeded_faults, steady_faults
from evidence.soak.run import run

WEEK_S = 7 * 86_400


@click.command()
@click.option("--seconds", type=Seconds(WEEK_S), default=600.0, help="How much music to play.")
@click.option("--faults", is_flag=True, help="Make the worker crash, hang, and return spoilt sections.")
@click.option("--fault-every", type=Finite(1, WEEK_S), metavar="SECONDS", help="Strike this often, all through the run.")
@click.option("--seed", type=SEED, default=0, help="For the music and the faults.")
@click.option("--realtime", is_flag=True, help="Pace the run as a speaker would.")
@click.option("--steer", is_flag=True, help="Change the gain and the caption now and then, and time both. The run is paced.")
@assume_rtf_option
@composer_option
@model_options(MINIATURE)
@archive_option
@record_option
@json_option
def soak(
  seconds: float,
  faults: bool,
  fault_every: float | None,
  seed: int,
  realtime: bool,
  steer: bool,
  assume_rtf: float,
  composer: str,
  choice: ModelChoice,
  archive: Path | None,
  record: Path | None,
  as_json: bool,
) -> None:
  """Play for a long time, and judge the sound, the buffer and the processes."""
  plan = SoakPlan(
    backend=BackendSpec.of(choice, composer),
    seconds=seconds,
    seed=seed,
    faults=steady_faults(seconds, fault_every, seed) if fault_every else seeded_faults(seconds, seed) if faults else {},
    realtime=realtime or steer,
    steer=steer,
    assumed_rtf=assume_rtf,
  )

  if archive:
    require_available(archive)
    plan.backend.fetch()  # so that a model that cannot be had leaves no empty archive
  writer = ArchiveWriter(archive, composer, choice, resumed=False, paced=plan.realtime) if archive else None
  with contextlib.closing(writer) if writer else contextlib.nullcontext():
    soaked = run(plan, writer.paths if writer else None)

  result = report(soaked)
  if writer:
    writer.judge(Judged(result["passed"], result["checks"], t_s=soaked.events[-1].t_s))
  if as_json:
    print_json(result)
  else:
    print_verdicts(
      result,
      f"with {result['faults']} faults and {result['worker_restarts']} worker restarts. "
      f"Loops filled {result['loop_s']:.0f} s, and the longest gap was {result['longest_gap_s']:g} s.",
    )

  model = model_label(choice, result["provenance"].get("weights", composer))
  clock = "steered" if steer else "paced" if realtime else f"rtf {assume_rtf:g}"
  record_result(record, f"soak {model} {clock}{' faults' if plan.faults else ''}", result)
  click.get_current_context().exit(0 if result["passed"] else 1)
