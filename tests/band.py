"""Synthetic music whose every beat, bar and chord is known."""

import functools

import numpy as np

RATE = 48_000
# One bar in equal steps. Kick, snare, hat, bass and chord; a capital is loud.
STYLES = {
  "rock": (4, "X...X.x.", "..X...X.", "xxxxxxxx", "X.x.X.x.", "X...x..."),
  "house": (4, "X.X.X.X.", "..x...x.", ".X.X.X.X", ".x.x.x.x", "X......."),
  "hip hop": (4, "X......x..X.....", "....X.......X...", "x.x.x.x.x.x.x.xx", "X......x..x.....", "X..............."),
  "breakbeat": (4, "X.........X.....", "....X..x.x..X...", "x.x.x.x.x.x.x.x.", "X.........x.....", "X..............."),
  "reggaeton": (4, "X...X...X...X...", "...x..x....x..x.", "x.x.x.x.x.x.x.x.", "X.....x.X.......", "X..............."),
  "swing": (4, "x.....x.....", "", "X..X.xX..X.x", "X..X..X..X..", "X....x......"),
  "waltz": (3, "", "", "", "X.....", "..x.x."),
  "ballad": (4, "", "", "", "X...x...", "X.x.X.xx"),
}
BREAKS = {"house break": (4, "", "", ".X.X.X.X", ".x.x.x.x", "x.......")}  # Alone, its off-beats sound like the beat.
CHORDS = {"major": [(0, 4, 7), (5, 9, 12), (7, 11, 14), (0, 4, 7)], "minor": [(0, 3, 7), (5, 8, 12), (7, 11, 14), (0, 3, 7)]}
T = np.arange(RATE // 2, dtype=np.float32) / RATE
HISS = np.random.default_rng(0).standard_normal(len(T), np.float32)
DRUMS = (
  np.sin(2 * np.pi * (50 * T + 2.5 * (1 - np.exp(-40 * T)))) * np.exp(-14 * T),
  (0.4 * HISS + 0.4 * np.sin(2 * np.pi * 190 * T)) * np.exp(-25 * T),
  0.08 * np.diff(HISS, prepend=0) * np.exp(-60 * T),
)


@functools.cache
def note(midi):
  partials = sum(np.sin(2 * np.pi * k * 440 * 2 ** ((midi - 69) / 12) * T) / k**1.5 for k in range(1, 6))
  return 0.25 * partials * np.minimum(T / 0.005, 1) * np.exp(-3 * T) * np.minimum((0.5 - T) / 0.1, 1)


def play(style, bpm, seconds=16.0, *, first_s=0.3, tonic=0, mode="major", speeding=0.0, rubato=0.0, seed=0):
  """The PCM, and the times of its beats, of which the first begins a bar. Notes are some 5 ms off, as a player's are."""
  beats_per_bar, *parts = (STYLES | BREAKS)[style]
  rng, count = np.random.default_rng(seed), int(seconds * bpm / 30) + 8
  sway = rubato * np.convolve(rng.standard_normal(count), np.ones(3) / np.sqrt(3), "same")
  beats_s = first_s + np.cumsum([0, *(60 / bpm * np.exp(sway - speeding * np.arange(count) / (seconds * bpm / 60)))])
  sound = np.zeros(round(seconds * RATE) + len(T), np.float32)
  for bar in range(count // beats_per_bar):
    chord = [tonic + step for step in CHORDS[mode][bar % 4]]
    voices = (*DRUMS, 1.5 * note(36 + chord[0] % 12), sum(note(60 + step) for step in chord) / 2)
    for voice, steps in zip(voices, parts, strict=True):
      for index, step in enumerate(steps):
        at_s = np.interp((bar + index / len(steps)) * beats_per_bar, np.arange(len(beats_s)), beats_s) + rng.normal(0, 0.005)
        if step != "." and 0 <= at_s < seconds:
          sound[round(at_s * RATE) :][: len(T)] += voice * (0.4 if step == "X" else 0.25) * rng.uniform(0.8, 1)
  return np.tile(sound[: -len(T), None], 2), beats_s[beats_s < seconds]
