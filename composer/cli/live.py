"""`play`'s options for listening and steering over the network."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import click

from ace_tiny.cli.options import Command
from ace_tiny.errors import BadInput
from ace_tiny.web.address import LOOPBACK, PORT, ListenAddress, host_option, token_option
from composer.daemon.run_config import RunConfig
from composer.daemon.session import SessionSetup


@dataclass(frozen=True)
class LiveOptions:
  http: ListenAddress | None = None
  osc_port: int | None = None

  @property
  def wanted(self) -> bool:
    return self != LiveOptions()

  def join(self, stack: contextlib.ExitStack, brief: RunConfig, setup: SessionSetup) -> SessionSetup:
    """Open the ports until `stack` closes, and return a setup that feeds them."""
    if not self.wanted:
      return setup
    from composer.live.service import LiveServer  # Late, so that other runs do not wait for aiohttp.

    return stack.enter_context(LiveServer(brief.score, self.http, self.osc_port)).fed_by(setup)


def live_options(command: Command) -> Command:
  """Give the command a `live: LiveOptions`."""

  @click.option("--http", type=PORT, metavar="PORT", help="Serve a page, a stream and steering, in place of the speaker.")
  @host_option
  @token_option
  @click.option("--osc", type=PORT, metavar="PORT", help="Take OSC messages on this UDP port of loopback.")
  @functools.wraps(command)
  def with_live(*args: Any, http: int | None, host: str, token: str | None, osc: int | None, **options: Any) -> Any:
    if http is None and host != LOOPBACK:
      raise BadInput("--host is the address for --http. Add --http PORT, or leave it out.")
    return command(*args, live=LiveOptions(None if http is None else ListenAddress(http, host, token), osc), **options)

  return with_live
