"""Runs one soak: starts a daemon, measures its audio and processes from outside, and returns the record."""

import logging
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import psutil

from ace_tiny.errors import Failure
from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.archive import schema
from composer.archive.reader import RunHistory
from composer.protocol.sockets import IPC, runtime_folder
from evidence.music.features import FeatureExtractor, Features
from evidence.soak.daemon import DaemonSpec
from evidence.soak.monitors import AudioMeter, ProcessMonitor, ProcessSample
from evidence.soak.plan import SoakPlan
from evidence.soak.scripted_steering import ScriptedSteering

SAMPLE_BYTES = CHANNELS * 4
PIPE_BYTES = 1 << 20  # nearly 3 s, so that a listener who is late causes no underrun
SAMPLE_EVERY_S = 3  # of music
LOG_EVERY_S = 30.0

Damage = Callable[[Floats, int], Floats]  # from one second of audio, and its number

log = logging.getLogger(__name__)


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
    command = [sys.executable, "-P", "-m", "evidence.soak.daemon", msgspec.json.encode(spec).decode()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, pipesize=PIPE_BYTES, start_new_session=True) as daemon:
      try:
        processes = ProcessMonitor(daemon.pid)
        for second, played in enumerate(_seconds(daemon, processes, plan.seconds)):
          pcm = damage(played, second)
          if steering:
            steering.add(pcm, audio.samples + len(pcm))
          audio.add(pcm)
          extractor.add(pcm)
      finally:
        daemon.terminate()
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
      processes.sample_load()
      log.info("Heard %.0f of %.0f s.", played_s, total_s)
