"""Stands in for a socket file on Windows, where ZeroMQ has no ipc://.

The link goes over loopback, which every user can reach, so it has a CURVE key. A private file at the socket's path holds the port
and the key. Either end may come first and write it, since a daemon connects to a child that has yet to listen.
"""

import contextlib
import errno
import os
import secrets
import socket
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import psutil
import zmq

from ace_tiny.system.files import replacing
from ace_tiny.system.private_files import create_private, is_private
from ace_tiny.web.address import LOOPBACK

PORTS = range(20000, 32768)  # No system gives these to outgoing connections, so one that is free stays free for a while.
MAX_BYTES = 256


class PortFile(msgspec.Struct, frozen=True, kw_only=True):
  """Where a server listens, or is expected to."""

  version: Literal[1] = 1
  port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
  secret: Annotated[str, msgspec.Meta(min_length=40, max_length=40)]  # the key of both ends, in Z85
  pid: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)] = 0  # the server's, once it listens

  @property
  def address(self) -> str:
    return f"tcp://{LOOPBACK}:{self.port}"

  @property
  def has_server(self) -> bool:
    return bool(self.pid) and psutil.pid_exists(self.pid)


def read(path: Path) -> PortFile | None:
  """None if there is no file, or it is of another kind."""
  try:
    with path.open("rb") as file:
      return msgspec.json.decode(file.read(MAX_BYTES), type=PortFile)
  except (OSError, msgspec.DecodeError, UnicodeDecodeError):
    return None


def for_server(path: Path) -> PortFile:
  """The port and key on which a peer is waiting, or else new ones. `claim` them once the server listens.

  In a shared folder the file may be another user's, whose key would let them in.
  """
  with contextlib.suppress(FileNotFoundError):  # The peer may give up meanwhile.
    if (waiting := read(path)) and is_private(path) and _is_free(waiting.port):
      return waiting
  return _new()


def claim(path: Path, entry: PortFile) -> None:
  _write(path, msgspec.structs.replace(entry, pid=os.getpid()))


def for_peer(path: Path) -> PortFile:
  """The server's port and key, or else new ones that it will find there."""
  entry = read(path)
  if entry and (entry.has_server or not entry.pid):
    return entry
  if not entry and path.exists():
    raise FileExistsError(0, "it is not a socket")
  _write(path, entry := _new())  # A dead server's port may stay closed for minutes.
  return entry


def remove_unclaimed(path: Path) -> None:
  """Remove the file if no server has come."""
  if (entry := read(path)) and not entry.pid:
    with contextlib.suppress(OSError):
      path.unlink()


def _new() -> PortFile:
  port = next(port for port in iter(lambda: secrets.choice(PORTS), None) if _is_free(port))
  return PortFile(port=port, secret=zmq.curve_keypair()[1].decode())


def _is_free(port: int) -> bool:
  with socket.socket() as probe:
    try:
      probe.bind((LOOPBACK, port))
    except OSError as error:
      if isinstance(error, PermissionError) or error.errno == errno.EADDRINUSE:  # Windows reserves some ranges.
        return False
      raise
  return True


def _write(path: Path, entry: PortFile) -> None:
  with replacing(path) as scratch, create_private(scratch) as file:
    file.write(msgspec.json.encode(entry))
