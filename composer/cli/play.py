"""`play`: turns its options into a run, plays it, and reports how it went."""

import contextlib
import logging
import secrets
import time
from dataclasses import dataclass, replace
from pathlib import Path

import click
import msgspec

from ace_tiny.cli.options import INPUT_FILE, SEED, Seconds, json_option, model_options, print_json, prompt_options
from ace_tiny.errors import BadInput, Failure, as_flag
from ace_tiny.prompt import Prompt
from ace_tiny.units import SAMPLE_RATE
from ace_tiny.web.address import LOOPBACK, PORT, ListenAddress, host_option, token_option
from composer.archive.resume import last_requests
from composer.archive.retention import Retention
from composer.archive.schema import MusicOptions
from composer.archive.writer import ArchiveWriter, UnwritableArchive, require_available
from composer.backends.identity_file import read_identity
from composer.cli.options import archive_option, bank_option, control_option, drive_option, stems_option
from composer.cli.resume import as_asked, asked_music, resumption, stored_model, take_to_resume, with_digest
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
from composer.cli.terminal import narrate, run_session
from composer.daemon.opening_cache import OpeningCache, as_warm_up
from composer.daemon.run_config import RunConfig, read_reference, read_source
from composer.daemon.session import Session, SessionSetup
from composer.drive.event_feeds import LiveFeed
from composer.drive.sources.live import open_live
from composer.music.score import shipped_scores
from composer.protocol.control import Status
from composer.renderer.service import read_warm_up
from composer.renderer.spec import PIPE
from composer.status import judged, shortcomings, status_line

YEAR_S = 365 * 86_400

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PieceOptions:
  """What to play, and for how long."""

  prompt: Prompt | None
  identity_file: Path | None
  score_name: str | None
  state: str | None
  role: str | None
  src_audio: Path | None
  ref_audio: Path | None
  seconds: float | None
  seed: int | None
  resume: bool


@dataclass(frozen=True)
class LiveOptions:
  """The ports for listening and steering from other programs."""

  http: int | None
  host: str
  token: str | None
  osc: int | None
  midi_in: str | None
  midi_out: str | None

  @property
  def wanted(self) -> bool:
    return any(port is not None for port in (self.http, self.osc, self.midi_in, self.midi_out))

  def http_address(self) -> ListenAddress | None:
    if self.http is None and self.host != LOOPBACK:
      raise BadInput("--host is the address for --http. Add --http PORT, or leave it out.")
    return None if self.http is None else ListenAddress(self.http, self.host, self.token)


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
@bank_option
@drive_option
@stems_option
@archive_option
@click.option("--keep", multiple=True, metavar="AGE|SIZE", help="Delete the oldest of --archive past this, such as 7d or 50GB.")
@click.option("--resume", is_flag=True, help="Go on from where --archive left off, as happens without it too.")
@worker_options
@control_option
@click.option("--http", type=PORT, metavar="PORT", help="Serve a page, a stream and steering, in place of the speaker.")
@host_option
@token_option
@click.option("--osc", type=PORT, metavar="PORT", help="Take OSC messages on this UDP port of loopback.")
@click.option("--midi-in", metavar="PORT", help="Steer by MIDI from this port, or from a new one with: virtual")
@click.option("--midi-out", metavar="PORT", help="Send MIDI clock to this port, or from a new one with: virtual")
@model_options()
@json_option
@grouped(piece=PieceOptions, output=OutputOptions, worker=WorkerOptions, live=LiveOptions)
def play(
  piece: PieceOptions,
  output: OutputOptions,
  worker: WorkerOptions,
  live: LiveOptions,
  fallback: Path | None,
  bank: bool | None,
  keep: tuple[str, ...],
  drive: str | None,
  control: str | None,
) -> None:
  """Play an endless soundtrack from CAPTION."""
  http = live.http_address()
  if keep and not output.archive:
    raise BadInput("--keep limits an archive. Add --archive DIR, or leave it out.")
  retention = Retention.parse(keep) if keep else None
  config, worker, stored_music = _run_config(piece, worker, output.archive)
  if fallback:
    read_warm_up(fallback)
  output.require_writable()
  require_available(output.archive, resumed=True)

  destination = output.destination(default_speaker=output.out is None and not http, paced=live.wanted or bool(drive))
  config = _on_schedule(config, piece, destination.paced)
  setup = SessionSetup(
    destination=destination,
    feed=LiveFeed(open_live(drive) if drive else None),
    control=chosen_control(control),
    worker=worker.spec(),
    assumed_rtf=worker.assume_rtf,
    warm_up=fallback,
    listeners=(narrate,),
  )
  if piece.seconds is None and output.out != PIPE and not destination.paced:
    log.warning("With no --seconds, %s grows as fast as it can until Ctrl-C or `ace-tiny stop`.", output.out)

  writer = None
  with contextlib.ExitStack() as stack:
    if live.wanted:
      from composer.live.server import LiveServer  # Late, so that other runs do not wait for aiohttp.

      setup = stack.enter_context(LiveServer(config.score, http, live.osc, live.midi_in, live.midi_out)).attach(setup)
    fingerprint = fetch_weights(setup.worker)  # After the ports are ours, since it may download gigabytes.
    by_default = destination.paced and bool(config.score.states or stored_music.score or drive)
    setup = replace(setup, bank=chosen_bank(bank, config, fingerprint, by_default=by_default))
    if setup.bank and bank is None and (limit_gb := setup.bank.folder.max_bytes / 1e9):
      log.info("Composing ahead too, and keeping up to %g GB in %s. --no-bank turns that off.", limit_gb, setup.bank.folder.path)
    if fingerprint:
      setup = _with_warm_up(setup, config, OpeningCache(config, fingerprint))
    if output.archive:
      try:
        writer = ArchiveWriter(
          output.archive,
          worker.composer,
          worker.choice,
          resumed=True,
          paced=destination.paced,
          music=stored_music,
          retention=retention,
        )
        setup = setup.with_archive(stack.enter_context(contextlib.closing(writer)))
      except UnwritableArchive as error:
        if not config.resumed:  # At a restart there may be nobody to read a refusal.
          raise
        reason = error.worded(as_flag)
        log.warning("Playing without the archive. %s", reason)
        setup = replace(setup, archive_error=lambda: reason)
    status = run_session(Session(config, setup))

  if writer and writer.error:  # Its last writes come after the run's end.
    status = judged(msgspec.structs.replace(status, archive_error=writer.error))
  _report(status, output.as_json, stopped=config.total_samples != round(status.seconds * SAMPLE_RATE))


def _run_config(
  piece: PieceOptions, worker: WorkerOptions, archive: Path | None
) -> tuple[RunConfig, WorkerOptions, MusicOptions]:
  """Return the run's settings, its worker's, and the options for the archive to store. A resumed archive fills in all three."""
  if piece.identity_file and (piece.prompt or piece.ref_audio):
    raise BadInput("An identity already holds its caption and timbre. Leave out --identity, or the caption and --ref-audio.")
  identity = read_identity(piece.identity_file) if piece.identity_file else None
  asked = asked_music(identity.prompt if identity else piece.prompt, piece.score_name, piece.state, piece.role, piece.src_audio)

  resumed = resumed_prompt = None
  if take := take_to_resume(archive, asked, piece.resume):
    composer, choice = stored_model(take, worker.composer, worker.choice)
    worker = replace(worker, composer=composer, choice=choice)
    asked, score, resumed = resumption(take, asked, identity)
    resumed_prompt, score = score.opening.prompt, as_asked(take, asked, score)
  else:
    score = chosen_score(piece.prompt, identity, piece.score_name, piece.state, piece.role)
    asked = with_digest(asked, score)

  config = RunConfig(
    score=score,
    seed=secrets.randbelow(2**31) if piece.seed is None else piece.seed,
    total_samples=None if piece.seconds is None else max(1, round(piece.seconds * SAMPLE_RATE)),
    source=read_source(piece.src_audio) if piece.src_audio and not resumed else None,
    resumed=resumed,
    resumed_prompt=resumed_prompt,
    requests=last_requests(archive, asked) if archive else (),
    reference=read_reference(piece.ref_audio) if piece.ref_audio else None,
    identity=identity,
  )
  return config, worker, asked


def _on_schedule(config: RunConfig, piece: PieceOptions, paced: bool) -> RunConfig:
  """Open in the state that the score's schedule names, unless --state names another."""
  if not (schedule := config.score.schedule):
    return config
  config = replace(config, schedule_start_s=time.time() if paced else None)
  if piece.state is not None:
    return config
  before = config.score.opening
  opening, _ = config.score.state(schedule.at(config.start_unix_s).state)
  role = opening.role if piece.role is None else before.role
  opening = replace(opening, role=role, adapter=before.adapter, adapter_scale=before.adapter_scale)
  return replace(config, score=replace(config.score, opening=opening))


def _with_warm_up(setup: SessionSetup, config: RunConfig, openings: OpeningCache) -> SessionSetup:
  """Choose what plays while the worker warms up. A run that opens with banked music needs nothing."""
  clips = setup.bank.clips(config.score.opening) if setup.bank else []
  warm_up = None
  if setup.destination.paced and (config.goes_on or not clips):
    banked = setup.bank.read(clips[config.seed % len(clips)]) if setup.bank and clips and not setup.warm_up else None
    warm_up = setup.warm_up or (as_warm_up(banked.pcm) if banked else openings.find())
  return replace(setup, warm_up=warm_up, listeners=(*setup.listeners, openings))


def _report(status: Status, as_json: bool, stopped: bool) -> None:
  """Say how the run went, and raise Failure if it went badly.

  Loops are no failure of a run that was `stopped`, or a service manager would start it again.
  """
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
