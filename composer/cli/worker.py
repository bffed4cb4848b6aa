"""`worker`: runs a worker that outlives any one `play`, on this machine or another."""

import contextlib
from pathlib import Path

import click

from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.options import model_options
from ace_tiny.prompt import Prompt
from ace_tiny.system.signals import interrupt_on_stop
from composer.backends.base import BackendSpec
from composer.cli.options import adapters_option, composer_option, curve_key_option, yield_to_option
from composer.protocol.sockets import Server, parse_address, read_key
from composer.protocol.worker import Hello, ToWorker
from composer.worker.service import Deadlines, WorkerService

WARM_UP_PROMPT = Prompt("warm synthwave, night drive, verse, steady groove, medium energy")


@click.command()
@click.option("--bind", required=True, metavar="ADDR", help="A socket path, or tcp://HOST:PORT.")
@composer_option
@curve_key_option
@adapters_option
@yield_to_option
@model_options()
def worker(
  bind: str, composer: str, curve_key: Path | None, adapters: str | None, yield_to: str | None, choice: ModelChoice
) -> None:
  """Keep the model warm, for `play --worker ADDR`."""
  address = parse_address(bind, encrypted=curve_key is not None)
  backend = BackendSpec.of(choice, composer, adapters=adapters)
  interrupt_on_stop()
  with Server(address, ToWorker, read_key(curve_key, make=True) if curve_key else None) as server:
    backend.fetch()
    with contextlib.suppress(KeyboardInterrupt):
      WorkerService(server, backend.load, Deadlines(), yield_to).run(warm_up=Hello(prompt=WARM_UP_PROMPT, paced=True))
