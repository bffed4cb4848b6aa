"""Judges exported loops with librosa, as an engine would repeat them: by the points in each file's `smpl` chunk."""

import json
import struct
from pathlib import Path

import numpy as np
import soundfile

from ace_tiny.units import SAMPLE_RATE, Floats
from evidence.verdict import Verdict, at_most, not_run

MAX_CLICK_RATIO = 1.5
MAX_SLIP_S = 0.025
AROUND_SAMPLES = 10 * SAMPLE_RATE
BESIDE_SAMPLES = SAMPLE_RATE // 200
NEAR_SAMPLES = SAMPLE_RATE // 20
LPC_ORDER = 16
HOP = 96
FREE_SAMPLES = SAMPLE_RATE // 20  # A beat this soon before the seam is the loop's first.


def loop_points(path: Path) -> tuple[int, int]:
  """The first and the last sample of a WAV file's loop."""
  content, at = path.read_bytes(), 12
  while content[at : at + 4] != b"smpl":
    at += 8 + (size := struct.unpack_from("<I", content, at + 4)[0]) + size % 2
  first, last = struct.unpack_from("<2I", content, at + 8 + 44)
  return first, last


def click_ratio(before: Floats, after: Floats) -> float:
  """The error of linear prediction at a seam, over the worst in the 5 ms to each side. A click cannot be predicted."""
  import librosa

  near = np.concatenate([before[-NEAR_SAMPLES:], after[:NEAR_SAMPLES]]).astype(np.float64)
  errors = np.abs(np.convolve(near, librosa.lpc(near, order=LPC_ORDER), "valid"))
  since = np.arange(len(errors)) + LPC_ORDER - NEAR_SAMPLES
  seam = (since >= 0) & (since <= LPC_ORDER)
  return float(errors[seam].max() / errors[~seam & (np.abs(since) < BESIDE_SAMPLES)].max())


def slips_s(loop: Floats, bpm: float) -> tuple[float, float]:
  """How far the beat that ends at the seam differs in length from its neighbours, and the most that any other near it does."""
  from librosa.beat import beat_track
  from librosa.onset import onset_strength

  sound = np.take(loop, np.arange(-AROUND_SAMPLES, AROUND_SAMPLES), mode="wrap")
  onsets = onset_strength(y=sound, sr=SAMPLE_RATE, hop_length=HOP, n_fft=1024, n_mels=40, lag=4)
  _, beats = beat_track(onset_envelope=onsets, sr=SAMPLE_RATE, hop_length=HOP, bpm=bpm, trim=False, units="samples")
  lengths = np.diff(beats[1:-1])
  misses_s = np.abs(lengths - np.median(lengths)) / SAMPLE_RATE
  seam = int(np.searchsorted(beats[1:-1], AROUND_SAMPLES - FREE_SAMPLES)) - 1
  return float(misses_s[seam]), float(np.delete(misses_s, seam).max())


def measure(folder: Path) -> dict[str, Verdict]:
  manifest = json.loads((folder / "manifest.json").read_text())
  clicks, cut_clicks, slips, others_s, loops = {}, {}, {}, {}, {}
  for entry in (entry for state in manifest["states"].values() for entry in state["loops"]):
    first, last = loop_points(folder / entry["file"])
    loop = loops[entry["file"]] = _read(folder / entry["file"])[first : last + 1]
    clicks[entry["file"]] = click_ratio(loop, loop)
    cut_clicks[entry["file"]] = click_ratio(loop[:-BESIDE_SAMPLES], loop)
    if entry["has_beat"]:
      slips[entry["file"]], others_s[entry["file"]] = slips_s(loop, entry["bpm"])

  joins = {}
  for each in manifest["transitions"]:
    leaving, coming = (loops[manifest["states"][each[side]]["loops"][0]["file"]] for side in ("from", "to"))
    bar = _read(folder / each["file"])
    joins[each["file"]] = max(click_ratio(leaving, bar), click_ratio(bar, coming))

  elsewhere_s = round(float(np.median([*others_s.values()] or [0])), 4)  # in a typical loop, its most uneven other beat
  if_cut_short = round(float(np.median([*cut_clicks.values()])), 2)  # what a typical loop would score with 5 ms missing
  click = "the prediction error at the seam, over the worst near it"
  return {
    "clicks": _worst(MAX_CLICK_RATIO, clicks, click, if_cut_short=if_cut_short),
    "transitions": _worst(MAX_CLICK_RATIO, joins, f"{click}, at each end"),
    "slip": _worst(
      MAX_SLIP_S, slips, "seconds by which librosa's beat at the seam differs from the usual", elsewhere_s=elsewhere_s
    ),
  }


def _worst(limit: float, values: dict[str, float], measure: str, **detail: float) -> Verdict:
  if not values:
    return not_run("there is no such file")
  worst = max(values, key=values.__getitem__)
  median = round(float(np.median([*values.values()])), 4)
  return at_most(limit, values[worst], measure, worst=worst, files=len(values), median=median, **detail)


def _read(path: Path) -> Floats:
  return np.asarray(soundfile.read(path, dtype="float32")[0].mean(axis=1))
