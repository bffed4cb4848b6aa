"""`play`."""

import contextlib
import logging
import secrets
from dataclasses import replace
from pathlib import Path

import click
import msgspec

from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.cli.options import INPUT_FILE, SEED, Seconds, json_option, model_options, print_json, prompt_options
from ace_tiny.errors import BadInput, Failure
from ace_tiny.prompt import Prompt
from ace_tiny.system.clock import awake_s
from ace_tiny.units import SAMPLE_RATE
from composer.archive.writer import ArchiveWriter, Unwritable, require_room
from composer.backends.base import BACKENDS, BackendSpec
from composer.backends.identity import read_identity
from composer.cli.archive import archive_option, archived
from composer.cli.live import LiveOptions, live_options
from composer.cli.options import control_option, curve_key_option, drive_option, require_out, stems_option
from composer.cli.resume import asked_music, resume_option, resumption, stored_model, take_to_resume, with_digest
from composer.cli.run_options import chosen_control, chosen_score, chosen_worker, fetch, run_session, worker_options
from composer.cli.terminal import narrate, shortcomings, status_line
from composer.daemon.opening_cache import OpeningCache
from composer.daemon.run_config import RunConfig, read_reference, read_source
from composer.daemon.session import Session, SessionSetup
from composer.drive.feeds import LiveFeed
from composer.drive.sources.live import open_live
from composer.music.score import shipped_scores
from composer.protocol.control import Status
from composer.renderer.service import read_warm_up
from composer.renderer.speaker import describe_speaker
from composer.renderer.spec import PIPE, Destination
from composer.status import judged

YEAR_S = 365 * 86_400

log = logging.getLogger(__name__)


@click.command()
@prompt_options
@click.option("--identity", "identity_file", type=INPUT_FILE, help="A file from `prepare`, in place of a caption.")
@click.option("--score", "score_name", metavar="FILE", help=f"A TOML score, or one of: {', '.join(shipped_scores())}.")
@click.option("--state", help="Start in this state of the score.")
@click.option("--role", help="Hold one role, such as verse. plain adds nothing to the caption.")
@click.option("--src-audio", type=INPUT_FILE, help="Go on from the end of this recording.")
@click.option("--ref-audio", type=INPUT_FILE, help="Take the timbre from this recording.")
@click.option("--seconds", type=Seconds(YEAR_S), help="Play exactly this long, the ending included.  [default: until stopped]")
@click.option("--seed", type=SEED, help="[default: random]")
@click.option("--out", metavar="FILE", help="Write here and not to the speaker. - pipes raw 48 kHz stereo float32.")
@click.option("--realtime", is_flag=True, help="Pace --out as a speaker would.")
@click.option("--speaker", metavar="NAME", help="Play on this audio output, even with --out.")
@click.option("--fallback", type=INPUT_FILE, help="In paced play, loop this recording until the music is ready.")
@drive_option
@stems_option
@archive_option
@resume_option
@worker_options
@curve_key_option
@control_option
@live_options
@model_options()
@json_option
def play(
  prompt: Prompt | None,
  identity_file: Path | None,
  score_name: str | None,
  state: str | None,
  role: str | None,
  src_audio: Path | None,
  ref_audio: Path | None,
  seconds: float | None,
  seed: int | None,
  out: str | None,
  realtime: bool,
  speaker: str | None,
  fallback: Path | None,
  drive: str | None,
  stems: Path | None,
  archive: Path | None,
  resume: bool,
  assume_rtf: float,
  composer: str,
  worker_address: str | None,
  curve_key: Path | None,
  control: str | None,
  live: LiveOptions,
  choice: ModelChoice,
  as_json: bool,
) -> None:
  """Play an endless soundtrack from CAPTION."""
  if identity_file and (prompt or ref_audio):
    raise BadInput("An identity already holds its caption and timbre. Leave out --identity, or the caption and --ref-audio.")
  identity = read_identity(identity_file) if identity_file else None
  music = asked_music(identity.prompt if identity else prompt, score_name, state, role, src_audio)
  if take := take_to_resume(archive, music, resume):
    composer, choice = stored_model(take, composer, choice)
    music, score, resumed = resumption(take, music, identity)
  else:
    score, resumed = chosen_score(prompt, identity, score_name, state, role), None
    music = with_digest(music, score)
  brief = RunConfig(
    score=score,
    seed=secrets.randbelow(2**31) if seed is None else seed,
    total_samples=None if seconds is None else max(1, round(seconds * SAMPLE_RATE)),
    source=read_source(src_audio) if src_audio and not resumed else None,
    resumed=resumed,
    reference=read_reference(ref_audio) if ref_audio else None,
    identity=identity,
  )
  if fallback:
    read_warm_up(fallback)
  require_out(out, as_json, stems, archive)
  require_room(archive, resumed=True)
  speaker = describe_speaker(speaker) if speaker or (out is None and not live.http) else None
  destination = Destination(
    out=out, speaker=speaker, realtime=realtime or live.wanted or bool(drive), stems=str(stems) if stems else None
  )
  readings = open_live(drive) if drive else None
  control = chosen_control(control)
  worker = chosen_worker(BackendSpec(BACKENDS[composer], choice), worker_address, curve_key)
  setup = SessionSetup(
    worker=worker,
    destination=destination,
    assumed_rtf=assume_rtf,
    control=control,
    feed=LiveFeed(readings, awake_s),
    warm_up=fallback,
    listeners=(narrate,),
  )
  if seconds is None and out != PIPE and not destination.paced:
    log.warning("With no --seconds, %s grows as fast as it can until Ctrl-C or `ace-tiny stop`.", out)
  journal = None
  with contextlib.ExitStack() as stack:
    setup = live.join(stack, brief, setup)
    if maker := fetch(worker):  # After the ports are ours, since it may download gigabytes.
      openings = OpeningCache(brief, maker)
      warm_up = (fallback or openings.find()) if destination.paced else None
      setup = replace(setup, warm_up=warm_up, listeners=(*setup.listeners, openings))
    if archive:
      try:
        journal = ArchiveWriter(archive, composer, choice, resumed=True, paced=destination.paced, music=music)
        setup = archived(setup, stack.enter_context(contextlib.closing(journal)))
      except Unwritable as error:
        if not resumed:  # At a restart there may be nobody to read a refusal.
          raise
        log.warning("Playing without the archive. %s", reason := str(error))
        setup = replace(setup, archive_error=lambda: reason)
    status = run_session(Session(brief, setup))
  if journal and journal.error:  # Its last writes come after the run's end.
    status = judged(msgspec.structs.replace(status, archive_error=journal.error))
  _report(status, as_json, stopped=brief.total_samples != round(status.seconds * SAMPLE_RATE))


def _report(status: Status, as_json: bool, stopped: bool) -> None:
  """Loops are no failure of a run that was asked to stop, or a service manager would start it again."""
  if as_json:
    print_json(msgspec.structs.asdict(status))
  if status.error:
    raise Failure(status.error)
  if not status.seconds:
    log.info("Stopped before the first sound, so nothing was written.")
    raise click.Abort
  log.info("%s", status_line(status))
  failures = []
  for name, words in shortcomings(status).items():
    if name == "warm_up" or (name == "loops" and stopped):
      log.warning("%s", words)
    else:
      failures.append(words)
  if failures:
    raise Failure(" ".join(failures))
