"""Ways to run the composer in a test, and to listen to what came out."""

import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from ace_tiny.errors import Failure
from ace_tiny.prompt import Prompt
from composer import Client, events
from composer.backends.base import BackendSpec, prepare_backend
from composer.daemon.banking import Banking
from composer.daemon.clocks import VirtualClock
from composer.daemon.drive_scoring import DriveScorer
from composer.daemon.run_config import RunConfig
from composer.daemon.scheduler import Scheduler
from composer.daemon.session import Session, SessionSetup
from composer.daemon.steering import Steering
from composer.drive.event_feeds import RecordedFeed
from composer.music.score import MusicTarget, Score
from composer.protocol.worker import Section, Timing
from composer.renderer.mixer import Mixer
from composer.renderer.spec import Destination
from composer.status import StatusTracker
from composer.worker.service import Deadlines
from evidence.soak.faulty_backend import with_faults
from evidence.soak.tone_backend import pitch_hz

RATE = 48_000
TONE_BACKEND = BackendSpec("evidence.soak.tone_backend")
CALM, WILD = "calm", "wild"
assert abs(pitch_hz(CALM) - pitch_hz(WILD)) > 20
PATIENCE_S = 90  # Only a failing test waits this long.
WITH_TONE_BACKEND = (
  f"from composer.backends import base; base.BACKENDS['ace'] = {TONE_BACKEND.module!r}; import ace_tiny.__main__"
)


def run_config(seconds=None, *, prompt=None, role="plain", score=None, seed=7, **rest):
  score = score or Score(MusicTarget(prompt or Prompt(CALM), role))
  return RunConfig(score=score, seed=seed, total_samples=seconds and round(seconds * RATE), **rest)


def faulty(faults, folder):
  """The tone back end, with these faults for each request's serial number."""
  folder.mkdir(exist_ok=True)
  return with_faults(TONE_BACKEND, faults, folder)


class EventRecorder(list):
  """A listener that keeps the events."""

  def __call__(self, event, section):
    self.append(event)

  def of(self, kind):
    return [event for event in self if isinstance(event, kind)]


class Simulation:
  """Simulates a run in this process, with no sockets: the scheduler, a back end and the mixer on the virtual clock."""

  def __init__(self, config, backend=None, rtf=0.77, feed=None, *, paced=False, bank=None):
    self.backend = backend or TONE_BACKEND.load()
    self.mixer = Mixer(config.total_samples)
    self.clock = VirtualClock(rtf)
    self.events = EventRecorder()
    self.sections = []  # each with its `Spliced` event
    self.requests = []
    self.blocks = []
    self._tracker = StatusTracker()
    self._pending = None
    self._delivered = [prepare_backend(self.backend, config.hello(paced=False), lambda stage: None)]

    log = events.EventLog(self.clock.now_s, [self.events, self._tracker, self._keep])
    feed = feed or RecordedFeed([])
    self.scheduler = Scheduler(
      config, log, self._to_worker, self.mixer.take, paced=paced, banking=bank and Banking(bank, config.seed)
    )
    self.steering = Steering(self.scheduler, feed, paced=True, wall_clock=None)
    self._drive = DriveScorer(self.scheduler, feed)

  def run(self, until_s=np.inf):
    while not self.mixer.ended and (self.mixer.played < until_s * RATE or self.scheduler.offer):
      assert self.scheduler.requests.rejections < 20
      if request := self._pending:
        state, pcm = self.backend.compose(request, lambda stage: None)
        self._delivered.append(Section(serial=request.serial, state=state, pcm=pcm, timing=Timing(1.0)))
      delivered, self._delivered = self._delivered, []
      self._pending = None
      self.clock.step(self.scheduler, self._drive, delivered, self.mixer.position(), self.steering)
      while self.mixer.is_due:
        self.blocks.append(self.mixer.block())
    self.scheduler.on_position(self.mixer.position())
    return self

  @property
  def pcm(self):
    return np.concatenate(self.blocks)

  @property
  def status(self):
    self._tracker(events.Heard(self.mixer.position()))
    return self._tracker.status()

  def spliced(self, part):
    """The timeline's "pcm" or "state", as the splices left it."""
    unit = 1 if part == "pcm" else self.backend.geometry.frame_samples
    whole = None
    for event, section in self.sections:
      new = getattr(section, part)
      whole = new if whole is None else np.concatenate([whole[: event.at_sample // unit], new])
    return whole

  def _keep(self, event, section):
    if section:
      self.sections.append((event, section))

  def _to_worker(self, request):
    self._pending = request
    self.requests.append(request)


def session(config, worker=TONE_BACKEND, *, out=None, realtime=False, deadlines=None, **setup):
  """The real three processes."""
  destination = Destination(out=out and str(out), realtime=realtime)
  deadlines = deadlines or Deadlines(first_back_off_s=0.01)
  return Session(config, SessionSetup(worker=worker, destination=destination, deadlines=deadlines, **setup))


@contextlib.contextmanager
def running(session):
  """Yields the future of its last status."""
  with ThreadPoolExecutor(1) as pool:
    try:
      yield pool.submit(session.run)
    finally:
      session.interrupt()


@contextlib.contextmanager
def command(*arguments, **options):
  """`ace-tiny`, with the tone back end in the model's place."""
  line = [sys.executable, "-c", WITH_TONE_BACKEND, *map(str, arguments)]
  with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True, **options) as process:
    try:
      yield process
    finally:
      process.kill()


def until(condition):
  """Poll until the condition gives something true, and return that."""
  give_up_s = time.monotonic() + PATIENCE_S
  while time.monotonic() < give_up_s:
    with contextlib.suppress(Failure):
      if result := condition():
        return result
    time.sleep(0.05)
  raise TimeoutError


def heard(seconds):
  """Wait until the running daemon has played this much, and return its status."""
  return until(lambda: (status := Client().status()).seconds >= seconds and status.section and status)


def is_gone(process):
  with contextlib.suppress(psutil.NoSuchProcess):
    return process.status() == psutil.STATUS_ZOMBIE
  return True


def levels_db(pcm, window_s=0.1):
  samples = round(window_s * RATE)
  return 10 * np.log10(np.square(pcm[: len(pcm) // samples * samples]).reshape(-1, 2 * samples).mean(axis=1) + 1e-20)


def click(pcm):
  """The sharpest bend, relative to the peak. A steady tone of 600 Hz has 0.006."""
  return np.abs(np.diff(pcm[:, 0], 2)).max() / np.abs(pcm).max()


def first_heard_s(pcm, caption):
  """When the tone back end's tone for this caption takes over, to 50 ms."""
  windows = pcm[: len(pcm) // 2400 * 2400, 0].reshape(-1, 2400)
  tone = np.exp(2j * np.pi * pitch_hz(caption) * np.arange(2400) / RATE)
  share = 2 * np.abs(windows @ tone) ** 2 / (2400 * np.square(windows).sum(axis=1) + 1e-9)
  return 0.05 * np.flatnonzero(share > 0.8)[0] if (share > 0.8).any() else None
