"""The generator and the constructed VAE, which need no PyTorch."""

import numpy as np
import pytest

from ace_tiny.prompt import INSTRUCTIONS
from pocket import captions, examples
from pocket.music import Arrangement, Song, render
from pocket.styles import CHORDS, KEYS, STYLES, TUNES
from pocket.vae import CHANNEL, CLOCKS, NAMES, PITCHES

SEMITONES = {"D": 0, "E": 2, "G": 5, "A": 7, "B": 9}


def semitones_above_d(pitch):
  return round(12 * np.log2(pitch / 12)) % 12


@pytest.mark.parametrize("name", CHORDS)
def test_a_chord_has_the_notes_of_its_name(name):
  root, chord = SEMITONES[name[0]], CHORDS[name]
  triad = {(root + step) % 12 for step in (0, 3 if name.endswith("m") else 4, 7)}
  assert set(map(semitones_above_d, chord.voicing)) == set(map(semitones_above_d, chord.melody)) == triad
  assert set(map(semitones_above_d, chord.bass)) <= triad


def test_every_bar_of_every_tune_is_eight_eighths():
  assert {len(bar) for family in TUNES.values() for tune in family for bar in tune} == {8} and len(NAMES) == 64


@pytest.mark.parametrize("key", KEYS)
def test_techno_has_a_kick_on_every_beat_and_a_fill_in_every_fourth_bar(key):
  latents = render(Song(np.random.default_rng(0), 2), np.arange(160) / 10, lambda _: Arrangement(STYLES["techno"], "verse", key))
  kicks, snares = (latents[:, [CHANNEL[drum, 0], CHANNEL[drum, 1]]].any(axis=1) for drum in ("kick", "snare"))
  assert np.flatnonzero(kicks).tolist() == list(range(0, 160, 10))
  assert snares.reshape(4, 40).sum(axis=1).tolist() == [2, 2, 2, 5]
  assert latents[:, [CHANNEL["synth", pitch] for pitch in PITCHES["synth"]]].any()


def test_an_example_shows_the_model_nothing_of_what_it_is_to_compose_and_most_end_in_silence():
  rng, ended = np.random.default_rng(0), []
  for example in (examples.draw(rng, 1280) for _ in range(60)):
    new = example.context[:, -1] > 0
    if not new.all() and new[-1]:
      assert not example.context[new, : CLOCKS.start].any()
      ended.append(not example.clean_FC[-20:].any())
  assert 0.3 < np.mean(ended) < 0.9


def test_a_drawn_prompt_names_its_controls():
  rng = np.random.default_rng(0)
  for text, controls in (captions.draw(rng, 5) for _ in range(200)):
    assert ("keyscale: N/A" in text) == (controls.key is None)
    if "bpm: N/A" in text:
      assert controls.bpm == (None if INSTRUCTIONS["cover"] in text else STYLES[controls.style].bpm)
    assert f"duration: {controls.duration_s} seconds" in text and 60 <= (controls.bpm or 60) <= 150
