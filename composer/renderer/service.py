"""The renderer's two threads. One mixes and writes, and waits for nothing but the output; the other keeps the socket."""

import contextlib
import logging
import math
import signal
import threading
from pathlib import Path

import msgspec
import numpy as np

from ace_tiny.audio.files import read_blocks
from ace_tiny.audio.levels import Limiter
from ace_tiny.audio.recording import RecordingWriter
from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.child_process import LIFELINE
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.protocol.addresses import socket_file
from composer.protocol.renderer import Advance, Position, Release, Sound, ToRenderer
from composer.protocol.sockets import Peer, Server, Wakeup, wait
from composer.protocol.wire import Refused
from composer.renderer.mixer import Mixer, mixed
from composer.renderer.outputs import Outputs, Stems
from composer.renderer.spec import RendererSpec

REPORT_EVERY_S = 0.05
UNPACED_BLOCKS = 50  # at a time
WARM_UP_RANGE_S = (1, 120)

log = logging.getLogger(__name__)


def read_warm_up(path: Path) -> Floats:
  least, most = (limit_s * SAMPLE_RATE for limit_s in WARM_UP_RANGE_S)
  blocks, samples = [], 0
  for block in read_blocks(path):
    blocks.append(block)
    if (samples := samples + len(block)) >= most:
      break
  if samples < least:
    raise BadInput(f"{path} is too short to loop. Use at least {WARM_UP_RANGE_S[0]} s of sound.")
  return np.concatenate(blocks)[:most]


def _clear_sockets(folder: Path) -> None:
  """What the daemon would have done with the run's folder."""
  with contextlib.suppress(OSError):
    for path in filter(Path.is_socket, folder.iterdir()):
      path.unlink(missing_ok=True)
    folder.rmdir()


class RendererService:
  def __init__(self, spec: RendererSpec):
    self._spec, self._paced = spec, spec.destination.paced
    self._mixer = Mixer(spec.total_samples, read_warm_up(Path(spec.warm_up)) if spec.warm_up else None)
    self._changed = threading.Condition()  # guards the mixer and the next line
    self._until_sample = math.inf if self._paced else 0
    self._outputs: Outputs | None = None
    self._recordings: list[RecordingWriter] = []
    self._bell = Wakeup()
    self._ended = self._terminated = False
    self._error: str | None = None

  def run(self, server: Server) -> None:
    signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
    threading.Thread(target=self._sound, daemon=True).start()
    daemon, orphaned = None, False
    while True:
      ended = self._ended
      woken = wait([server.socket, self._bell.descriptor, *([] if orphaned else [LIFELINE])], REPORT_EVERY_S)
      if self._bell.descriptor in woken:
        self._bell.hush()
      with self._changed:
        for peer, message in server.receive():
          daemon = peer
          self._take(message)
        if self._terminated:
          self._terminated = False
          self._take(Release(0.5))
        if LIFELINE in woken:
          orphaned, self._until_sample = True, math.inf
          self._mixer.play_out()
        position = self._position(ended)
        self._changed.notify()
      if daemon:
        server.send(daemon, position)
      if ended and (daemon or orphaned):
        break
    if orphaned and (path := socket_file(server.address)):
      _clear_sockets(path.parent)

  def _take(self, message: ToRenderer) -> None:
    if isinstance(message, Advance):
      self._until_sample = max(self._until_sample, message.until_sample)
      return
    self._mixer.take(message)
    if isinstance(message, Release):
      self._until_sample = math.inf

  def _position(self, ended: bool) -> Position:
    errors = [self._error, *(recording.error for recording in self._recordings)]
    position = msgspec.structs.replace(self._mixer.position(), ended=ended, error=" ".join(filter(None, errors)) or None)
    if outputs := self._outputs:
      underruns, digest = position.underruns + outputs.underruns, outputs.digest.hexdigest()
      position = msgspec.structs.replace(position, marked_sha256=outputs.marked_sha256, archive_error=outputs.archive_error)
      return msgspec.structs.replace(position, underruns=underruns, latency_s=outputs.latency_s, pcm_sha256=digest)
    return position

  def _record(self, path: Path) -> RecordingWriter:
    self._recordings.append(recording := RecordingWriter(path))
    return recording

  def _sound(self) -> None:
    try:
      with contextlib.ExitStack() as stack:
        outputs = self._outputs = Outputs(self._spec.destination, stack, self._record)
        tap = self._spec.destination.tap and stack.enter_context(Peer(self._spec.destination.tap, Refused))
        stems = Stems(Path(folder), stack, self._record) if (folder := self._spec.destination.stems) else None
        limiter = Limiter()
        while blocks := self._next_blocks():
          if stems:
            stems.write(blocks)
          pcm = np.concatenate([mixed(block) for block in blocks])
          pcm = limiter.process(pcm)
          if tap:
            tap.send(Sound(pcm, self._mixer.position().head))
          outputs.write(pcm)
        if stems:
          stems.flush()
        outputs.write(limiter.flush())
    except BrokenPipeError:  # A reader that closes the pipe has heard enough.
      pass
    except (Failure, OSError) as error:
      self._error = str(error)
    except Exception as error:
      self._error = f"The renderer failed: {error!r}."
      raise
    finally:
      self._ended = True
      self._bell.ring()

  def _next_blocks(self) -> list[Floats]:
    """Empty at the end."""
    mixer = self._mixer
    blocks: list[Floats] = []

    def due() -> bool:
      return mixer.sounding and not mixer.ended and mixer.played < self._until_sample

    with self._changed:
      self._changed.wait_for(lambda: due() or mixer.ended)
      while due() and len(blocks) < (1 if self._paced else UNPACED_BLOCKS):
        blocks.append(mixer.stems())
    if not self._paced:
      self._bell.ring()
    return blocks
