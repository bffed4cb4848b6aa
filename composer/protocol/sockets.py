"""The two ends of a link. Every wait has a deadline, and every queue a bound."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any, Self

import zmq
from zmq.auth.thread import ThreadAuthenticator

from ace_tiny.errors import BadInput
from composer.protocol.addresses import CurveKey, is_served, socket_file
from composer.protocol.wire import Malformed, Message, Refused, decode, encode

MAX_FRAME_BYTES = 128 << 20  # ZeroMQ drops a peer that sends more, before reading it.
QUEUE_MESSAGES = 256
BATCH_MESSAGES = 64  # A flood on one socket must not starve the others.
LINGER_MS = 500

log = logging.getLogger(__name__)


class AddressInUse(BadInput):
  pass


class _End:
  def __init__(self, kind: int, address: str, expected: Any, key: CurveKey | None, max_bytes: int):
    self.address, self._expected = address, expected
    self._context = zmq.Context()
    self.socket = self._context.socket(kind)
    self.socket.hwm, self.socket.maxmsgsize, self.socket.reconnect_ivl = QUEUE_MESSAGES, max_bytes, 20
    self.socket.ipv6 = "[" in address
    if key:
      self.socket.curve_publickey, self.socket.curve_secretkey = key.public, key.secret

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *raised: object) -> None:
    self.close()

  def close(self, linger_ms: int = LINGER_MS) -> None:
    self._context.destroy(linger_ms)

  def _arrived(self) -> Iterator[list[bytes]]:
    with contextlib.suppress(zmq.Again):
      for _ in range(BATCH_MESSAGES):
        yield self.socket.recv_multipart(zmq.NOBLOCK)


class Server(_End):
  """A ROUTER. It answers what it cannot read with `Refused`."""

  def __init__(self, address: str, expected: Any, key: CurveKey | None = None, max_bytes: int = MAX_FRAME_BYTES):
    self._file, self._guard = socket_file(address), None
    if self._file and self._file.exists() and not self._file.is_socket():
      raise BadInput(f"{self._file} exists and is not a socket. Name another address.")
    if self._file and is_served(address):
      raise AddressInUse(f"Another process is listening at {address}. Stop it, or name another address.")
    super().__init__(zmq.ROUTER, address, expected, key, max_bytes)
    self.socket.router_handover = True
    if key:
      self._guard = ThreadAuthenticator(self._context)
      self._guard.start()
      self._guard.configure_curve_callback(credentials_provider=key)
      self.socket.curve_server = True
    try:
      self.socket.bind(address)
    except zmq.ZMQError as error:
      self.close()
      raise BadInput(f"Cannot listen at {address}: {zmq.strerror(error.errno or 0)}. Name another address.") from error
    if self._file:
      self._file.chmod(0o600)

  def receive(self) -> Iterator[tuple[bytes, Any]]:
    for peer, *frames in self._arrived():
      try:
        yield peer, decode(frames, self._expected)
      except Malformed as error:
        self.send(peer, Refused(str(error)))

  def send(self, peer: bytes, message: Message) -> None:
    """A peer that is gone, or does not read, loses the message."""
    self.socket.send_multipart([peer, *encode(message)])

  def close(self, linger_ms: int = LINGER_MS) -> None:
    if self._guard:
      self._guard.stop()
    super().close(linger_ms)
    if self._file and self._file.is_socket():
      self._file.unlink(missing_ok=True)


class Peer(_End):
  """A DEALER. `name` makes it the same peer to the server after it reconnects."""

  def __init__(self, address: str, expected: Any, key: CurveKey | None = None, name: bytes | None = None):
    super().__init__(zmq.DEALER, address, expected, key, MAX_FRAME_BYTES)
    if key:
      self.socket.curve_serverkey = key.public
    if name:
      self.socket.routing_id = name
    try:
      self.socket.connect(address)
    except zmq.ZMQError as error:
      self.close()
      raise BadInput(f"Cannot connect to {address}: {zmq.strerror(error.errno or 0)}. Check the address.") from error

  def receive(self) -> Iterator[Any]:
    for frames in self._arrived():
      try:
        yield decode(frames, self._expected)
      except Malformed as error:
        log.warning("Ignored a message from %s. %s", self.address, error)

  def send(self, message: Message, within_s: float = 0.0) -> bool:
    """False if the queue stays full."""
    try:
      self.socket.sndtimeo = round(1000 * within_s)
      self.socket.send_multipart(encode(message))
    except zmq.Again:
      return False
    return True


class Wakeup:
  """Wakes a thread that waits on sockets, from another thread."""

  def __init__(self) -> None:
    self.descriptor, self._clapper = os.pipe()
    os.set_blocking(self._clapper, False)

  def ring(self) -> None:
    with contextlib.suppress(BlockingIOError):
      os.write(self._clapper, b".")

  def hush(self) -> None:
    os.read(self.descriptor, 4096)

  def close(self) -> None:
    os.close(self.descriptor)
    os.close(self._clapper)


def wait(sources: list[Any], timeout_s: float) -> list[Any]:
  """Those of the sockets and file descriptors that are readable or closed."""
  poller = zmq.Poller()
  for source in sources:
    poller.register(source, zmq.POLLIN)
  return [source for source, _ in poller.poll(round(1000 * timeout_s))]
