"""Starts the renderer process, carries messages to and from it, and fails the run if it stops answering."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from ace_tiny.errors import Failure
from ace_tiny.system.child_process import START_PATIENCE, ChildProcess
from ace_tiny.system.clock import awake_s
from ace_tiny.units import SAMPLE_RATE
from composer.protocol.renderer import Controls, Duck, FromRenderer, Position, ToRenderer
from composer.protocol.sockets import IPC, Peer, wait
from composer.protocol.wire import Refused
from composer.renderer.spec import Destination, RendererSpec

MAX_SILENCE_S = 30.0
FADE_WITHIN_S = 15.0  # An output that takes no sound cannot fade. A disk that is catching up gets this long for each write.


@dataclass
class RendererLink:
  """The daemon's end of its link to the renderer. Unlike a worker, a renderer is never replaced."""

  position: Position = field(default_factory=Position)  # the last that it sent
  ducked_until_s: float = 0.0  # on the output's clock
  _fading_since_s: float | None = None

  def start(
    self,
    stack: contextlib.ExitStack,
    folder: str,
    destination: Destination,
    total_samples: int | None,
    warm_up: Path | bytes | None,
  ) -> None:
    """Run the renderer until `stack` closes, with its socket in `folder`. `warm_up` is an audio file, or its content."""
    self._warm_up_copy = Path(folder, "warm-up")
    spec = RendererSpec(
      address=f"{IPC}{folder}/renderer",
      destination=destination,
      total_samples=total_samples,
      warm_up=self._as_file(warm_up) if warm_up and destination.paced else None,
    )
    self.peer = Peer(spec.address, FromRenderer)  # first, so that the child finds any port file that this writes
    stack.callback(self.peer.close, 0)
    self._process = ChildProcess("composer.renderer", spec, keeps_stdout=True, outlives_parent=True)
    stack.callback(self._process.end, grace_s=5.0)
    self._heard_s = awake_s() + (START_PATIENCE - 1) * MAX_SILENCE_S
    self.send(Controls())  # It answers whoever spoke last.

  def send(self, message: ToRenderer) -> None:
    if isinstance(message, Duck):
      self.ducked_until_s = self.position.played / SAMPLE_RATE + message.duration_s
    if not self.peer.send(message, within_s=MAX_SILENCE_S):
      raise Failure("The renderer takes no more messages. Start `play` again.")

  def receive(self, *, fading: bool) -> None:
    """Bring `position` up to date. Raise Failure if the renderer is gone or silent, or never finishes a fade."""
    exited = self._process.exit_code is not None
    now_s = awake_s()
    messages = list(self.peer.receive())
    for message in messages:
      if isinstance(message, Refused):
        raise Failure(f"The renderer refused a message. {message.message}")
      if not self.position.played:  # The renderer has read it, and a daemon that is killed could not remove it.
        self._warm_up_copy.unlink(missing_ok=True)
      if message.backlog < self.position.backlog:
        self._fading_since_s = None
      self.position = message
      self._heard_s = now_s

    if exited and not messages and not wait([self.peer.socket], 1.0):
      raise Failure(f"The renderer ended with code {self._process.exit_code}, so the sound stopped. Start `play` again.")
    if now_s - self._heard_s > MAX_SILENCE_S:
      raise Failure(f"The renderer has not answered for {MAX_SILENCE_S:g} s. Start `play` again.")
    if fading:
      self._fading_since_s = self._fading_since_s or now_s
      if now_s - self._fading_since_s > FADE_WITHIN_S:
        raise Failure("The output takes no more sound, so the music could not fade. Check what reads it.")

  def _as_file(self, warm_up: Path | bytes) -> str | None:
    if isinstance(warm_up, Path):
      return str(warm_up)
    with contextlib.suppress(OSError):  # The music needs no warm-up sound.
      self._warm_up_copy.write_bytes(warm_up)
      return str(self._warm_up_copy)
    return None
