"""Where sockets may be: in a folder that only the user can open, on loopback, or anywhere behind a CURVE key.

One CURVE key, held at both ends, encrypts a worker's link and admits only those who have it.
"""

import errno
import os
import socket
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import zmq

from ace_tiny.errors import BadInput
from ace_tiny.system.files import private_folder
from ace_tiny.web.address import is_loopback


@dataclass(frozen=True)
class CurveKey:
  public: bytes
  secret: bytes = field(repr=False)

  def callback(self, domain: str, key: bytes) -> bool:
    """What pyzmq's authenticator asks of a provider of credentials."""
    return key == self.public


def read_key(path: Path, *, make: bool = False) -> CurveKey:
  try:
    if make and not path.exists():
      with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(zmq.curve_keypair()[1] + b"\n")
    with path.open("rb") as file:
      secret = file.read(64).strip()
    return CurveKey(zmq.curve_public(secret), secret)
  except OSError as error:
    raise BadInput(f"Cannot use the key {path}: {error.strerror}. Copy the file that `worker --curve-key` made.") from error
  except (ValueError, zmq.ZMQError) as error:
    raise BadInput(f"{path} does not hold a CURVE key. Copy the file that `worker --curve-key` made.") from error


IPC, TCP = "ipc://", "tcp://"


def runtime_folder() -> Path:
  return private_folder(Path(os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()), "XDG_RUNTIME_DIR")


def control_address(given: str | None = None) -> str:
  return checked(given) if given else f"{IPC}{runtime_folder() / 'control'}"


def checked(address: str, *, encrypted: bool = False) -> str:
  """The address as ZeroMQ spells it. A bare path is taken as ipc://."""
  if address.startswith(TCP):
    host, _, port = address.removeprefix(TCP).rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
      raise BadInput(f"{address} lacks a host or a port. Write it as tcp://127.0.0.1:5555.")
    host = "127.0.0.1" if host.lower() == "localhost" else host
    if not encrypted and not is_loopback(host):
      raise BadInput(f"{address} is beyond loopback. Use 127.0.0.1 and an SSH tunnel or, for a worker, --curve-key.")
    return f"{TCP}{host}:{int(port)}"
  name = address.removeprefix(IPC)
  if not name or (name == address and ":" in name):
    raise BadInput(f"{address!r} is not an address. Write a path, ipc://PATH or tcp://127.0.0.1:PORT.")
  path = Path(name).absolute()
  if len(os.fsencode(path)) > zmq.IPC_PATH_MAX_LEN:
    raise BadInput(f"The socket path {path} is longer than {zmq.IPC_PATH_MAX_LEN} bytes. Name a shorter one.")
  return f"{IPC}{path}"


def socket_file(address: str) -> Path | None:
  return Path(address.removeprefix(IPC)) if address.startswith(IPC) else None


def is_served(address: str) -> bool:
  """ZeroMQ cannot tell: it waits for an absent server, and takes over the file of a present one."""
  host, _, port = address.removeprefix(TCP).rpartition(":")
  path = socket_file(address)
  with socket.socket(socket.AF_UNIX if path else socket.AF_INET6 if "[" in host else socket.AF_INET) as probe:
    probe.settimeout(1)
    # A server that is suspended accepts nobody, so in the end its backlog is full.
    return probe.connect_ex(str(path) if path else (host.strip("[]"), int(port))) in (0, errno.EAGAIN)
