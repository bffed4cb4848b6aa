"""The host, port and token of a server, and their flags. They are checked before anything loads, with no server library."""

import ipaddress
import re
from dataclasses import dataclass, field

import click

from ace_tiny.errors import BadInput

LOOPBACK = "127.0.0.1"
TOKEN_VARIABLE = "ACE_TINY_TOKEN"
TOKEN = re.compile(r"[\w.~-]{16,256}", re.ASCII)  # It needs no escaping in a URL or a header.
PORT = click.IntRange(0, 65535)

host_option = click.option("--host", default=LOOPBACK, help="The address to listen on. Beyond loopback it needs --token.")
token_option = click.option("--token", envvar=TOKEN_VARIABLE, show_envvar=True, help="A secret that each request must bring.")


@dataclass(frozen=True)
class ListenAddress:
  """A port and a host to listen on, and the token that clients must bring. Beyond loopback a token is required."""

  port: int  # 0 takes any that is free
  host: str = LOOPBACK
  token: str | None = field(default=None, repr=False)

  def __post_init__(self) -> None:
    make_one = "Make one with: python -c 'import secrets; print(secrets.token_urlsafe())'"
    if self.token is None and not is_loopback(self.host):
      raise BadInput(f"--host {self.host} is beyond loopback, so it needs --token or {TOKEN_VARIABLE}. {make_one}")
    if self.token is not None and not TOKEN.fullmatch(self.token):
      raise BadInput(f"The token must be 16 to 256 letters, digits, or any of . _ ~ -. {make_one}")


def is_loopback(host: str) -> bool:
  try:
    return ipaddress.ip_address(host.strip("[]")).is_loopback
  except ValueError:
    return host.lower() == "localhost"
