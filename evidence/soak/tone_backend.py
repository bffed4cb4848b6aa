"""A back end with no model, for tests and soaks: tones that join without a seam, on the real model's geometry.

A row of its state is a frame's pitch, level and starting phase. The pitch follows from the caption, so a listener can
tell which caption is playing.
"""

import os
import subprocess
import threading
import time
import zlib

import msgspec
import numpy as np

from ace_tiny.prompt import Prompt
from ace_tiny.units import CHANNELS, FRAME_SAMPLES, SAMPLE_RATE, Floats
from composer.backends.base import GEOMETRY, BackendSpec, Progress
from composer.protocol.worker import Compose, Hello

STEPS = 8
NOTE_FRAMES = 12


def pitch_hz(caption: str) -> int:
  return 400 + 4 * (zlib.crc32(caption.encode()) % 50)


def tones(state: Floats, level_before: float) -> Floats:
  hz, level, phase = state.T[:, :, None]
  through = np.arange(FRAME_SAMPLES, dtype=np.float32) / FRAME_SAMPLES
  before = np.concatenate([np.full((1, 1), level_before, np.float32), level[:-1]])
  wave = (before + (level - before) * through) * np.sin(2 * np.pi * (phase + hz * (FRAME_SAMPLES / SAMPLE_RATE) * through))
  pcm: Floats = np.repeat(wave.reshape(-1, 1), CHANNELS, axis=1)
  return pcm


class Scripted(msgspec.Struct, dict=True, forbid_unknown_fields=True):
  rtf: float = 0.0  # how slowly it pretends to work
  level: float = 0.2
  leaks: bool = False  # a file, a thread and device memory with each section, and one process
  geometry = msgspec.structs.replace(GEOMETRY, state_width=3)

  def prepare(self, hello: Hello, progress: Progress) -> None:
    if self.leaks:
      subprocess.Popen(["sleep", "3600"], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True)

  def plan(self, prompt: Prompt, seed: int, progress: Progress) -> None:
    return None

  def compose(self, request: Compose, progress: Progress) -> tuple[Floats, Floats]:
    kept = np.zeros((0, 3), np.float32) if request.prefix is None else request.prefix
    frames, frame_s = request.kept_frames - len(kept), self.geometry.frame_s
    for _ in range(STEPS):
      progress("composing")
      time.sleep(self.rtf * frames * frame_s / STEPS)
    if self.leaks:
      os.open(os.devnull, os.O_RDONLY)
      threading.Thread(target=threading.Event().wait, daemon=True).start()
    hz = pitch_hz(request.prompt.caption)
    notes = np.random.default_rng(request.seed).uniform(0.6, 1.0, frames)
    first_phase = kept[-1, 2] + kept[-1, 0] * frame_s if len(kept) else 0.0
    new = [
      np.full(frames, hz),
      self.level * notes.repeat(NOTE_FRAMES)[:frames],
      (first_phase + hz * frame_s * np.arange(frames)) % 1,
    ]
    state = np.concatenate([kept, np.stack(new, axis=1).astype(np.float32)])
    start, stop = request.span(self.geometry)
    return state[start:], tones(state[start:stop], state[start - 1, 1] if start else 0.0)

  def provenance(self) -> dict[str, str]:
    return {"backend": "scripted", "untrained": "yes"}

  def device_bytes(self) -> int:
    return threading.active_count() << 20


def fetch(spec: BackendSpec) -> str:
  return repr(load(spec))


def load(spec: BackendSpec) -> Scripted:
  return msgspec.convert(spec.options, Scripted)
