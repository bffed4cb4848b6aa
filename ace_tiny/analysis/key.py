"""Key estimation: computes a chromagram, and matches its pitch classes against each key's profile."""

from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from ace_tiny.analysis.grid import MIN_CONFIDENCE
from ace_tiny.analysis.spectra import magnitudes, mono, moving_mean, ramp
from ace_tiny.units import SAMPLE_RATE, Floats

RATE, FFT_SIZE = SAMPLE_RATE // 8, 2048
CHROMA_RATE = 12  # rows a second
LOWEST_HZ, HIGHEST_HZ = 50.0, 2000.0
BASS_HZ = 200.0
PROMINENCE = 2.0  # A partial stands this many times over the spectrum around it. A drum or a hiss seldom does.
SILENCE = 1e-5

TONICS = ("C", "C#", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B")
# Krumhansl and Kessler's (1982) ratings of how well each semitone above the tonic fits.
MAJOR = (6.35, 2.23, 3.48, 2.33, 4.38, 4.09, 2.52, 5.19, 2.39, 3.66, 2.29, 2.88)
MINOR = (6.33, 2.68, 3.52, 5.38, 2.60, 3.53, 2.54, 4.75, 3.98, 2.69, 3.34, 3.17)
PROFILES = np.array([np.roll(profile, tonic) for profile in (MAJOR, MINOR) for tonic in range(12)])
OVERTONES = {7: 0.15, 4: 0.11}  # Every note brings its fifth and its major third, which would make all music major.
BASS_WEIGHT = 0.5  # extra, since the bass dwells on the tonic
# Each is where the confidence is 0 and where it is 1.
MATCH_RAMP = (0.5, 0.8)  # the best key's correlation
MARGIN_RAMP = (0.0, 0.16)  # its lead over the next
CONTRAST_RAMP = (0.15, 0.35)  # the deviation of the twelve classes, over their mean
PITCHED_RAMP = (0.015, 0.04)
THIRD_RAMP = (0.05, 0.28)
LENGTH_RAMP_S = (1.0, 7.0)


class Chroma(NamedTuple):
  """How strongly each of the twelve pitch classes sounds at each moment."""

  whole: Floats  # [rows, 12], from C
  bass: Floats
  tuning_cents: float  # against A = 440 Hz
  pitched: float  # the share of the spectrum that is in partials


class Key(msgspec.Struct, frozen=True):
  """An estimated key. `tonic` is None if the sound has no pitch."""

  tonic: Annotated[int, msgspec.Meta(ge=0, le=11)] | None = None  # semitones above C
  mode: Literal["major", "minor"] = "major"
  confidence: float = 0.0
  tonic_confidence: float = 0.0  # whatever the mode
  tuning_cents: float = 0.0  # against A = 440 Hz

  @property
  def sure(self) -> bool:
    return self.confidence >= MIN_CONFIDENCE

  @property
  def name(self) -> str | None:
    return None if self.tonic is None else f"{TONICS[self.tonic]} {self.mode}"


def chroma(pcm: Floats) -> Chroma:
  """Computes the chromagram from the spectral peaks, corrected for the music's tuning."""
  first, end = (round(hz * FFT_SIZE / RATE) for hz in (LOWEST_HZ, HIGHEST_HZ))
  spectra = np.concatenate(
    [batch[:, : end + 1] for batch in magnitudes(mono(pcm, SAMPLE_RATE // RATE), FFT_SIZE, RATE // CHROMA_RATE)]
  )
  below, here, above = (spectra[:, first + step : end + step] for step in (-1, 0, 1))
  excess = here - PROMINENCE * moving_mean(spectra.T, 10).T[:, first:end] - SILENCE
  rows, bins = np.nonzero((here > below) & (here >= above) & (excess > 0))

  # A parabola through the logs of a peak and its neighbours finds it to a small part of a bin.
  a, b, c = (np.log(side[rows, bins].astype(np.float64) + 1e-12) for side in (below, here, above))
  hz = (first + bins + 0.5 * (a - c) / (a - 2 * b + c)) * RATE / FFT_SIZE
  notes, weights = 69 + 12 * np.log2(hz / 440), np.sqrt(excess[rows, bins])
  tuning = np.angle(np.sum(weights * np.exp(2j * np.pi * notes))) / (2 * np.pi)
  nearest = np.rint(notes - tuning).astype(int)
  weights = weights * np.cos(np.pi * (notes - tuning - nearest)) ** 2

  def summed(weights: Floats) -> Floats:
    return np.bincount(12 * rows + nearest % 12, weights, 12 * len(spectra)).reshape(-1, 12).astype(np.float32)

  return Chroma(
    summed(weights),
    summed(weights * (hz < BASS_HZ)),
    100 * float(tuning),
    float(excess[rows, bins].sum() / (here.sum() + SILENCE)),
  )


def estimate_key(pcm: Floats) -> Key:
  """Returns the likeliest key, with a confidence from 0 to 1."""
  pitches = chroma(pcm)
  whole, bass = pitches.whole.sum(axis=0), pitches.bass.sum(axis=0)
  if not whole.std() > 0:
    return Key()

  weights, chords = _without_overtones(whole + BASS_WEIGHT * bass), _without_overtones(whole - bass)
  matches = np.corrcoef(weights, PROFILES)[0, 1:].reshape(2, 12)
  by_tonic = matches.max(axis=0)
  second, tonic = np.argsort(by_tonic)[-2:].tolist()
  tonic_confidence = min(
    ramp(by_tonic[tonic], *MATCH_RAMP),
    ramp(by_tonic[tonic] - by_tonic[second], *MARGIN_RAMP),
    ramp(whole.std() / whole.mean(), *CONTRAST_RAMP),
    ramp(pitches.pitched, *PITCHED_RAMP),
    ramp(np.count_nonzero(pitches.whole.any(axis=1)) / CHROMA_RATE, *LENGTH_RAMP_S),
  )

  # The profiles find the tonic well and the mode poorly, so that is left to the third, which the bass tends to drown.
  third = (_major_third_lead(weights, tonic) + _major_third_lead(chords, tonic)) / 2
  confidence = min(tonic_confidence, ramp(abs(third), *THIRD_RAMP))
  mode: Literal["major", "minor"] = "major" if third >= 0 else "minor"
  return Key(tonic, mode, round(confidence, 3), round(tonic_confidence, 3), round(pitches.tuning_cents, 1))


def _without_overtones(classes: Floats) -> Floats:
  """Takes the overtones out of the weights of the pitch classes."""
  return np.asarray(classes - sum(share * np.roll(classes, semitones) for semitones, share in OVERTONES.items()))


def _major_third_lead(notes: Floats, tonic: int) -> float:
  """The major third's lead over the minor one, as a share of the strongest note."""
  minor, major = np.maximum(np.roll(notes, -tonic)[3:5], 0)
  return float((major - minor) / (notes.max() + 1e-9))
