"""Real songs and a synthetic band pass the musical checks whole, and fail the one that each kind of damage is for."""

import functools

import numpy as np
import pytest
import soxr

from ace_tiny.audio.files import read_audio
from evidence.music.checks import CHECKS
from evidence.music.features import FeatureExtractor, Piece, PlayedSection
from tests import band

RATE = 48_000
VIBE, BRAHMS, BAND = "vibe_ace.ogg", "hungarian_dance_5.ogg", "band"
STARTS_S = {VIBE: (0, 16, 30, 44), BRAHMS: (0, 15, 29), BAND: (0, 16, 30, 44)}


@functools.cache
def rock():
  return band.play("rock", 112, 60)[0]


@pytest.fixture
def song(request):
  return lambda name: rock() if name == BAND else read_audio(request.getfixturevalue("shared") / "data" / "music" / name)


def verdicts(pcm, sections, excused=()):
  extractor = FeatureExtractor()
  for block in np.array_split(pcm.astype(np.float32), 7):
    extractor.add(block)
  piece = Piece(extractor.finish(), sections, excused)
  return {check.__name__: check(piece) for check in CHECKS}


def named(status, parts, captions=None):
  starts_s = np.cumsum([0, *map(len, parts[:-1])]) / RATE
  sections = [PlayedSection(start_s, caption) for start_s, caption in zip(starts_s, captions or [""] * len(parts), strict=True)]
  return {name for name, verdict in verdicts(np.concatenate(parts), sections).items() if verdict.status == status}


def cut(name, pcm):
  return np.split(pcm, [RATE * start_s for start_s in STARTS_S[name][1:]])


def faded(part):
  left_s = np.arange(len(part))[::-1, None] / RATE
  return part * np.interp(left_s, [3, 5], [0, 1])


def dulled(part):
  hz = np.fft.rfftfreq(len(part), 1 / RATE)[:, None]
  dull = np.fft.irfft(np.fft.rfft(part, axis=0) / (1 + (hz / 400) ** 4), len(part), axis=0)
  return dull * part.std() / dull.std()


def every_other(damage):
  return lambda parts: [damage(part) if i % 2 else part for i, part in enumerate(parts)]


DAMAGE = {
  "dips": lambda parts: [faded(part) for part in parts],
  "tempo": every_other(lambda part: soxr.resample(part, RATE, RATE / 1.05)),
  "key": every_other(lambda part: soxr.resample(part, RATE, RATE / 2 ** (1 / 12))),
  "beat": lambda parts: [part[round(0.1 * RATE) :] for part in parts],
  "spectrum": every_other(dulled),
  "level": every_other(lambda part: part * 10 ** (-12 / 20)),
  "repetition": lambda parts: [parts[0], parts[1], 0.7 * parts[1][777:], *parts[2:]],
}


@pytest.mark.parametrize("name", [VIBE, BRAHMS, BAND])
def test_a_whole_song_passes(song, name):
  without_a_beat = {"tempo", "beat"} if name == BRAHMS else set()  # It is played in rubato.
  assert named("passed", cut(name, song(name))) == set(DAMAGE) - without_a_beat


@pytest.mark.parametrize(
  ("name", "check"),
  [(name, check) for name in (VIBE, BAND) for check in DAMAGE] + [(BRAHMS, check) for check in ("dips", "key", "repetition")],
)
def test_a_damaged_song_fails(song, name, check):
  assert check in named("failed", DAMAGE[check](cut(name, song(name))))


@pytest.mark.parametrize(("name", "other"), [(VIBE, BRAHMS), (BRAHMS, VIBE), (BAND, None)])
def test_a_new_caption_must_change_the_sound(song, name, other):
  first, second, third, *_ = cut(name, song(name))
  new = song(other)[15 * RATE : 30 * RATE] if other else band.play("ballad", 112, 15)[0]
  assert "new_sound" in named("passed", [first, second, new], "aab")
  assert "new_sound" in named("failed", [first, second, third], "aab")


def test_a_rest_is_no_dip_and_neither_is_silence_that_was_asked_for():
  times_s = np.arange(len(rock()))[:, None] / RATE
  resting, parked = (rock() * ((times_s < 30) | (times_s > 30 + length_s)) for length_s in (1.6, 5))
  assert verdicts(resting, [PlayedSection(0)])["dips"].status == "passed"
  assert verdicts(rock() * np.interp(times_s, [28, 30, 31, 31.01], [1, 0, 0, 1]), [PlayedSection(0)])["dips"].status == "failed"
  assert verdicts(parked, [PlayedSection(0)])["dips"].detail["at_s"] == pytest.approx([30], abs=0.2)
  assert verdicts(parked, [PlayedSection(0)], excused=((30, 35),))["dips"].status == "passed"


def test_the_tempo_is_the_one_that_was_asked_for_or_its_half_or_double():
  statuses = [
    verdicts(rock(), [PlayedSection(0, bpm=bpm), PlayedSection(30, bpm=bpm)])["tempo"].status for bpm in (112, 56, 224, 118)
  ]
  assert statuses == ["passed", "passed", "passed", "failed"]
