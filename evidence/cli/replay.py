"""`replay`."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.cli.options import INPUT_FILE, SEED, json_option, model_options, print_json
from ace_tiny.errors import BadInput, Failure
from ace_tiny.prompt import BPM_RANGE, Prompt
from composer import events
from composer.archive.reader import RunHistory
from composer.archive.writer import ArchiveWriter, require_room
from composer.backends.base import BACKENDS, BackendSpec
from composer.backends.identity import read_identity
from composer.cli.archive import archive_option, archived
from composer.cli.events import DRIVE, reading_options
from composer.cli.options import control_option, curve_key_option, require_out, stems_option
from composer.cli.replay_stored import play_stored
from composer.cli.run_options import chosen_control, chosen_score, chosen_worker, fetch, run_session, worker_options
from composer.cli.terminal import narrate
from composer.daemon.run_config import RunConfig
from composer.daemon.session import SessionSetup
from composer.drive.sources.formats import DriveLog
from composer.music.score import ScoreSettings
from composer.renderer.speaker import describe_speaker
from composer.renderer.spec import PIPE, Destination
from evidence import replay as checks
from evidence import replay as run
from evidence.cli.options import model_label, record_option, record_result, show_checks

CAPTION = "instrumental driving music, warm synths, steady bass and drums"
FOR_STORED = ("stored", "out", "speaker", "as_json")

log = logging.getLogger(__name__)


@click.command()
@click.argument("drive", type=DRIVE, required=False)
@reading_options
@click.option("--caption", help=f"Describe the music.  [default: {CAPTION}]")
@click.option("--bpm", type=click.IntRange(*BPM_RANGE))
@click.option("--key", help='Such as "A minor".')
@click.option("--identity", "identity_file", type=INPUT_FILE, help="A file from `prepare`, in place of a caption.")
@click.option("--score", "score_name", metavar="FILE", help="A TOML score, for its caption and the words of its roles.")
@click.option("--seed", type=SEED, default=0)
@click.option("--out", metavar="FILE", help="Write the sound here. - pipes raw 48 kHz stereo float32.")
@stems_option
@archive_option
@click.option("--realtime", is_flag=True, help="Pace the run as a speaker would.")
@click.option("--speaker", metavar="NAME", help="Play on this audio output, even with --out or --json.")
@click.option("--causality/--no-causality", default=True, help="Play the start again with another future, and compare.")
@click.option(
  "--stored",
  type=click.Path(exists=True, file_okay=False, path_type=Path),
  help="In place of a drive: play this archive back with no model, and verify it. With --json alone, only verify.",
)
@worker_options
@curve_key_option
@control_option
@model_options()
@record_option
@json_option
def replay(
  drive: Path | None,
  columns: tuple[str, ...],
  schema: Path | None,
  caption: str | None,
  bpm: int | None,
  key: str | None,
  identity_file: Path | None,
  score_name: str | None,
  seed: int,
  out: str | None,
  stems: Path | None,
  archive: Path | None,
  realtime: bool,
  speaker: str | None,
  causality: bool,
  stored: Path | None,
  assume_rtf: float,
  composer: str,
  worker_address: str | None,
  curve_key: Path | None,
  control: str | None,
  choice: ModelChoice,
  record: Path | None,
  as_json: bool,
) -> None:
  """Score a recorded DRIVE as if it were live, and judge the run. Or play an archive back."""
  if stored:
    _require_only_stored()
    play_stored(stored, out, speaker, as_json)
    return
  if not drive:
    raise BadInput("There is nothing to replay. Name a drive's log, or an archive with --stored.")
  if identity_file and (caption or bpm or key):
    raise BadInput("An identity already holds its caption, tempo and key. Leave out --identity, or those.")
  identity = read_identity(identity_file) if identity_file else None
  prompt = ScoreSettings(caption=caption, bpm=bpm, key=key).over(Prompt(CAPTION))
  brief = RunConfig(score=chosen_score(prompt, identity, score_name), seed=seed, identity=identity)
  require_out(out, as_json, stems)
  require_room(archive)
  source = DriveLog(drive, columns, schema)
  destination = Destination(
    out=out, speaker=speaker and describe_speaker(speaker), realtime=realtime, stems=str(stems) if stems else None
  )
  control = chosen_control(control)
  fetch(worker := chosen_worker(BackendSpec(BACKENDS[composer], choice), worker_address, curve_key))
  setup = SessionSetup(worker=worker, destination=destination, assumed_rtf=assume_rtf, control=control, listeners=(narrate,))
  journal = ArchiveWriter(archive, composer, choice, resumed=False, paced=destination.paced) if archive else None
  result = _judged(source, brief, setup, journal, causality)
  if as_json:
    print_json(result)
  else:
    _show(result, to_stderr=out == PIPE)
  model = model_label(choice, result["provenance"].get("weights", composer))
  record_result(record, f"replay {drive.stem} {model}{' paced' if destination.paced else ''}", result)
  if result["error"]:
    raise Failure(result["error"])
  click.get_current_context().exit(0 if result["passed"] else 1)


def _require_only_stored() -> None:
  context = click.get_current_context()
  for option in context.command.params:
    if option.name not in FOR_STORED and context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE:
      raise BadInput(f"--stored plays an archive as it is, and takes no {option.opts[0]}. Leave out one of them.")


def _judged(
  drive: DriveLog, brief: RunConfig, setup: SessionSetup, journal: ArchiveWriter | None, causality: bool
) -> dict[str, Any]:
  at_s = run.fork_s(drive.recording)
  if journal:
    setup = archived(setup, journal)
  with contextlib.closing(journal) if journal else contextlib.nullcontext():
    history, features = run.play_and_listen(drive.recording, brief, setup, at_s, run_session)
  fork: run.Fork | str | None = _why_no_fork(history, setup) if causality else "turned off by --no-causality"
  if not fork:
    log.info("Playing the first %.0f s again, with another future.", at_s)
    fork = run.play_fork(drive.readings(), brief, setup, at_s, run_session)
  result = checks.report(history, fork, drive.recording, features)
  if journal:
    journal.judge(events.Judged(result["passed"], result["checks"], t_s=history.events[-1].t_s))
  return result


def _why_no_fork(history: RunHistory, setup: SessionSetup) -> str | None:
  if setup.destination.paced:
    return "a paced run's sound depends on real timing, so two cannot be compared"
  if history.of(events.Commanded):
    return "the run was steered"
  return "the run did not reach its end" if checks.ending(history).status == "failed" else None


def _show(result: dict[str, Any], to_stderr: bool) -> None:
  show_checks(result["checks"], to_stderr)
  click.echo(
    f"{'Passed' if result['passed'] else 'Failed'}: {result['seconds']:g} s in {result['sections']} sections, "
    f"with {result['gestures']} gestures.",
    err=to_stderr,
  )
