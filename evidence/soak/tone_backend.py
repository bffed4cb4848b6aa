"""A back end with no model, for tests and soaks: tones that join without a seam, on the real model's geometry."""

import os
import subprocess
import sys
import threading
import time
import zlib
from dataclasses import dataclass

import msgspec
import numpy as np

from ace_tiny.units import CHANNELS, FRAME_SAMPLES, SAMPLE_RATE, Floats
from composer.backends.base import GEOMETRY, Backend, BackendSpec, Progress
from composer.protocol.worker import Compose

STEPS = 8
NOTE_FRAMES = 12
LEAKED_BYTES = 8 << 20  # a section


def pitch_hz(caption: str) -> int:
  """Each caption has its pitch, so a listener can tell which is playing."""
  return 400 + 4 * (zlib.crc32(caption.encode()) % 50)


@dataclass
class ToneBackend(Backend):
  """Plays a tone whose level changes from note to note. A row of its state is a frame's pitch, level and starting phase."""

  rtf: float = 0.0  # how slowly it pretends to work
  level: float = 0.2
  leaks: bool = False  # with each section: a file, a thread, host and device memory, and for the first a process
  clicks: bool = False  # Every other section has its polarity flipped.
  device: str = ""  # what it says that it runs on
  geometry = msgspec.structs.replace(GEOMETRY, state_width=3)

  def compose(self, request: Compose, progress: Progress) -> tuple[Floats, Floats]:
    kept = np.zeros((0, 3), np.float32) if request.prefix is None else request.prefix
    frames = request.kept_frames - len(kept)
    frame_s = self.geometry.frame_s
    for _ in range(STEPS):
      progress("composing")
      time.sleep(self.rtf * frames * frame_s / STEPS)
    if self.leaks:
      _leak(process=request.opening)

    hz = pitch_hz(request.prompt.caption)
    notes = np.random.default_rng(request.seed).uniform(0.6, 1.0, frames)
    first_phase = kept[-1, 2] + kept[-1, 0] * frame_s if len(kept) else 0.0
    columns = [
      np.full(frames, hz),
      self.level * notes.repeat(NOTE_FRAMES)[:frames],
      (first_phase + hz * frame_s * np.arange(frames)) % 1,
    ]
    state = np.concatenate([kept, np.stack(columns, axis=1).astype(np.float32)])

    start, stop = request.span(self.geometry)
    pcm = _tones(state[start:stop], state[start - 1, 1] if start else 0.0)
    return state[start:], -pcm if self.clicks and request.serial % 2 else pcm

  def provenance(self) -> dict[str, str]:
    return {"backend": "scripted", "untrained": "yes"} | ({"device": self.device} if self.device else {})

  def device_bytes(self) -> int:
    return threading.active_count() << 20


def _tones(state: Floats, level_before: float) -> Floats:
  hz, level, phase = state.T[:, :, None]
  through = np.arange(FRAME_SAMPLES, dtype=np.float32) / FRAME_SAMPLES
  before = np.concatenate([np.full((1, 1), level_before, np.float32), level[:-1]])
  wave = (before + (level - before) * through) * np.sin(2 * np.pi * (phase + hz * (FRAME_SAMPLES / SAMPLE_RATE) * through))
  return np.repeat(wave.reshape(-1, 1), CHANNELS, axis=1)


def _leak(*, process: bool) -> None:
  os.open(os.devnull, os.O_RDONLY)
  threading.Thread(target=lambda held: threading.Event().wait(), args=[b"x" * LEAKED_BYTES], daemon=True).start()
  if process:
    sleeper = [sys.executable, "-c", "import time; time.sleep(3600)"]
    subprocess.Popen(sleeper, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True)


def fetch(spec: BackendSpec) -> str:
  return repr(load(spec))


def load(spec: BackendSpec) -> ToneBackend:
  return ToneBackend(**spec.options)
