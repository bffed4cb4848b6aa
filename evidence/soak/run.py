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

from ace_tiny.units import CHANNELS, SAMPLE_RATE
from composer.archive import log
from composer.archive.layout import Place
from composer.daemon.summary import Summary
from composer.protocol.addresses import IPC, runtime_folder
from device.errors import Failure
from evidence.music.features import FeatureExtractor
from evidence.soak.daemon import DaemonSpec
from evidence.soak.ear import Ear
from evidence.soak.hand import Hand
from evidence.soak.plan import Plan
from evidence.soak.record import Record
from evidence.soak.vitals import Vitals

SAMPLE_BYTES = CHANNELS * 4
PIPE_BYTES = 1 << 20  # nearly 3 s, so that a listener who is late causes no underrun
READ_VITALS_EVERY_S = 3
TELL_EVERY_S = 30.0

logger = logging.getLogger(__name__)


def run(plan: Plan, archive: Place | None = None) -> Record:
  plan.backend.fetch()
  began_s, ear, extractor = time.monotonic(), Ear(), FeatureExtractor()
  with tempfile.TemporaryDirectory(prefix="soak-", dir=runtime_folder()) as folder, tempfile.TemporaryDirectory() as fired:
    spec = DaemonSpec(msgspec.json.encode(plan), f"{folder}/log", fired, f"{IPC}{folder}/control", archive)
    Path(spec.log).touch()
    hand = Hand(spec.control, plan.seconds) if plan.steer else None
    command = [sys.executable, "-P", "-m", "evidence.soak.daemon", msgspec.json.encode(spec).decode()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, pipesize=PIPE_BYTES, start_new_session=True) as daemon:
      try:
        vitals = _listen(daemon, ear, extractor, hand, plan.seconds)
      finally:
        daemon.terminate()
    events, marks = list(log.read(Path(spec.log))), list(Path(fired).iterdir())
  if not ear.samples:
    raise Failure(Summary.of(events).status().error or "The daemon ended before its first sound. Run `ace-tiny doctor`.")
  return Record(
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
  daemon: "subprocess.Popen[bytes]", ear: Ear, extractor: FeatureExtractor, hand: Hand | None, seconds: float
) -> Vitals:
  """Until the daemon and the renderer have both gone."""
  assert daemon.stdout
  vitals, told_s = Vitals(daemon.pid), time.monotonic()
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
