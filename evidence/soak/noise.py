"""A run that plays noise, of which no stretch is like any other, so that a recording lines up with it in one way only."""

import sys
from pathlib import Path

import numpy as np

from ace_tiny.audio.files import AudioWriter
from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.archive.reader import sounding_takes


def play_command(folder: Path, seconds: int, *options: str) -> list[str]:
  chance = np.random.default_rng(0)
  with AudioWriter(folder / "noise.wav") as writer:
    for _ in range(seconds + 5):
      writer.write(0.1 * chance.standard_normal((SAMPLE_RATE, CHANNELS), np.float32))
  play = "play", "noise", "--composer=files", f"--model={folder}", f"--seconds={seconds}", f"--archive={folder}/.archive"
  return [sys.executable, "-P", "-m", "ace_tiny", *play, *options, "--json"]


def archived(folder: Path) -> Floats:
  return np.concatenate(list(sounding_takes(folder / ".archive")[0].sound()))
