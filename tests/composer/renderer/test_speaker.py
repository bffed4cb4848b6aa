"""Against a mock of PortAudio, on a mock clock."""

import builtins
import functools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from ace_tiny.errors import BadInput, Failure
from composer.renderer import speaker

BLOCK = np.zeros((960, 2), np.float32)


class Clock:
  now_s = 100.0

  def monotonic(self):
    return self.now_s

  def sleep(self, seconds):
    self.now_s += seconds


class PortAudio:
  PortAudioError = type("PortAudioError", (Exception,), {})

  def __init__(self, names=("hdmi", "usb")):
    self.plugged, self.listed, self.stalled, self.written = list(names), list(names), False, []
    self.default = SimpleNamespace(device={"output": 0})

  def _terminate(self):
    self.listed = []

  def _initialize(self):
    self.listed = list(self.plugged)

  def check_output_settings(self, name, *settings, samplerate):
    self.query_devices(name, "output")

  def query_devices(self, name=None, kind=None):
    devices = [
      {"name": listed, "index": i, "max_output_channels": 2} for i, listed in enumerate(self.listed) if name in (None, i, listed)
    ]
    if name and len(devices) > 1:
      raise ValueError("Multiple output devices found")
    if kind and not devices:
      raise ValueError("No output device matching")
    return devices[0] if kind else devices

  def OutputStream(self, rate, device, **settings):
    card, device = self, self.query_devices(device, "output")["name"]

    class Stream:
      active, latency = True, 0.1
      write_available = property(lambda self: 0 if card.stalled else 4800)
      close = staticmethod(lambda ignore_errors: None)

      def write(self, pcm):
        if device not in card.plugged:
          raise card.PortAudioError("Device unavailable")
        card.written.append(device)
        return False

    return Stream()


@pytest.fixture
def clock(monkeypatch):
  clock = Clock()
  monkeypatch.setattr(speaker, "time", clock)
  monkeypatch.setattr(speaker, "awake_s", clock.monotonic)
  monkeypatch.setattr(speaker, "Pacer", functools.partial(speaker.Pacer, clock.monotonic, clock.sleep))
  return clock


@pytest.fixture
def card(monkeypatch):
  monkeypatch.setitem(sys.modules, "sounddevice", card := PortAudio())
  return card


def test_an_unplugged_speaker_is_reopened_by_name_and_the_music_keeps_time_meanwhile(card, clock):
  with speaker.Speaker("usb") as output:
    output.write(BLOCK)
    card.plugged = ["hdmi"]
    for _ in range(101):
      output.write(BLOCK)
    assert (card.written, clock.now_s) == (["usb"], pytest.approx(102))
    card.plugged = ["usb", "new", "hdmi"]
    for _ in range(50):
      output.write(BLOCK)
  assert set(card.written) == {"usb"} and len(card.written) > 20 and output.underruns == 1


def test_a_stalled_speaker_is_given_up_and_opened_again(card, clock):
  with speaker.Speaker("usb") as output:
    card.stalled = True
    output.write(BLOCK)
    card.stalled = False
    for _ in range(3):
      output.write(BLOCK)
    assert (output.underruns, len(card.written)) == (1, 2) and clock.now_s < 102.2


def test_pulseaudio_plays_though_it_tells_neither_its_room_nor_its_latency(card, clock):
  def refuse(stream):
    raise card.PortAudioError("Can't write to a callback stream", -9976)

  stream = card.OutputStream(48_000, "usb")
  type(stream).write_available, stream.latency = property(refuse), 0.0
  card.OutputStream = lambda *_, **__: stream
  with speaker.Speaker("usb") as output:
    output.write(BLOCK)
    assert (card.written, output.underruns, output.latency_s) == (["usb"], 0, speaker.LATENCY_S)


def test_the_default_output_opens_though_another_has_its_name(card):
  card.plugged = card.listed = ["monitor", "monitor"]
  with speaker.Speaker(speaker.describe_speaker()) as output:
    output.write(BLOCK)
    assert card.written == ["monitor"]


def test_a_stall_counts_once_and_adds_no_lasting_delay():
  clock = Clock()
  pacer = speaker.Pacer(clock.monotonic, clock.sleep)
  for stall_s, underruns, until_s in [(0, 0, 101), (0.2, 0, 102), (5, 1, 108)]:
    clock.sleep(stall_s)
    for _ in range(50):
      pacer.write(BLOCK)
    assert (pacer.underruns, clock.now_s) == (underruns, pytest.approx(until_s))


def test_the_speaker_is_described_or_its_cure_is_named(card):
  assert speaker.describe_speaker() == "hdmi"
  with pytest.raises(BadInput, match=r"--speaker one of \['hdmi', 'usb'\]"):
    speaker.describe_speaker("jack")
  card.listed = []
  with pytest.raises(Failure, match=r"no audio output.*--out"):
    speaker.describe_speaker()


@pytest.mark.parametrize(
  ("error", "cure"),
  [
    (OSError("PortAudio library not found"), "libportaudio2"),
    (PortAudio.PortAudioError("Can't connect to server"), "connect to server. Start the sound server"),
  ],
)
def test_a_portaudio_that_is_missing_or_cannot_start_names_its_cure(monkeypatch, error, cure):
  real = builtins.__import__

  def importing(name, *rest):
    if name == "sounddevice":
      raise error
    return real(name, *rest)

  monkeypatch.setattr(builtins, "__import__", importing)
  with pytest.raises(Failure, match=f"{cure}.*--out"):
    speaker.describe_speaker()
