"""What `play` and `replay` share: their score, their worker, and a run that ends well on a signal."""

import signal
from dataclasses import replace
from pathlib import Path

import click

from ace_tiny.cli.options import Command, Finite, with_options
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.backends.base import BackendSpec
from composer.backends.identity import Identity
from composer.cli.options import composer_option
from composer.cli.terminal import LiveLine
from composer.daemon.clocks import ASSUMED_RTF
from composer.daemon.session import Session
from composer.daemon.supervisor import RemoteWorker
from composer.music.roles import ROLES
from composer.music.score import MusicTarget, Score, read_score
from composer.protocol.addresses import checked, read_key
from composer.protocol.control import Ask, Status
from composer.protocol.sockets import Server

assume_rtf_option = click.option(
  "--assume-rtf", type=Finite(0.001, 100), default=ASSUMED_RTF, help="The speed that an unpaced run models."
)


def worker_options(command: Command) -> Command:
  """Give the command `assume_rtf`, `composer` and `worker_address`."""
  worker = click.option("--worker", "worker_address", metavar="ADDR", help="Use a running `ace-tiny worker`, and its model.")
  return with_options(command, assume_rtf_option, composer_option, worker)


def chosen_score(
  prompt: Prompt | None, identity: Identity | None, name: str | None, state: str | None = None, role: str | None = None
) -> Score:
  prompt, roles = (identity.prompt, ROLES | identity.roles) if identity else (prompt, ROLES)
  if name is not None:
    score = read_score(name, prompt, roles)
  elif prompt:
    score = Score(MusicTarget(prompt), roles)
  else:
    raise BadInput('There is nothing to play. Give a caption, as in: ace-tiny play "warm synthwave, night drive"')
  wish = score.opening if state is None else score.state(state)[0]
  return replace(score, opening=wish if role is None else replace(wish, role=score.role(role)))


def chosen_worker(backend: BackendSpec, address: str | None, curve_key: Path | None) -> BackendSpec | RemoteWorker:
  if address is not None:
    if backend.choice.adapter:
      raise BadInput("--worker uses that worker's own model. Give --adapter to `ace-tiny worker`.")
    return RemoteWorker(checked(address, encrypted=curve_key is not None), read_key(curve_key) if curve_key else None)
  if curve_key:
    raise BadInput("--curve-key is for a worker that is already running. Give its address with --worker.")
  return backend


def fetch(worker: BackendSpec | RemoteWorker) -> str | None:
  """The fingerprint of its weights. A remote worker has yet to say which it has."""
  return worker.fetch() if isinstance(worker, BackendSpec) else None


def chosen_control(address: str | None) -> str | None:
  """It is bound for a moment, so that one that cannot be is refused before a long download."""
  if not address:
    return None
  with Server(checked(address), Ask) as server:
    return server.address


def run_session(session: Session) -> Status:
  for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
      signal.signal(number, lambda *_: session.interrupt())
  with LiveLine() as line:
    return session.run(line.show)
