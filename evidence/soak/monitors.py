"""Measures a soak from outside: its audio, and what each of its processes holds."""

import contextlib
import hashlib
from array import array
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import psutil
import soxr

from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.music.loudness import HOP_SAMPLES, BandPowers

OVERSAMPLING = 4
EDGE_SAMPLES = 256  # The resampler rings where a block is cut.
WORTH_OVERSAMPLING = 0.5  # Under this, a sample would need to hide a peak 5 dB above it.
ROLES = {"composer.renderer": "renderer", "composer.worker": "worker"}  # by the module on a child's command line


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

  def sample_load(self) -> None:
    self.cpu_percents.append(psutil.cpu_percent())

  def sample(self, played_s: float) -> None:
    with contextlib.suppress(psutil.Error):  # Any of them may die in the meantime.
      descendants = self._daemon.children(recursive=True)
      self._descendants.update(descendants)
      for process in (self._daemon, *descendants):
        role = "daemon" if process is self._daemon else next((ROLES[arg] for arg in process.cmdline() if arg in ROLES), None)
        if role and (memory := process.memory_info().rss):
          self._lives[role, process].append(ProcessSample(played_s, memory, process.num_fds(), process.num_threads()))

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
