"""The groups of options that `play` and `replay` share, and how they become a score, a worker and a destination."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import click

from ace_tiny.audio.files import require_audio_output
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.options import Command, Finite, require_outputs, with_options
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.archive.schema import AUDIO
from composer.backends.base import BackendSpec
from composer.backends.identity_file import Identity
from composer.bank.store import Bank, bankable
from composer.cli.options import adapters_option, composer_option, curve_key_option, yield_to_option
from composer.daemon.clocks import ASSUMED_RTF
from composer.daemon.run_config import RunConfig
from composer.daemon.supervisor import RemoteWorker
from composer.music.roles import ROLES
from composer.music.score import MusicTarget, Score, read_score
from composer.protocol.control import Ask
from composer.protocol.sockets import Server, parse_address, read_key
from composer.renderer.outputs import STEMS
from composer.renderer.speaker import describe_speaker
from composer.renderer.spec import PIPE, Destination

assume_rtf_option = click.option(
  "--assume-rtf", type=Finite(0.001, 100), default=ASSUMED_RTF, help="The speed that an unpaced run models."
)


def grouped(**groups: Any) -> Callable[[Command], Command]:
  """Give the command one argument for each dataclass, in place of the options that its fields name.

  It goes under the decorators that declare those options.
  """

  def decorate(command: Command) -> Command:
    @functools.wraps(command)
    def with_groups(**options: Any) -> Any:
      for name, group in groups.items():
        options[name] = group(**{field.name: options.pop(field.name) for field in fields(group)})
      return command(**options)

    return with_groups

  return decorate


@dataclass(frozen=True)
class OutputOptions:
  """Where a run's sound and its report go."""

  out: str | None
  speaker: str | None
  realtime: bool
  stems: Path | None
  archive: Path | None
  as_json: bool

  def require_writable(self) -> None:
    """Refuse outputs that cannot be written, or that would overwrite an input or the archive's audio."""
    if self.out == PIPE and self.as_json:
      raise BadInput("--out - and --json both need stdout. Write the sound to a file, or leave out --json.")
    if self.out == PIPE and sys.stdout.isatty():
      raise BadInput("--out - would write raw sound to the terminal. Pipe it to a player, or name a file.")
    file = None if self.out is None or self.out == PIPE else Path(self.out)
    if file:
      require_audio_output(file)
    stem_files = [self.stems / name for name in STEMS] if self.stems and self.stems.exists() else []
    require_outputs(file, *stem_files, inputs=self.archive.glob(f"{AUDIO}/*") if self.archive else ())

  def destination(self, *, default_speaker: bool = False, paced: bool = False) -> Destination:
    """`default_speaker` plays aloud even without --speaker, and `paced` keeps real time even without --realtime."""
    return Destination(
      out=self.out,
      speaker=describe_speaker(self.speaker) if self.speaker or default_speaker else None,
      realtime=self.realtime or paced,
      stems=str(self.stems) if self.stems else None,
    )


@dataclass(frozen=True)
class WorkerOptions:
  """What composes a run's sections: a back end and its model, or a worker that is already running."""

  composer: str
  choice: ModelChoice
  assume_rtf: float
  worker_address: str | None
  curve_key: Path | None
  adapters: str | None = None
  yield_to: str | None = None

  def spec(self) -> BackendSpec | RemoteWorker:
    if self.worker_address is None:
      if self.curve_key:
        raise BadInput("--curve-key is for a worker that is already running. Give its address with --worker.")
      return BackendSpec.of(self.choice, self.composer, adapters=self.adapters, yield_to=self.yield_to)
    for flag, value in {"--adapter": self.choice.adapter, "--adapters": self.adapters, "--yield-to": self.yield_to}.items():
      if value:
        raise BadInput(f"--worker uses that worker's own model. Give {flag} to `ace-tiny worker`.")
    address = parse_address(self.worker_address, encrypted=self.curve_key is not None)
    return RemoteWorker(address, read_key(self.curve_key) if self.curve_key else None)


def worker_options(command: Command) -> Command:
  """Declare the flags of `WorkerOptions`, but for those of `model_options`."""
  worker = click.option("--worker", "worker_address", metavar="ADDR", help="Use a running `ace-tiny worker`, and its model.")
  return with_options(command, assume_rtf_option, composer_option, worker, curve_key_option, adapters_option, yield_to_option)


def fetch_weights(worker: BackendSpec | RemoteWorker) -> str | None:
  """Download the worker's weights if need be, and return their fingerprint. A remote worker has yet to say which it has."""
  return worker.fetch() if isinstance(worker, BackendSpec) else None


def chosen_bank(wanted: bool | None, config: RunConfig, fingerprint: str | None, *, by_default: bool) -> Bank | None:
  """The bank of a run's score and model. `wanted` is the flag, and None uses it `by_default` wherever it can be used."""
  refusal = None
  if not fingerprint:
    refusal = "it holds the music of a model on this machine. Leave out --bank, or --worker and --composer."
  elif not bankable(config.score.opening.prompt):
    refusal = "it plays in any order, which lyrics cannot. Leave out --bank, or the lyrics."
  elif config.source is not None:
    refusal = "its music does not go on from your recording. Leave out --bank, or --src-audio."
  if wanted and refusal:
    raise BadInput(f"This run cannot use a bank, since {refusal}")
  if refusal or not fingerprint or not (by_default if wanted is None else wanted):
    return None
  return Bank(config.score, fingerprint, config.identity.rows["timbre"] if config.identity else config.reference)


def chosen_score(
  prompt: Prompt | None, identity: Identity | None, name: str | None, state: str | None = None, role: str | None = None
) -> Score:
  """The score called `name`, or else one that holds only the prompt. It opens in `state`, with `role`."""
  prompt = identity.prompt if identity else prompt
  roles = ROLES | identity.roles if identity else ROLES
  if name is not None:
    score = read_score(name, prompt, roles)
  elif prompt:
    score = Score(MusicTarget(prompt), roles)
  else:
    raise BadInput('There is nothing to play. Give a caption, as in: ace-tiny play "warm synthwave, night drive"')
  opening = score.opening if state is None else score.state(state)[0]
  return replace(score, opening=opening if role is None else replace(opening, role=score.role(role)))


def chosen_control(address: str | None) -> str | None:
  """Bind the control address for a moment, so that one that cannot be bound is refused before a long download."""
  if not address:
    return None
  with Server(parse_address(address), Ask) as server:
    return server.address
