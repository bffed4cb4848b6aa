"""Start a daemon, and listen to all of its sound from outside."""

import logging
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import psutil

from ace_tiny.errors import Failure
from ace_tiny.units import CHANNELS, SAMPLE_RATE
from composer.archive import schema
from composer.archive.schema import TakePaths
from composer.protocol.addresses import IPC, runtime_folder
from composer.status import StatusTracker
from evidence.music.features import FeatureExtractor
from evidence.soak.daemon import DaemonSpec
from evidence.soak.monitors import AudioMeter, ProcessMonitor
from evidence.soak.plan import SoakPlan
from evidence.soak.record import SoakRecord
from evidence.soak.scripted_steering import ScriptedSteering

SAMPLE_BYTES = CHANNELS * 4
PIPE_BYTES = 1 << 20  # nearly 3 s, so that a listener who is late causes no underrun
READ_VITALS_EVERY_S = 3
TELL_EVERY_S = 30.0

logger = logging.getLogger(__name__)


def run(plan: SoakPlan, archive: TakePaths | None = None) -> SoakRecord:
  plan.backend.fetch()
  began_s, ear, extractor = time.monotonic(), AudioMeter(), FeatureExtractor()
  with tempfile.TemporaryDirectory(prefix="soak-", dir=runtime_folder()) as folder, tempfile.TemporaryDirectory() as fired:
    spec = DaemonSpec(msgspec.json.encode(plan), f"{folder}/log", fired, f"{IPC}{folder}/control", archive)
    Path(spec.log).touch()
    hand = ScriptedSteering(spec.control, plan.seconds) if plan.steer else None
    command = [sys.executable, "-P", "-m", "evidence.soak.daemon", msgspec.json.encode(spec).decode()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, pipesize=PIPE_BYTES, start_new_session=True) as daemon:
      try:
        vitals = _listen(daemon, ear, extractor, hand, plan.seconds)
      finally:
        daemon.terminate()
    events, marks = list(schema.read(Path(spec.log))), list(Path(fired).iterdir())
  if not ear.samples:
    raise Failure(StatusTracker.of(events).status().error or "The daemon ended before its first sound. Run `ace-tiny doctor`.")
  return SoakRecord(
    plan=plan,
    events=events,
    ear=ear,
    features=extractor.finish(),
    hand=hand,
    lives=vitals.longest_lives(),
    orphans=vitals.end_orphans(),
    fired=Counter(mark.suffix[1:] for mark in marks),
    wall_s=time.monotonic() - began_s,
    cpu_percents=vitals.cpu_percents or [psutil.cpu_percent()],
  )


def _listen(
  daemon: "subprocess.Popen[bytes]", ear: AudioMeter, extractor: FeatureExtractor, hand: ScriptedSteering | None, seconds: float
) -> ProcessMonitor:
  """Until the daemon and the renderer have both gone."""
  assert daemon.stdout
  vitals, told_s = ProcessMonitor(daemon.pid), time.monotonic()
  while block := daemon.stdout.read(SAMPLE_RATE * SAMPLE_BYTES):
    pcm = np.frombuffer(block, np.float32, len(block) // SAMPLE_BYTES * CHANNELS).reshape(-1, CHANNELS)
    if hand:
      hand.hear(pcm, ear.samples + len(pcm))
    ear.hear(pcm)
    extractor.add(pcm)
    if (played_s := ear.samples / SAMPLE_RATE) % READ_VITALS_EVERY_S == 1:
      vitals.read(played_s)
    if time.monotonic() - told_s >= TELL_EVERY_S:
      told_s = time.monotonic()
      vitals.read_load()
      logger.info("Heard %.0f of %.0f s.", played_s, seconds)
  return vitals
