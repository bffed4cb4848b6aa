"""Runs one soak: starts a daemon, steers it, measures its audio and processes from outside, and returns the record."""

import contextlib
import hashlib
import json
import logging
import subprocess
import tempfile
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import psutil
import soxr

from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.child_process import ProcessGroup
from ace_tiny.system.machine import open_handles
from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer import Client
from composer.archive import schema
from composer.archive.reader import RunHistory
from composer.music.loudness import HOP_SAMPLES, BandPowers
from composer.protocol.control import GAIN_RANGE_DB
from composer.protocol.sockets import IPC, runtime_folder
from evidence.music.features import FeatureExtractor, Features
from evidence.soak.daemon import DaemonSpec
from evidence.soak.plan import CAPTION, SoakPlan

SAMPLE_BYTES = CHANNELS * 4
PIPE_BYTES = 1 << 20  # nearly 3 s, so that a listener who is late causes no underrun
SAMPLE_EVERY_S = 3  # of music
LOG_EVERY_S = 30.0
ROLES = {"composer.renderer": "renderer", "composer.worker": "worker"}  # by the module on a child's command line

OVERSAMPLING = 4
EDGE_SAMPLES = 256  # The resampler rings where a block is cut.
WORTH_OVERSAMPLING = 0.5  # Under this, a sample would need to hide a peak 5 dB above it.

ROUND_S = 15  # of steering
MUTE_AT_S, CAPTION_AT_S = 2, 4  # within a round
MUTED_DB = -30.0
CAPTIONS = ("calm ambient piano, no drums", CAPTION)  # in turn, and far enough apart to be heard as different

Damage = Callable[[Floats, int], Floats]  # from one second of audio, and its number

log = logging.getLogger(__name__)


class AudioMeter:
  """Keeps what the checks need of the audio, as a few numbers for each 40 ms, so that hours of it fit in memory."""

  def __init__(self) -> None:
    self.digest = hashlib.sha256()
    self.samples = self.not_finite = 0
    self.peak = 0.0  # the true peak
    self.power = array("d")  # K-weighted, for each hop
    self.bend = array("d")  # the largest second difference in each hop, which is what a click is
    self._before: Floats = np.zeros((2 * EDGE_SAMPLES, CHANNELS), np.float32)

  def add(self, pcm: Floats) -> None:
    """Every block but the last is a whole number of hops."""
    self.digest.update(pcm.data)
    self.samples += len(pcm)
    self.not_finite += int(np.count_nonzero(~np.isfinite(pcm)))
    pcm = np.nan_to_num(pcm, posinf=0, neginf=0)

    stream = np.concatenate([self._before, pcm])
    self._before = stream[len(pcm) :]
    peak = np.abs(stream).max()
    if peak > WORTH_OVERSAMPLING:
      edge = EDGE_SAMPLES * OVERSAMPLING
      peak = max(peak, np.abs(soxr.resample(stream, SAMPLE_RATE, SAMPLE_RATE * OVERSAMPLING)[edge:-edge]).max())
    self.peak = max(self.peak, float(peak))

    if hops := len(pcm) // HOP_SAMPLES:
      bends = np.abs(np.diff(stream[-len(pcm) - 2 :], 2, axis=0))
      self.bend.extend(bends[: hops * HOP_SAMPLES].reshape(hops, -1).max(axis=1))
      self.power.extend(BandPowers.of(pcm).power)


class ProcessSample(NamedTuple):
  """What one process held, this far into the music."""

  played_s: float
  memory: int  # resident bytes
  handles: int
  threads: int


class ProcessMonitor:
  """Samples a daemon and its children through the operating system."""

  def __init__(self, daemon_pid: int):
    self._daemon = psutil.Process(daemon_pid)
    self._lives: dict[tuple[str, psutil.Process], list[ProcessSample]] = defaultdict(list)
    self._descendants: set[psutil.Process] = set()
    self.cpu_percents: list[float] = []
    psutil.cpu_percent()  # Each call gives the mean since the last.

  def sample(self, played_s: float) -> None:
    with contextlib.suppress(psutil.Error):  # Any of them may die in the meantime.
      descendants = self._daemon.children(recursive=True)
      self._descendants.update(descendants)
      for process in (self._daemon, *descendants):
        role = "daemon" if process is self._daemon else next((ROLES[arg] for arg in process.cmdline() if arg in ROLES), None)
        if role and (memory := process.memory_info().rss):
          self._lives[role, process].append(ProcessSample(played_s, memory, open_handles(process), process.num_threads()))

  def longest_lives(self) -> dict[str, list[ProcessSample]]:
    """The samples of the longest-lived process in each role. A trend means something only within one process."""
    return {role: life for (role, _), life in sorted(self._lives.items(), key=lambda item: len(item[1]))}

  def end_orphans(self) -> int:
    """Kill what the daemon and its children have left running, and count it."""
    orphans = 0
    for process in self._descendants:
      with contextlib.suppress(psutil.NoSuchProcess):
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
          process.kill()
          orphans += 1
    return orphans


class ScriptedSteering:
  """Mutes, unmutes and changes the caption once in each round, and measures how long a mute takes to be heard."""

  def __init__(self, control: str, seconds: float):
    self._client = Client(control)
    self._last_round = seconds // ROUND_S - 2  # The last is left to the outro.
    self._level_when_muted = 0.0
    self.gain_delays_s: list[float] = []
    self.captions: dict[str, tuple[int, float | None]] = {}  # the samples heard by then, and the delay that was promised

  def add(self, second: Floats, heard_samples: int) -> None:
    """Take the next second of output, as soon as it arrives. Any lateness of the caller counts as the daemon's."""
    number, at_s = divmod(heard_samples / SAMPLE_RATE, ROUND_S)
    if number > self._last_round:
      return
    with contextlib.suppress(BadInput, Failure):  # The run is ending, and other checks say why.
      if at_s == MUTE_AT_S:
        self._client.steer(gain_db=GAIN_RANGE_DB[0])
        self._level_when_muted = float(np.abs(second).max())
      elif at_s == MUTE_AT_S + 1:
        self._client.steer(gain_db=0.0)
        loud = np.flatnonzero(np.abs(second).max(axis=1) > self._level_when_muted * 10 ** (MUTED_DB / 20))
        self.gain_delays_s.append(int(loud.max(initial=0)) / SAMPLE_RATE)
      elif at_s == CAPTION_AT_S:
        caption = f"{CAPTIONS[int(number) % 2]}, variation {number + 1:g}"  # new each time, so that nothing is cached
        self.captions[caption] = heard_samples, self._client.steer(caption=caption).heard_in_s


@dataclass(frozen=True, kw_only=True)
class SoakRecord(RunHistory):
  """A soak's events and measurements, for the checks to judge."""

  plan: SoakPlan
  audio: AudioMeter
  features: Features
  steering: ScriptedSteering | None
  lives: dict[str, list[ProcessSample]]
  orphans: int
  fired: Counter[str]
  wall_s: float
  cpu_percents: list[float]  # of all cores, by anyone, for each half minute


def run(plan: SoakPlan, archive: schema.TakePaths | None = None, damage: Damage = lambda pcm, second: pcm) -> SoakRecord:
  """`damage` changes the audio on its way from the renderer to the meters, to show that a check notices."""
  plan.backend.fetch()
  began_s = time.monotonic()
  audio = AudioMeter()
  extractor = FeatureExtractor()

  with tempfile.TemporaryDirectory(prefix="soak-", dir=runtime_folder()) as folder, tempfile.TemporaryDirectory() as fired:
    spec = DaemonSpec(msgspec.json.encode(plan), f"{folder}/log", fired, f"{IPC}{folder}/control", archive)
    Path(spec.log).touch()
    steering = ScriptedSteering(spec.control, plan.seconds) if plan.steer else None
    arguments = ["-m", "evidence.soak.daemon", json.dumps(msgspec.to_builtins(spec))]
    with ProcessGroup(arguments, stdout=subprocess.PIPE, pipesize=PIPE_BYTES) as daemon:
      try:
        processes = ProcessMonitor(daemon.pid)
        for second, played in enumerate(_seconds(daemon, processes, plan.seconds)):
          pcm = damage(played, second)
          if steering:
            steering.add(pcm, audio.samples + len(pcm))
          audio.add(pcm)
          extractor.add(pcm)
      finally:
        daemon.interrupt()
    history = RunHistory(events=list(schema.read(Path(spec.log))))
    fired_faults = Counter(mark.suffix[1:] for mark in Path(fired).iterdir())

  if not audio.samples:
    raise Failure(history.status.error or "The daemon ended before its first sound. Run `ace-tiny doctor`.")
  return SoakRecord(
    plan=plan,
    events=history.events,
    audio=audio,
    features=extractor.finish(),
    steering=steering,
    lives=processes.longest_lives(),
    orphans=processes.end_orphans(),
    fired=fired_faults,
    wall_s=time.monotonic() - began_s,
    cpu_percents=processes.cpu_percents or [psutil.cpu_percent()],
  )


def _seconds(daemon: "subprocess.Popen[bytes]", processes: ProcessMonitor, total_s: float) -> Iterator[Floats]:
  """Yield the output a second at a time, and sample the processes in between, until the daemon and the renderer have gone."""
  logged_s = time.monotonic()
  played_s = 0.0
  while daemon.stdout and (block := daemon.stdout.read(SAMPLE_RATE * SAMPLE_BYTES)):
    yield np.frombuffer(block, np.float32, len(block) // SAMPLE_BYTES * CHANNELS).reshape(-1, CHANNELS)
    played_s += len(block) / (SAMPLE_RATE * SAMPLE_BYTES)
    if played_s % SAMPLE_EVERY_S == 1:
      processes.sample(played_s)
    if time.monotonic() - logged_s >= LOG_EVERY_S:
      logged_s = time.monotonic()
      processes.cpu_percents.append(psutil.cpu_percent())
      log.info("Heard %.0f of %.0f s.", played_s, total_s)
