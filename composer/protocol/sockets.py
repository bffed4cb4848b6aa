"""ZeroMQ sockets that send and receive messages, with their addresses and CURVE keys.

A socket may be in a folder that only the user can open, on loopback, or anywhere behind a CURVE key. Every wait has a deadline,
and every queue a bound. Where ZeroMQ has no ipc://, a port file stands in for the socket file.
"""

import contextlib
import errno
import logging
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import zmq
from zmq.utils import z85

from ace_tiny.errors import BadInput
from ace_tiny.system.private_files import create_private, private_folder
from ace_tiny.web.address import is_loopback
from composer.protocol import port_files
from composer.protocol.wire import Malformed, Message, Refused, decode, encode

MAX_FRAME_BYTES = 128 << 20  # ZeroMQ drops a peer that sends more, before reading it.
QUEUE_MESSAGES = 256
BATCH_MESSAGES = 64  # A flood on one socket must not starve the others.
LINGER_MS = 500

log = logging.getLogger(__name__)

IPC, TCP = "ipc://", "tcp://"
HAS_SOCKET_FILES = sys.platform != "win32"


@dataclass(frozen=True)
class CurveKey:
  """A key pair, held at both ends, which encrypts a worker's link and admits only those who have it."""

  public: bytes
  secret: bytes = field(repr=False)

  @classmethod
  def of(cls, secret: bytes) -> Self:
    return cls(zmq.curve_public(secret), secret)


def _admit_only(key: CurveKey, context: zmq.Context[Any]) -> None:
  """Answer ZeroMQ's questions about each client (RFC 27) until the context ends. pyzmq's authenticator fails on Windows."""
  handler = context.socket(zmq.REP)
  handler.linger = 0
  handler.bind("inproc://zeromq.zap.01")

  def answer() -> None:
    with handler, contextlib.suppress(zmq.ContextTerminated):
      while True:
        version, request, _, _, _, mechanism, *credentials = handler.recv_multipart()
        is_known = mechanism == b"CURVE" and credentials == [z85.decode(key.public)]
        handler.send_multipart([version, request, b"200" if is_known else b"400", b"", b"", b""])

  threading.Thread(target=answer, name="authenticator", daemon=True).start()


def read_key(path: Path, *, make: bool = False) -> CurveKey:
  """Reads a key file. With `make`, it first creates one that is missing."""
  try:
    if make and not path.exists():
      with create_private(path) as file:
        file.write(zmq.curve_keypair()[1] + b"\n")
    with path.open("rb") as file:
      secret = file.read(64).strip()
    return CurveKey.of(secret)
  except OSError as error:
    raise BadInput(f"Cannot use the key {path}: {error.strerror}. Copy the file that `worker --curve-key` made.") from error
  except (ValueError, zmq.ZMQError) as error:
    raise BadInput(f"{path} does not hold a CURVE key. Copy the file that `worker --curve-key` made.") from error


def runtime_folder() -> Path:
  """The user's private folder for sockets."""
  return private_folder(Path(os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()), "XDG_RUNTIME_DIR")


def control_address(given: str | None = None) -> str:
  """The address of the daemon's control socket: the given one, or the default."""
  return parse_address(given) if given else f"{IPC}{runtime_folder() / 'control'}"


def parse_address(address: str, *, encrypted: bool = False) -> str:
  """Validates an address, and returns it as ZeroMQ spells it. A bare path is taken as ipc://."""
  if address.startswith(TCP):
    host, _, port = address.removeprefix(TCP).rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
      raise BadInput(f"{address} lacks a host or a port. Write it as tcp://127.0.0.1:5555.")
    host = "127.0.0.1" if host.lower() == "localhost" else host
    if not encrypted and not is_loopback(host):
      raise BadInput(f"{address} is beyond loopback. Use 127.0.0.1 and an SSH tunnel or, for a worker, --curve-key.")
    return f"{TCP}{host}:{int(port)}"

  name = address.removeprefix(IPC)
  if not name or (name == address and ":" in name.removeprefix(Path(name).drive)):
    raise BadInput(f"{address!r} is not an address. Write a path, ipc://PATH or tcp://127.0.0.1:PORT.")
  path = Path(name).absolute()
  if HAS_SOCKET_FILES and len(os.fsencode(path)) > zmq.IPC_PATH_MAX_LEN:
    raise BadInput(f"The socket path {path} is longer than {zmq.IPC_PATH_MAX_LEN} bytes. Name a shorter one.")
  return f"{IPC}{path}"


def socket_file(address: str) -> Path | None:
  return Path(address.removeprefix(IPC)) if address.startswith(IPC) else None


def is_socket(path: Path) -> bool:
  return path.is_socket() if HAS_SOCKET_FILES else port_files.read(path) is not None


def is_served(address: str) -> bool:
  """Whether a server listens there. ZeroMQ cannot tell: it waits for an absent one, and takes over a present one's file."""
  path = socket_file(address)
  if path and not HAS_SOCKET_FILES:
    entry = port_files.read(path)
    return entry is not None and entry.has_server and is_served(entry.address)
  host, _, port = address.removeprefix(TCP).rpartition(":")
  with socket.socket(socket.AddressFamily["AF_UNIX" if path else "AF_INET6" if "[" in host else "AF_INET"]) as probe:
    probe.settimeout(1)
    # A server that is suspended accepts nobody, so in the end its backlog is full.
    return probe.connect_ex(str(path) if path else (host.strip("[]"), int(port))) in (0, errno.EAGAIN)


class AddressInUse(BadInput):
  """Another process already listens at the address."""


class _Endpoint:
  """What both ends of a link share. `expected` is the union of the message types that this end receives."""

  def __init__(self, kind: int, address: str, expected: Any, key: CurveKey | None, max_bytes: int):
    self.address, self._expected = address, expected
    self._context = zmq.Context()
    self.socket = self._context.socket(kind)
    self.socket.hwm = QUEUE_MESSAGES
    self.socket.maxmsgsize = max_bytes
    self.socket.reconnect_ivl = 20
    self.socket.ipv6 = "[" in address
    if key:
      self.socket.curve_publickey, self.socket.curve_secretkey = key.public, key.secret

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *raised: object) -> None:
    self.close()

  def close(self, linger_ms: int = LINGER_MS) -> None:
    self._context.destroy(linger_ms)

  def _pending_frames(self) -> Iterator[list[bytes]]:
    with contextlib.suppress(zmq.Again):
      for _ in range(BATCH_MESSAGES):
        yield self.socket.recv_multipart(zmq.NOBLOCK)


class Server(_Endpoint):
  """The listening end of a link, a ROUTER socket. It answers what it cannot read with `Refused`."""

  def __init__(self, address: str, expected: Any, key: CurveKey | None = None, max_bytes: int = MAX_FRAME_BYTES):
    self._file = socket_file(address)
    if self._file and self._file.exists() and not is_socket(self._file):
      raise BadInput(f"{self._file} exists and is not a socket. Name another address.")
    if self._file and is_served(address):
      raise AddressInUse(f"Another process is listening at {address}. Stop it, or name another address.")

    entry = port_files.for_server(self._file) if self._file and not HAS_SOCKET_FILES else None
    key = CurveKey.of(entry.secret.encode()) if entry else key
    super().__init__(zmq.ROUTER, address, expected, key, max_bytes)
    self.socket.router_handover = True
    if key:
      _admit_only(key, self._context)
      self.socket.curve_server = True
    try:
      self.socket.bind(entry.address if entry else address)
      if self._file and entry:
        port_files.claim(self._file, entry)
      elif self._file:
        self._file.chmod(0o600)
    except (zmq.ZMQError, OSError) as error:
      self.close()
      raise BadInput(f"Cannot listen at {address}: {_cause(error)}. Name another address.") from error

  def receive(self) -> Iterator[tuple[bytes, Any]]:
    """Yields the messages that have arrived, each with its sender, without waiting."""
    for peer, *frames in self._pending_frames():
      try:
        yield peer, decode(frames, self._expected)
      except Malformed as error:
        self.send(peer, Refused(str(error)))

  def send(self, peer: bytes, message: Message) -> None:
    """Sends without waiting. A peer that is gone, or does not read, loses the message."""
    self.socket.send_multipart([peer, *encode(message)])

  def close(self, linger_ms: int = LINGER_MS) -> None:
    self.socket.close(linger_ms)
    self._context.term()  # An authenticator closes its own socket.
    if self._file and is_socket(self._file):
      with contextlib.suppress(FileNotFoundError, PermissionError):  # On Windows a peer may be reading it.
        self._file.unlink()


class Peer(_Endpoint):
  """The connecting end of a link, a DEALER socket. `name` makes it the same peer to the server after it reconnects."""

  def __init__(self, address: str, expected: Any, key: CurveKey | None = None, name: bytes | None = None):
    self._port_file = None if HAS_SOCKET_FILES else socket_file(address)
    try:
      entry = port_files.for_peer(self._port_file) if self._port_file else None
    except OSError as error:
      raise BadInput(f"Cannot connect to {address}: {_cause(error)}. Check the address.") from error
    key = CurveKey.of(entry.secret.encode()) if entry else key
    super().__init__(zmq.DEALER, address, expected, key, MAX_FRAME_BYTES)
    if key:
      self.socket.curve_serverkey = key.public
    if name:
      self.socket.routing_id = name
    try:
      self.socket.connect(entry.address if entry else address)
    except zmq.ZMQError as error:
      self.close()
      raise BadInput(f"Cannot connect to {address}: {_cause(error)}. Check the address.") from error

  def receive(self) -> Iterator[Any]:
    """Yields the messages that have arrived, without waiting."""
    for frames in self._pending_frames():
      try:
        yield decode(frames, self._expected)
      except Malformed as error:
        log.warning("Ignored a message from %s. %s", self.address, error)

  def send(self, message: Message, within_s: float = 0.0) -> bool:
    """Queues a message. Returns False if the queue stays full for `within_s`."""
    try:
      self.socket.sndtimeo = round(1000 * within_s)
      self.socket.send_multipart(encode(message))
    except zmq.Again:
      return False
    return True

  def close(self, linger_ms: int = LINGER_MS) -> None:
    super().close(linger_ms)
    if self._port_file:
      port_files.remove_unclaimed(self._port_file)


def _cause(error: zmq.ZMQError | OSError) -> str:
  return str(error.strerror) if isinstance(error, OSError) else zmq.strerror(error.errno or 0)


class Wakeup:
  """A pair of sockets with which one thread wakes another that waits on sockets. Windows could not wait on a pipe."""

  def __init__(self) -> None:
    self._reader, self._writer = socket.socketpair()
    self._writer.setblocking(False)
    if self._writer.family == socket.AF_INET:
      self._writer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

  def set(self) -> None:
    """Ends the current `wait`, or else the next one."""
    with contextlib.suppress(BlockingIOError):
      self._writer.send(b".")

  def wait(self, sources: list[Any], timeout_s: float) -> list[Any]:
    """Waits as the function `wait` does, but ends early once it is `set`."""
    readable = wait([*sources, self._reader.fileno()], timeout_s)
    if self._reader.fileno() in readable:
      self._reader.recv(4096)
    return readable

  def close(self) -> None:
    self._reader.close()
    self._writer.close()


def wait(sources: list[Any], timeout_s: float) -> list[Any]:
  """Waits for any of these ZeroMQ sockets and socket descriptors to be readable or closed, and returns those that are."""
  poller = zmq.Poller()
  for source in sources:
    poller.register(source, zmq.POLLIN)
  return [source for source, _ in poller.poll(round(1000 * timeout_s))]
