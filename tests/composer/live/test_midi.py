import ctypes.util
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from ace_tiny.errors import BadInput
from composer.live.midi_clock import MidiClock
from composer.protocol.control import Status

CLOCK, START, CONTINUE, STOP = b"\xf8", b"\xfa", b"\xfb", b"\xfc"  # from the MIDI 1.0 specification
LATENCY_S = 0.1


def sent(beats_s, downbeats_s, seconds, phase=lambda t_s: "playing"):
  """Each message with the time at which the listener hears its sample. Statuses come 20 a second, up to 30 ms stale."""
  clock, rng, messages = MidiClock(LATENCY_S), np.random.default_rng(0), []
  for ms in range(round(1000 * seconds)):
    if ms % 50 == 0:
      played_s = ms / 1000 - rng.choice([0, 0.01, 0.03])
      coming, bars = (tuple(t_s for t_s in times if 0 <= t_s - played_s < 4) for times in (beats_s, downbeats_s))
      bpm = 60 / (coming[1] - coming[0]) if len(coming) > 1 else None
      clock.on_status(
        Status(phase=phase(ms / 1000), seconds=played_s, bpm=bpm, beats_s=coming, downbeats_s=bars), 500 + ms / 1000
      )
    messages += [(message, ms / 1000 - LATENCY_S) for message in clock.poll(500 + ms / 1000)[0]]
  return messages


def followed(messages):
  """As a sequencer follows them: when it plays each of its beats, by that beat's number."""
  position, running, beats = 0, False, {}
  for message, t_s in messages:
    if message == CLOCK and running:
      beats |= {} if position % 24 else {position // 24: t_s}
      position += 1
    elif message[0] == 0xF2:
      assert not running
      position = 6 * (message[1] + 128 * message[2])
    elif message != CLOCK:
      running, position = message != STOP, 0 if message == START else position
  return beats


def test_a_sequencer_plays_on_the_beats_through_a_change_of_tempo_and_a_join_in_mid_bar():
  slow, fast = 0.3 + 0.6 * np.arange(7), 4.5 + 0.4 * np.arange(20)  # The second piece starts on the third beat of a bar.
  messages = sent([*slow, *fast], [*slow[1::4], *fast[::4]], 9)
  beats = followed(messages)
  assert messages[0][0] == START and list(beats) == [*range(6), *range(8, 8 + len(beats) - 6)]
  assert np.abs(np.array(list(beats.values())) - [*slow[1:], *fast][: len(beats)]).max() < 0.002 and len(beats) > 16
  intervals_s = np.diff([t_s for message, t_s in messages if message == CLOCK and t_s > 4.5])
  assert np.abs(intervals_s - 0.4 / 24).max() < 0.002


def test_the_clock_waits_for_a_beat_keeps_its_tempo_without_one_and_stops_in_a_pause():
  assert not sent([], [], 1)
  beats_s = [*np.arange(0.5, 3, 0.5), *np.arange(9.2, 14, 0.5)]
  messages = sent(beats_s, [0.5, 2.5, 9.7], 11, phase=lambda t_s: "paused" if 5 <= t_s < 8 else "playing")
  assert [message for message, _ in messages if message != CLOCK] == [START, STOP, b"\xf2\x30\x00", CONTINUE]
  assert followed(messages) == pytest.approx({n: 0.5 + n / 2 for n in range(9)} | {12: 9.7, 13: 10.2, 14: 10.7}, abs=0.002)


DAW = """
import json, sys, time
import supriya_midi as midi
from composer import Client
from tests.composer.rig import command, heard, until

keys = midi.MidiOut(midi.RtMidiAPI.UNIX_JACK, "daw").open_virtual_port("Keys")
sync = midi.MidiIn(midi.RtMidiAPI.UNIX_JACK, "daw").open_virtual_port("Sync")
sync.ignore_types(timing=False)
received = []
def listen():
  while message := sync.get_message():
    received.append(message)
  return len(received) > 49
with command("play", *sys.argv[1:], "--midi-in", "keys", "--midi-out", "SYNC") as process:
  heard(0.1)
  until(listen)
  for message in ([0x90, 61, 100], [0xB0, 7, 64]):
    keys.send_message(message)
  until(lambda: (status := Client().status()).gain_db and "storm" in (status.state, status.coming and status.coming.state))
  process.terminate()
  process.wait()
until(lambda: listen() and received[-1][0] == [0xFC])
print(json.dumps(received))
"""


@pytest.mark.posix
def test_play_is_steered_by_a_real_port_and_sends_its_clock_to_another(cache, tmp_path):
  """The ports are on a JACK server of the test's own. The system's library stands in for the wheel's, which is too old for it."""
  pytest.importorskip("supriya_midi", reason="needs the midi extra")
  if not shutil.which("jackd"):
    pytest.skip("needs jackd")
  t_s = np.arange(60 * 16_000) / 16_000
  (tmp_path / "music").mkdir()
  drum = np.exp(-30 * (t_s % 0.5)) * np.where(t_s % 2 < 0.5, 1, 0.6) * np.random.default_rng(0).normal(0, 0.2, len(t_s))
  soundfile.write(tmp_path / "music/120.wav", drum + 0.05 * np.sin(2 * np.pi * 220 * t_s), 16_000)
  (tmp_path / "s.toml").write_text('caption = "x"\n[states.calm]\n[states.storm]\n[midi.controllers]\n7 = "gain"')

  name = f"ace-tiny-test-{os.getpid()}"
  env = os.environ | {"JACK_DEFAULT_SERVER": name, "JACK_NO_AUDIO_RESERVATION": "1"}
  options = "--score", tmp_path / "s.toml", "--composer", "files", "--model", tmp_path / "music", "--out", tmp_path / "out.wav"
  with subprocess.Popen(["jackd", "-n", name, "-r", "-S", "-d", "dummy", "-p", "256"], env=env) as server:
    try:
      subprocess.run(["jack_wait", "--wait", "--timeout", "60"], env=env, check=True)
      env["LD_PRELOAD"] = ctypes.util.find_library("jack")
      received = json.loads(subprocess.check_output([sys.executable, "-c", DAW, *options], env=env, timeout=120))
    finally:
      server.terminate()
  assert [message for message, _ in received[:49]] == [[0xFA], *[[0xF8]] * 48]
  assert np.median([delta_s for _, delta_s in received[2:49]]) == pytest.approx(0.5 / 24, rel=0.3)  # JACK's period is 5 ms.


def test_a_port_is_named_by_any_part_that_is_its_alone():
  find_port = pytest.importorskip("composer.live.midi", reason="needs the midi extra").find_port
  names = ["IAC Bus 1", "IAC Bus 10", "nanoKONTROL2"]
  assert [find_port("--midi-in", name, names) for name in ("iac bus 1", "10", "kontrol")] == [0, 1, 2]
  for name, cause in [("iac", "matches 2 .*'IAC Bus 10'"), ("piano", "matches no .*nanoKONTROL2")]:
    with pytest.raises(BadInput, match=cause):
      find_port("--midi-in", name, names)
