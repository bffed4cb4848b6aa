"""Plays a score from a warm bank on the real clock, with a slow worker and changes of state, and judges the recording."""

import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ace_tiny.errors import BadInput, Failure
from ace_tiny.units import CHANNELS, SAMPLE_RATE
from composer.bank.clip import PRE_ROLL_SAMPLES, Clip
from composer.bank.loops import chains
from composer.bank.store import Bank
from composer.client import Client
from composer.protocol.control import Status
from composer.protocol.sockets import IPC
from evidence.bank import slow_worker
from evidence.bank.matching import Match, Mono, Searchable, found_share, longest_repeat, takeover_sample, to_mono
from evidence.verdict import Verdict, at_most, not_run

MAX_START_S = 2.0
GRACE_S = 0.1  # beyond one beat
MAX_LATE_SHARE = 0.05
MAX_REPEAT_S = 29.9
MAX_OFF_BEAT_S = 0.05

READ_SAMPLES = SAMPLE_RATE // 50
AUDIBLE = 33  # -60 dBFS
MIN_GAP_S = 6.0  # between changes
PROBE_S = (1.5, 4.5)  # after a command
IDENTIFIED = 0.6  # Under a stinger, the right music still correlates by this much.


class Change(NamedTuple):
  """A command, and when it was given."""

  leaving: str
  coming: str
  at_s: float  # on the monotonic clock


@dataclass
class Recording:
  """The output in mono, and when each part of it came."""

  path: Path
  began_s: float = 0.0  # when the command was started
  first_sound_s: float | None = None
  samples: int = 0
  arrivals_s: list[float] = field(default_factory=list)  # one for each READ_SAMPLES

  def take(self, pipe: IO[bytes]) -> None:
    with self.path.open("wb") as file:
      while content := pipe.read(4 * CHANNELS * READ_SAMPLES):
        self.arrivals_s.append(time.monotonic())
        mono = to_mono(np.frombuffer(content, np.float32).reshape(-1, CHANNELS))
        if self.first_sound_s is None and np.abs(mono).max() > AUDIBLE:
          self.first_sound_s = self.arrivals_s[-1]
        self.samples += len(mono)
        file.write(mono.data)

  def sample_at(self, t_s: float) -> int:
    """The sample that is due at a time, by the usual delay of the parts that came in the two seconds before."""
    last = int(np.searchsorted(self.arrivals_s, t_s))
    parts = np.arange(max(0, last - 100), last)
    first_sample_s = np.median(np.array(self.arrivals_s[parts[0] : last]) - parts * READ_SAMPLES / SAMPLE_RATE)
    return round((t_s - float(first_sample_s)) * SAMPLE_RATE)

  @property
  def sound(self) -> Mono:
    return np.memmap(self.path, np.int16, "r")


def measure(bank: Bank, arguments: Sequence[str], seconds: float, changes: int, seed: int) -> tuple[Status, dict[str, Verdict]]:
  """`arguments` name the score and the model to `play`."""
  states = {name: target for name, (target, _) in bank.score.states.items()}
  if len(states) < 2 or not all(target.prompt.bpm and bank.clips(target) for target in states.values()):
    raise BadInput("This needs a score of two states or more, each with a tempo and with music from `ace-tiny prepare`.")
  if seconds < MIN_GAP_S * (changes + 2):
    raise BadInput(f"{changes} changes need {MIN_GAP_S * (changes + 2):g} s or more. Raise --seconds.")
  banked_s = sum(bank.seconds(target) for target in states.values())

  with tempfile.TemporaryDirectory() as folder:
    recording = Recording(Path(folder, "output"))
    status, made = _play(bank, arguments, recording, seconds, changes, random.Random(seed))
    repeat_s, repeat_at_s = longest_repeat(recording.sound)
    commands = [(change.leaving, change.coming, recording.sample_at(change.at_s)) for change in made]
    new_s = sum(bank.seconds(target) for target in states.values()) - banked_s
    return status, {
      "start": at_most(MAX_START_S, (recording.first_sound_s or 0) - recording.began_s, "seconds from the command to its sound"),
      **judge_changes(bank, recording.sound, commands),
      "repeats": at_most(
        MAX_REPEAT_S, repeat_s, "seconds in the longest stretch that had come before", at_s=repeat_at_s, banked_s=round(banked_s)
      ),
      "search": at_most(0, 1 - found_share(recording.sound), "the share of planted copies that the search for repeats missed"),
      "loops": at_most(0, status.fallback_loops, "fallback loops"),
      "underruns": at_most(0, status.underruns, "times that the output had nothing to play"),
      "slow": at_most(1 / slow_worker.RTF, new_s / seconds, "seconds that were banked for each second played")
      if new_s
      else not_run("the worker finished no section"),
    }


def _play(
  bank: Bank, arguments: Sequence[str], recording: Recording, seconds: float, changes: int, rng: random.Random
) -> tuple[Status, list[Change]]:
  control = f"{IPC}{recording.path.parent}/control"
  command = [sys.executable, "-m", slow_worker.MODULE, "play", *arguments, "--out", "-", "--realtime", "--control", control]
  spare_s = sorted(rng.uniform(0, seconds - MIN_GAP_S * (changes + 2)) for _ in range(changes))
  client, state, made = Client(control), bank.score.opening.state or "", []

  recording.began_s = time.monotonic()
  with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
    reader = threading.Thread(target=recording.take, args=[process.stdout])
    reader.start()

    def wait_until(played_s: float) -> None:
      while recording.samples < played_s * SAMPLE_RATE:
        if process.poll() is not None:
          raise Failure(f"`play` ended with code {process.returncode} after {recording.samples / SAMPLE_RATE:.0f} s.")
        time.sleep(max(0.013, min(1.0, played_s - recording.samples / SAMPLE_RATE)))

    try:
      for number, extra_s in enumerate(spare_s, 1):
        wait_until(MIN_GAP_S * number + extra_s)
        made.append(Change(state, rng.choice([name for name in bank.score.states if name != state]), time.monotonic()))
        client.steer(state=(state := made[-1].coming))
      wait_until(seconds)
      return client.status(), made
    finally:
      process.terminate()
      reader.join()


def judge_changes(bank: Bank, output: Mono, commands: Sequence[tuple[str, str, int]]) -> dict[str, Verdict]:
  """Each command is the state that it leaves, the one that it asks for, and the sample that was heard as it was given."""
  if not commands:
    return {"changes": not_run("no change was asked for")}
  new: dict[int, Mono] = {}  # These two lie under the output, from a second before each command.
  old: dict[int, Mono] = {}
  beats: dict[int, tuple[Clip, int]] = {}  # the clip that was playing, and where its first sample lay in the output
  first, last = (round(t_s * SAMPLE_RATE) for t_s in PROBE_S)
  margin = np.zeros(last + 2 * SAMPLE_RATE, np.int16)
  for name, (target, _) in bank.score.states.items():
    found = [(clip, sound) for chain in chains(bank.clips(target)) for clip in chain if (sound := _mono(bank, clip)) is not None]
    music = Searchable(np.concatenate([margin, *(sound for _, sound in found), margin]))
    starts = len(margin) + np.cumsum([0, *(clip.samples for clip, _ in found)])
    for leaving, coming, at in commands:
      if coming == name and (match := _identified(music, output[at + first : at + last])):
        new[at] = music.sound[match.sample - first - SAMPLE_RATE :][: SAMPLE_RATE + last].copy()
      if leaving == name and (match := _identified(music, output[at - 2 * SAMPLE_RATE : at])):
        now = match.sample + 2 * SAMPLE_RATE
        old[at] = music.sound[now - SAMPLE_RATE : now + last].copy()
        index = min(int(np.searchsorted(starts, now, "right")), len(found)) - 1
        beats[at] = found[index][0], at - now + starts[index]

  heard_s = {at: takeover_sample(output[at - SAMPLE_RATE : at + last], new[at], old.get(at)) / SAMPLE_RATE - 1 for at in new}
  beat_s = {at: 60 / (bank.score.state(leaving)[0].prompt.bpm or 1) for leaving, _, at in commands}
  late = [at for at in beat_s if heard_s.get(at, np.inf) > beat_s[at] + GRACE_S]
  detail = {
    "changes": len(commands),
    "in_time": len(commands) - len(late),
    "never_heard": len(commands) - len(heard_s),
    "median_s": round(float(np.median([*heard_s.values()] or [0])), 3),
    "worst_past_a_beat_s": round(max((heard_s[at] - beat_s[at] for at in heard_s), default=0.0), 3),
  }
  misses_s = {}
  for at, (clip, origin) in beats.items():
    if at in heard_s and clip.grid.sure:
      position = clip.grid.position(heard_s[at] + (at - origin + PRE_ROLL_SAMPLES / 2) / SAMPLE_RATE)
      misses_s[at] = (position - round(position)) * clip.grid.beat_s
  off_beat = {f"{at / SAMPLE_RATE:.1f} s": round(miss_s, 3) for at, miss_s in misses_s.items() if abs(miss_s) > MAX_OFF_BEAT_S}
  measure = "the share of joins more than 50 ms off the stored beat of the music that they leave"
  return {
    "changes": at_most(MAX_LATE_SHARE, len(late) / len(commands), "the share not heard within a beat and 100 ms", **detail),
    "on_beat": at_most(MAX_LATE_SHARE, len(off_beat) / len(misses_s), measure, joins=len(misses_s), off_s=off_beat)
    if misses_s
    else not_run("no change left music with a sure beat"),
  }


def _identified(music: Searchable, probe: Mono) -> Match | None:
  return next((match for match in music.find(probe) if match.correlation > IDENTIFIED), None)


def _mono(bank: Bank, clip: Clip) -> Mono | None:
  sound = bank.read(clip)
  return None if sound is None else to_mono(sound.pcm / np.float32(max(clip.peak, 1.0)))
