"""Runs the renderer's two threads. The audio thread waits for nothing but the output; the main one keeps the socket."""

import contextlib
import signal
import threading
from pathlib import Path

import msgspec
import numpy as np

from ace_tiny.audio.files import read_blocks
from ace_tiny.audio.levels import Limiter
from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.child_process import watch_parent
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.protocol.renderer import Position, Release, Sound, ToRenderer
from composer.protocol.sockets import Peer, Server, Wakeup, is_socket, socket_file
from composer.protocol.wire import Refused
from composer.renderer.mixer import Mixer, mixdown
from composer.renderer.outputs import Outputs
from composer.renderer.spec import RendererSpec

REPORT_EVERY_S = 0.05
UNPACED_BLOCKS = 50  # at a time
MIN_WARM_UP_S, MAX_WARM_UP_S = 1, 120


def read_warm_up(path: Path) -> Floats:
  """Read the start of an audio file, to loop until the music is ready."""
  blocks = []
  samples = 0
  for block in read_blocks(path):
    blocks.append(block)
    samples += len(block)
    if samples >= MAX_WARM_UP_S * SAMPLE_RATE:
      break
  if samples < MIN_WARM_UP_S * SAMPLE_RATE:
    raise BadInput(f"{path} is too short to loop. Use at least {MIN_WARM_UP_S} s of sound.")
  return np.concatenate(blocks)[: MAX_WARM_UP_S * SAMPLE_RATE]


class RendererService:
  """Plays what the daemon sends, and reports its position. If the daemon dies, it plays out what is queued."""

  def __init__(self, spec: RendererSpec):
    self._spec = spec
    self._changed = threading.Condition()  # guards the mixer
    warm_up = read_warm_up(Path(spec.warm_up)) if spec.warm_up else None
    self._mixer = Mixer(spec.total_samples, warm_up, paced=spec.destination.paced)
    self._outputs: Outputs | None = None
    self._wakeup = Wakeup()
    self._ended = self._terminated = self._orphaned = False
    self._error: str | None = None

  def run(self) -> None:
    """Serve the daemon until the audio has ended."""
    signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
    watch_parent(on_gone=lambda: setattr(self, "_orphaned", True))
    with Server(self._spec.address, ToRenderer) as server:
      threading.Thread(target=self._audio_thread, daemon=True).start()
      self._serve(server)

  def _serve(self, server: Server) -> None:
    daemon = None
    orphaned = ended = False
    while not (ended and (daemon or orphaned)):
      ended = self._ended  # read first, so that the last position is complete
      self._wakeup.wait([server.socket], REPORT_EVERY_S)

      with self._changed:
        for daemon, message in server.receive():  # noqa: B007 (it answers whoever spoke last)
          self._mixer.take(message)
        if self._terminated:
          self._terminated = False
          self._mixer.take(Release(0.5))
        if self._orphaned and not orphaned:
          orphaned = True
          self._mixer.play_out()
        position = self._position(ended)
        self._changed.notify()
      if daemon:
        server.send(daemon, position)

    if orphaned and (path := socket_file(server.address)):
      _remove_run_folder(path.parent)

  def _position(self, ended: bool) -> Position:
    position = msgspec.structs.replace(self._mixer.position(), ended=ended, error=self._error)
    return self._outputs.report(position) if self._outputs else position

  def _audio_thread(self) -> None:
    try:
      with contextlib.ExitStack() as stack:
        self._render(stack)
    except BrokenPipeError:  # A reader that closes the pipe has heard enough.
      pass
    except (Failure, OSError) as error:
      self._error = str(error)
    except Exception as error:
      self._error = f"The renderer failed: {error!r}."
      raise
    finally:
      self._ended = True
      self._wakeup.set()

  def _render(self, stack: contextlib.ExitStack) -> None:
    destination = self._spec.destination
    outputs = self._outputs = Outputs(destination, stack)
    tap = stack.enter_context(Peer(destination.tap, Refused)) if destination.tap else None
    limiter = Limiter()
    while blocks := self._next_blocks():
      outputs.write_stems(blocks)
      pcm = limiter.process(np.concatenate([mixdown(block) for block in blocks]))
      if tap:
        tap.send(Sound(pcm, self._mixer.position().head))
      outputs.write(pcm)
    outputs.flush_stems()
    outputs.write(limiter.flush())

  def _next_blocks(self) -> list[Floats]:
    """Wait until blocks are due, and mix them. There are none at the end."""
    blocks: list[Floats] = []
    with self._changed:
      self._changed.wait_for(lambda: self._mixer.is_due or self._mixer.ended)
      while self._mixer.is_due and len(blocks) < (1 if self._spec.destination.paced else UNPACED_BLOCKS):
        blocks.append(self._mixer.stems())
    if not self._spec.destination.paced:
      self._wakeup.set()
    return blocks


def _remove_run_folder(folder: Path) -> None:
  """Clear away the run's sockets, as the daemon would have done."""
  with contextlib.suppress(OSError):
    for path in filter(is_socket, folder.iterdir()):
      path.unlink(missing_ok=True)
    folder.rmdir()
