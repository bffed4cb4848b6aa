"""Plays audio in real time: on a sound card through PortAudio, or against the clock where there is none."""

import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.clock import awake_s
from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.renderer.effects import silence
from composer.renderer.mixer import BLOCK_SAMPLES

LATENCY_S = 0.15
PACER_LATENCY_S = 0.25  # the buffer of the sound card that a pacer stands in for
STALLED_S = 2.0
REOPEN_EVERY_S = 0.5
ROOM_UNKNOWN = -9976  # paCanNotWriteToACallbackStream, which is how PortAudio's PulseAudio back end answers `write_available`
OR_USE_A_FILE = "or write to a file with --out music.flac"

log = logging.getLogger(__name__)


def describe_speaker(name: str | None = None) -> str:
  """The name of the audio output that `play` would use. Raises Failure, with the cure, if there is none."""
  portaudio = _portaudio()
  try:
    portaudio.check_output_settings(name, CHANNELS, "float32", samplerate=SAMPLE_RATE)
    return str(portaudio.query_devices(name, "output")["name"])
  except (portaudio.PortAudioError, ValueError) as error:
    outputs = [device["name"] for device in portaudio.query_devices() if device["max_output_channels"]]
    if not outputs:
      raise Failure(f"There is no audio output. Connect a speaker or start the sound server, {OR_USE_A_FILE}.") from error
    raise BadInput(
      f"Cannot play on {name or 'the default output'}: {error}. Give --speaker one of {outputs}, {OR_USE_A_FILE}."
    ) from error


def _portaudio() -> Any:
  try:
    import sounddevice
  except OSError as error:
    raise Failure(f"PortAudio is not installed. Install it (on Debian, `apt install libportaudio2`), {OR_USE_A_FILE}.") from error
  except Exception as error:  # The import starts PortAudio, and takes the class of this error with it as it fails.
    raise Failure(f"{error}. Start the sound server, {OR_USE_A_FILE}.") from error
  return sounddevice


@dataclass
class Pacer:
  """Keeps real time for an output that has no clock of its own."""

  clock: Callable[[], float] = time.monotonic
  sleep: Callable[[float], None] = time.sleep
  underruns: int = 0
  latency_s: float = 0.0  # Nothing lies between it and the listener.
  _dry_at_s: float | None = None

  def write(self, pcm: Floats) -> None:
    """Block as a sound card would on being given this much.

    After an underrun the clock starts afresh, so a stall is never made up for with a burst or a longer queue.
    """
    now_s = self.clock()
    if self._dry_at_s is None or now_s > self._dry_at_s:
      self.underruns += self._dry_at_s is not None
      self._dry_at_s = now_s + PACER_LATENCY_S
    self._dry_at_s += len(pcm) / SAMPLE_RATE
    self.sleep(max(0.0, self._dry_at_s - PACER_LATENCY_S - now_s))


class Speaker:
  """A sound card, through PortAudio's blocking writes. One that goes away is opened again by its name."""

  def __init__(self, name: str):
    self._name = name
    self._portaudio = _portaudio()
    self._stream: Any = None
    self._pacer = Pacer()  # keeps time while the speaker is away
    self._reopened_s = 0.0
    self.latency_s = LATENCY_S
    self.underruns = 0

  def __enter__(self) -> Self:
    try:
      self._open()
    except (self._portaudio.PortAudioError, ValueError) as error:
      raise Failure(f"Cannot open the speaker {self._name}: {error}. Close what is using it, {OR_USE_A_FILE}.") from error
    return self

  def __exit__(self, *raised: object) -> None:
    if self._stream:
      with contextlib.suppress(self._portaudio.PortAudioError, TimeoutError):
        if self._stream.active:
          self._write_silence(2 * LATENCY_S)  # Stopping should play what is queued, but through PulseAudio it drops it.
      self._stream.close(ignore_errors=True)

  def write(self, pcm: Floats) -> None:
    if self._stream is None:
      self._pacer.write(pcm)  # The music goes on unheard, so that it is not behind when the speaker is back.
      self._reopen()
      return
    try:
      if not self._stream.active:  # Started any earlier, it would run dry during the prebuffer.
        self._stream.start()
        self._write_silence(LATENCY_S)  # A device that is waking up loses its first moments.
      self.underruns += self._write_block(pcm)
    except (self._portaudio.PortAudioError, TimeoutError) as error:
      log.warning("Lost the speaker %s (%s). Waiting for it to come back.", self._name, error)
      self._stream.close(ignore_errors=True)
      self._stream = None
      self._pacer = Pacer()
      self.underruns += 1

  def _write_silence(self, duration_s: float) -> None:
    for _ in range(round(duration_s * SAMPLE_RATE / BLOCK_SAMPLES)):
      self._write_block(silence(BLOCK_SAMPLES))

  def _write_block(self, pcm: Floats) -> bool:
    """True if the device had run dry."""
    give_up_s = awake_s() + STALLED_S
    while not self._has_room(len(pcm)):  # A write to a stalled device would never return.
      if awake_s() > give_up_s:
        raise TimeoutError("it takes no more sound")
      time.sleep(0.005)
    return bool(self._stream.write(pcm))

  def _has_room(self, samples: int) -> bool:
    try:
      return bool(self._stream.write_available >= samples)
    except self._portaudio.PortAudioError as error:
      if ROOM_UNKNOWN in error.args:
        return True
      raise

  def _open(self) -> None:
    # sounddevice refuses a name that two outputs share, as two monitors of one make do. The default is then the one meant.
    namesakes = [device["index"] for device in self._portaudio.query_devices() if device["name"] == self._name]
    default = self._portaudio.default.device["output"]
    self._stream = self._portaudio.OutputStream(
      SAMPLE_RATE, device=default if default in namesakes else self._name, channels=CHANNELS, dtype="float32", latency=LATENCY_S
    )
    self.latency_s = self._stream.latency or LATENCY_S  # PulseAudio's back end says 0.

  def _reopen(self) -> None:
    if time.monotonic() - self._reopened_s < REOPEN_EVERY_S:
      return
    self._reopened_s = time.monotonic()
    with contextlib.suppress(self._portaudio.PortAudioError):
      self._portaudio._terminate()  # PortAudio lists its devices only as it starts.
    with contextlib.suppress(self._portaudio.PortAudioError, ValueError):
      self._portaudio._initialize()
      self._open()
      log.info("The speaker %s is back.", self._name)
