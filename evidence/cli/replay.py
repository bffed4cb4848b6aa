"""`replay`: scores a recorded drive and judges the run, or with --stored plays an archive back and verifies it."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import msgspec
from click.core import ParameterSource

from ace_tiny.cli.options import INPUT_FILE, SEED, json_option, model_options, print_json
from ace_tiny.errors import BadInput, Failure, as_flag
from ace_tiny.prompt import BPM_RANGE, Prompt
from composer import events
from composer.archive.reader import DamagedArchive, RunHistory, Take, joined_status, sounding_takes
from composer.archive.writer import ArchiveWriter, require_available
from composer.backends.identity_file import read_identity
from composer.cli.events import DRIVE, reading_options
from composer.cli.options import archive_option, control_option, stems_option
from composer.cli.run_options import (
  OutputOptions,
  WorkerOptions,
  chosen_bank,
  chosen_control,
  chosen_score,
  fetch_weights,
  grouped,
  worker_options,
)
from composer.cli.terminal import narrate
from composer.daemon.run_config import RunConfig
from composer.daemon.session import SessionSetup
from composer.drive.sources.log_files import DriveLog
from composer.music.score import ScoreSettings
from composer.renderer.mixer import BLOCK_SAMPLES
from composer.renderer.outputs import Outputs
from composer.renderer.spec import PIPE, Destination
from composer.status import printable
from evidence.cli.options import print_verdicts
from evidence.replay import Fork, ending, fork_s, play_and_measure, play_fork, report
from evidence.results import model_label, record_option, record_result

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
@click.option("--bank", is_flag=True, help="Play and add to the music that was composed ahead, as a live drive does.")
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
@control_option
@model_options()
@record_option
@json_option
@grouped(output=OutputOptions, worker=WorkerOptions)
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
  output: OutputOptions,
  worker: WorkerOptions,
  bank: bool,
  causality: bool,
  stored: Path | None,
  control: str | None,
  record: Path | None,
) -> None:
  """Score a recorded DRIVE as if it were live, and judge the run. Or play an archive back."""
  if stored:
    _require_only_stored()
    _replay_stored(stored, output)
    return
  if not drive:
    raise BadInput("There is nothing to replay. Name a drive's log, or an archive with --stored.")
  if identity_file and (caption or bpm or key):
    raise BadInput("An identity already holds its caption, tempo and key. Leave out --identity, or those.")

  identity = read_identity(identity_file) if identity_file else None
  prompt = ScoreSettings(caption=caption, bpm=bpm, key=key).over(Prompt(CAPTION))
  config = RunConfig(score=chosen_score(prompt, identity, score_name), seed=seed, identity=identity)
  output.require_writable()
  require_available(output.archive)
  drive_log = DriveLog(drive, columns, schema)
  setup = SessionSetup(
    destination=output.destination(),
    control=chosen_control(control),
    worker=worker.spec(),
    assumed_rtf=worker.assume_rtf,
    listeners=(narrate,),
  )
  setup = replace(setup, bank=chosen_bank(bank, config, fetch_weights(setup.worker), by_default=False))

  paced = setup.destination.paced
  writer = ArchiveWriter(output.archive, worker.composer, worker.choice, resumed=False, paced=paced) if output.archive else None
  result = _replay_drive(drive_log, config, setup, writer, causality)
  if output.as_json:
    print_json(result)
  else:
    print_verdicts(result, f"with {result['gestures']} gestures.", to_stderr=output.out == PIPE)

  model = model_label(worker.choice, result["provenance"].get("weights", worker.composer))
  record_result(record, f"replay {drive.stem} {model}{' paced' if paced else ''}", result)
  if result["error"]:
    raise Failure(result["error"])
  click.get_current_context().exit(0 if result["passed"] else 1)


def _replay_drive(
  drive: DriveLog, config: RunConfig, setup: SessionSetup, writer: ArchiveWriter | None, causality: bool
) -> dict[str, Any]:
  """Play the drive and its fork, and return the report. The archive gets the first run, and the verdicts."""
  at_s = fork_s(drive.recording)
  setup = setup.with_archive(writer) if writer else setup
  with contextlib.closing(writer) if writer else contextlib.nullcontext():
    history, features = play_and_measure(drive.recording, config, setup, at_s)

  fork: Fork | str | None = _why_no_fork(history, setup) if causality else "turned off by --no-causality"
  if not fork:
    log.info("Playing the first %.0f s again, with another future.", at_s)
    fork = play_fork(drive.readings(), config, setup, at_s)

  result = report(history, fork, drive.recording, features)
  if writer:
    writer.judge(events.Judged(result["passed"], result["checks"], t_s=history.events[-1].t_s))
  return result


def _why_no_fork(history: RunHistory, setup: SessionSetup) -> str | None:
  if setup.destination.paced:
    return "a paced run's sound depends on real timing, so two cannot be compared"
  if setup.bank:
    return "each run adds to the bank, so two cannot be compared"
  if any(command.source == "listener" for command in history.of(events.Commanded)):
    return "the run was steered"
  return "the run did not reach its end" if ending(history).status == "failed" else None


def _require_only_stored() -> None:
  context = click.get_current_context()
  for option in context.command.params:
    if option.name not in FOR_STORED and context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE:
      raise BadInput(f"--stored plays an archive as it is, and takes no {option.opts[0]}. Leave out one of them.")


def _replay_stored(folder: Path, output: OutputOptions) -> None:
  takes = sounding_takes(folder)
  replace(output, archive=folder).require_writable()
  destination = _stored_destination(output)
  status = joined_status(takes)
  result = msgspec.structs.asdict(status) | {"takes": len(takes), "whole": all(take.whole for take in takes)}
  try:
    digest = _play_takes(takes, destination)
  except BrokenPipeError:  # A reader that closes the pipe has heard enough.
    return
  except DamagedArchive as error:
    if output.as_json:
      failed = sorted({"archive", *status.failed})
      print_json(result | {"passed": False, "failed": failed, "error": error.worded(as_flag), "pcm_sha256": ""})
    raise

  if output.as_json:
    print_json(result | {"pcm_sha256": digest})
  for take in takes:
    if not take.whole:
      log.warning("Take %d was cut off, and is here up to its last segment.", take.paths.take)
  if not status.passed:
    log.warning("The stored run did not pass: %s.", printable(", ".join(status.failed)))
  log.info("Verified %g s, with the digest %s.", result["seconds"], digest)


def _stored_destination(output: OutputOptions) -> Destination:
  """With no output named, an archive plays on the default speaker if there is one."""
  if output.speaker or output.out or output.as_json:
    return output.destination()
  try:
    return output.destination(default_speaker=True)
  except Failure as error:
    log.warning("Only verifying. %s", error)
    return output.destination()


def _play_takes(takes: list[Take], destination: Destination) -> str:
  """Return the digest of the sound."""
  with contextlib.ExitStack() as stack:
    outputs = Outputs(destination, stack, atomic=True)
    for take in takes:
      for pcm in take.sound():
        step = BLOCK_SAMPLES if destination.paced else len(pcm)
        for start in range(0, len(pcm), step):
          outputs.write(pcm[start : start + step])
  return outputs.digest.hexdigest()
