"""Synthesises the short sounds that are played over the music: voices, the phrases of gestures, and the cadence.

Voices are shaped noise, with no pitch, so they suit any key. A phrase is a few of them, all on whole beats. The cadence is the
only pitched sound.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ace_tiny.analysis.key import Key
from ace_tiny.units import CHANNELS, SAMPLE_RATE, Floats
from composer.drive.schema import Side

PEAK = 0.5
EDGE_S = 0.005
BANDS_HZ = 50 * 2.0 ** np.arange(9)

Envelope = Callable[[NDArray[np.float64]], NDArray[np.float64]]

PAN = 0.7  # of the way to one speaker
LEAD_IN = "riser"  # It ends on its beat, where the other voices begin on theirs.

RING_S = 3.0
C3_HZ = 130.813
DOMINANT = (-5, 7, 11, 14)  # semitones above the tonic; major in either mode
TONIC = {"major": (-12, 0, 7, 12, 16), "minor": (-12, 0, 7, 12, 15)}
OCTAVES = ((1, 1.0), (2, 0.35), (4, 0.08))  # Other partials would blur the chord.
NOTE_LEVEL = 0.09
ATTACK_S = 0.02


class Voice(NamedTuple):
  """A burst of noise whose band glides from one frequency to another."""

  duration_s: float
  first_hz: float
  last_hz: float
  level: Envelope  # of the fraction of its duration


VOICES = {
  "click": Voice(0.06, 2200, 1500, lambda t: 1.6 * np.exp(-6 * t)),
  "tick": Voice(0.05, 7000, 6000, lambda t: 1.4 * np.exp(-6 * t)),
  "body": Voice(0.7, 160, 50, lambda t: np.exp(-7 * t)),
  "brush": Voice(0.5, 6000, 4000, lambda t: 0.6 * np.exp(-6 * t)),
  "riser": Voice(2.0, 200, 6000, lambda t: t**2),
  "sweep": Voice(1.8, 5000, 200, lambda t: np.sin(np.pi * np.sqrt(t)) ** 2),
}


class Note(NamedTuple):
  """One voice on one beat of a phrase."""

  beat: int
  voice: str
  gain_db: float
  pan: float = 1.0  # 1 is the gesture's side, and 0 the middle


@functools.cache
def synthesise(voice: Voice) -> Floats:
  """Renders a voice: octave bands of noise, faded in and out so that the band in front glides from first_hz to last_hz."""
  samples = round(voice.duration_s * SAMPLE_RATE)
  progress = np.linspace(0, 1, samples)[:, None]
  centre_hz = voice.first_hz * (voice.last_hz / voice.first_hz) ** progress
  noise = np.fft.rfft(np.random.default_rng(0).standard_normal((samples, CHANNELS)), axis=0)
  bin_hz = np.fft.rfftfreq(samples, 1 / SAMPLE_RATE)[:, None] + 1

  sound = np.zeros((samples, CHANNELS))
  for band_hz in BANDS_HZ:
    band = np.fft.irfft(noise * _band_weight(bin_hz, band_hz), samples, axis=0)
    sound += band / band.std() * _band_weight(centre_hz, band_hz)

  edges = (np.minimum(progress, 1 - progress) * voice.duration_s / EDGE_S).clip(0, 1)
  return np.asarray(PEAK * sound / np.abs(sound).max() * voice.level(progress) * edges, np.float32)


def _band_weight(hz: NDArray[np.float64], band_hz: float) -> NDArray[np.float64]:
  return np.asarray((1 - np.abs(np.log2(hz / band_hz))).clip(0))


PHRASES = {
  "signal": (Note(0, "click", -2), Note(0, "brush", -10), Note(1, "tick", -5), Note(2, "click", -6)),
  "signal_sustain": (Note(0, "tick", -12),),
  "signal_release": (Note(0, "tick", -9), Note(1, "brush", -13, 0.5)),
  "curve_fill": (Note(0, "brush", -6, 0.4), Note(1, "click", -7, 0.7), Note(2, LEAD_IN, -6)),
  "curve_long_fill": (
    Note(0, "brush", -8, 0.2),
    *(Note(beat, "click", 2 * beat - 12, beat / 4) for beat in (1, 2, 3)),
    Note(4, LEAD_IN, -5),
  ),
  "curve_apex": (Note(0, "body", -1, 0.4), Note(0, "sweep", -7)),
  "lane_call": (Note(0, "brush", -5, 0.0), Note(1, "brush", -4)),
  "lane_answer": (Note(0, "body", -7), Note(1, "tick", -8, 0.0)),
  "maneuver_call": (Note(0, "tick", -6), Note(1, "tick", -5), Note(2, "brush", -5)),
  "maneuver_answer": (Note(0, "brush", -8), Note(1, "body", -5, 0.3)),
  "stop": (Note(0, "body", -9), Note(0, "sweep", -15)),
  "go": (Note(0, "brush", -10), Note(2, LEAD_IN, -11)),
}


def beats_of(name: str) -> int:
  """The number of beats from a phrase's first note to its last."""
  return max(note.beat for note in PHRASES[name])


def render(name: str, side: Side | None, beats_s: Sequence[float]) -> Floats:
  """Renders a phrase, panned to a side. `beats_s` are the times of its beats, from its first to its last."""
  placed = []
  for note in PHRASES[name]:
    sound, at = synthesise(VOICES[note.voice]), round((beats_s[note.beat] - beats_s[0]) * SAMPLE_RATE)
    if note.voice == LEAD_IN:
      sound = sound[-at:] * np.linspace(0, 1, min(at, len(sound)), dtype=np.float32)[:, None]
      at -= len(sound)
    angle = math.pi / 4 * (1 + PAN * note.pan * {"left": -1, "right": 1, None: 0}[side])
    pan = np.array([math.cos(angle), math.sin(angle)], np.float32)
    placed.append((at, np.asarray(sound * pan * math.sqrt(2) * 10 ** (note.gain_db / 20), np.float32)))

  pcm = np.zeros((max(at + len(sound) for at, sound in placed), CHANNELS), np.float32)
  for at, sound in placed:
    pcm[at : at + len(sound)] += sound
  return pcm


def cadence(key: Key, resolve_s: float) -> Floats:
  """Renders a dominant chord that resolves to the tonic after `resolve_s`."""
  assert key.tonic is not None
  tonic_hz, at = C3_HZ * 2 ** (key.tonic / 12 + key.tuning_cents / 1200), round(resolve_s * SAMPLE_RATE)
  pcm = np.concatenate([np.zeros(at), _chord(tonic_hz, TONIC[key.mode], RING_S)])
  dominant = _chord(tonic_hz, DOMINANT, resolve_s + 0.15)
  pcm[: len(dominant)] += dominant
  return np.repeat(pcm.astype(np.float32)[:, None], CHANNELS, axis=1)


def _chord(tonic_hz: float, semitones: tuple[int, ...], duration_s: float) -> np.ndarray:
  t = np.arange(round(duration_s * SAMPLE_RATE), dtype=np.float32) / SAMPLE_RATE
  partials = ((2 * np.pi * tonic_hz * 2 ** (step / 12) * times, level) for step in semitones for times, level in OCTAVES)
  wave: np.ndarray = sum(level * np.sin(angular * t) for angular, level in partials) * np.minimum(t / ATTACK_S, 1)
  wave *= NOTE_LEVEL * np.cos(np.pi / 2 * t / duration_s) ** 2
  return wave
