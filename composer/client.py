"""The client of a running `ace-tiny play`, for Python programs and the command line."""

import glob
import time
from collections.abc import Callable
from typing import Any

from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.clock import awake_s
from composer.drive.schema import Reading
from composer.protocol.control import (
  MAX_COMMAND_BYTES,
  Answer,
  Ask,
  Coming,
  Command,
  Reply,
  Sense,
  Status,
  Steer,
  Steered,
  SteerTiming,
  Stop,
  Stopping,
  find_reply,
)
from composer.protocol.sockets import IPC, Peer, control_address, is_served, socket_file, wait
from composer.protocol.wire import encode

DEFAULT_TIMEOUT_S = 30.0  # for a daemon that is there
PROBE_EVERY_S = 5.0  # to see whether it still is

WAIT_POLL_EVERY_S = 0.05


class Client:
  """A client of the daemon's control socket.

  Each call stands alone, so a client may be shared between threads, and outlives a restart of the daemon.

  A command that is refused raises BadInput, and a daemon that is not there raises Failure.
  """

  def __init__(self, address: str | None = None, *, timeout_s: float = 5.0):
    self._address, self._timeout_s = control_address(address), timeout_s

  def steer(
    self,
    *,
    caption: str | None = None,
    role: str | None = None,
    bpm: int | None = None,
    key: str | None = None,
    state: str | None = None,
    event: str | None = None,
    gain_db: float | None = None,
    lowpass_hz: float | None = None,
    duck_s: float | None = None,
    at: SteerTiming | None = None,
    weight: float | None = None,
    intensity: float | None = None,
    adapter: str | None = None,
    adapter_scale: float | None = None,
    over_s: float | None = None,
    queue: bool | None = None,
    hold_s: float | None = None,
  ) -> Steered:
    """Changes the music or the mix. What is left out stays as it is: see docs/how-to/steer.md."""
    steer = Steer(
      caption=caption,
      role=role,
      bpm=bpm,
      key=key,
      state=state,
      event=event,
      gain_db=gain_db,
      lowpass_hz=lowpass_hz,
      duck_s=duck_s,
      at=at,
      weight=weight,
      intensity=intensity,
      adapter=adapter,
      adapter_scale=adapter_scale,
      over_s=over_s,
      queue=queue,
      hold_s=hold_s,
    )
    return self._call(steer, Steered)

  def wait(self, on_coming: Callable[[Coming], None] | None = None) -> Status:
    """Waits until no change of the music is pending. Meanwhile `on_coming` is told the latest estimate of its time."""
    while (status := self.status()).coming:
      if on_coming:
        on_coming(status.coming)
      time.sleep(WAIT_POLL_EVERY_S)
    return status

  def drive(self, **fields: Any) -> None:
    """Sends one reading of a live drive, with the fields in docs/reference/drive-logs.md."""
    try:
      reading = Reading(**fields)
    except TypeError as error:
      raise BadInput(f"{error}. The fields of a reading are in docs/reference/drive-logs.md.") from error
    self._call(Sense(reading), Steered)

  def pause(self) -> Steered:
    return self._call(Steer(paused=True), Steered)

  def resume(self) -> Steered:
    return self._call(Steer(paused=False), Steered)

  def status(self) -> Status:
    return self._call(Ask(), Status)

  def stop(self, *, outro: bool = True) -> Stopping:
    """Ends the run, with an outro unless `outro` is False."""
    return self._call(Stop(outro), Stopping)

  def _call(self, command: Command, kind: type[Answer]) -> Answer:
    return call(self._address, command, kind, self._timeout_s)


def call(address: str, command: Command, kind: type[Answer], timeout_s: float = DEFAULT_TIMEOUT_S) -> Answer:
  """Sends one command on a link of its own, and waits for the reply."""
  try:
    if len(encode(command)[1]) > MAX_COMMAND_BYTES:
      raise BadInput(f"The command is over {MAX_COMMAND_BYTES >> 20} MB. Shorten it.")
  except UnicodeEncodeError as error:
    raise BadInput("The command is not valid UTF-8. Set the terminal's encoding to UTF-8.") from error

  if socket_file(address) and not is_served(address):
    raise _no_daemon(address)

  link = Peer(address, Reply)
  deadline_s = awake_s() + timeout_s
  try:
    link.send(command)
    while True:
      readable = wait([link.socket], min(PROBE_EVERY_S, max(0.0, deadline_s - awake_s())))
      if (answer := find_reply(link.receive(), kind)) is not None:
        return answer
      if not readable and not is_served(address):
        raise _no_daemon(address)
      if awake_s() >= deadline_s:
        raise Failure(
          f"The daemon at {address} is there, but has not replied in {timeout_s:g} s, and may yet obey. "
          "Resume it if it is suspended, or close programs that load the machine."
        )
  finally:
    link.close(0)


def _no_daemon(address: str) -> Failure:
  """A `play` that found the address taken has one beside it, and may have outlived the first."""
  path = socket_file(address)
  beside = sorted(path.parent.glob(f"{glob.escape(path.name)}-[0-9]*")) if path else []
  if others := [f"--control {each}" for each in beside if not each.suffix and is_served(f"{IPC}{each}")]:
    return Failure(f"No daemon answers at {address}. To reach a `play` that started later, give {' or '.join(others)}")
  return Failure(f"No daemon answers at {address}. Start `ace-tiny play`, or give the same --control as it has.")
