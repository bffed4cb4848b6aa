"""The music generator: arranges bars of music and writes them down as latents."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ace_tiny.units import FRAME_RATE, LATENT_CHANNELS, Floats
from composer.music.loudness import Doubles
from pocket.styles import CHORDS, FORM, KEYS, ROLES, TUNES, Chord, Part, Style, melody_pitch
from pocket.vae import CHANNEL, CLOCK_AMPLITUDES, CLOCKS, DRUM_OFFSETS, FULL_LEVEL

# F frames, C latent channels

BAR_BEATS, PHRASE_BARS = 4, 4
CHANGE_CHANCE = 0.3  # that a phrase has another progression than the last, and likewise another tune
SOFT = 0.65
RELEASE_FRAMES = 2


class Arrangement(NamedTuple):
  """How a bar of a song is played."""

  style: Style
  role: str
  key: str
  drums: bool = True


class Song:
  """Which progression and which tune each phrase has. It can be played in any arrangement."""

  def __init__(self, rng: np.random.Generator, phrases: int):
    steps = rng.integers(1, 3, (phrases, 2)) * (rng.random((phrases, 2)) < CHANGE_CHANCE)
    self._choices = (rng.integers(3, size=2) + steps.cumsum(axis=0)) % 3

  def chord(self, bar: int, key: str) -> Chord:
    progression = KEYS[key].progressions[self._choices[bar // PHRASE_BARS, 0]]
    return CHORDS[progression.split()[bar % PHRASE_BARS]]

  def motif(self, bar: int, family: str) -> str:
    return str(TUNES[family][self._choices[bar // PHRASE_BARS, 1]][FORM[bar % PHRASE_BARS]])


def clocks(beats_F: Doubles) -> Doubles:
  """The clock channels at these beats."""
  angles = 2 * np.pi * beats_F[:, None] / np.array(list(CLOCK_AMPLITUDES))
  amplitudes = np.array(list(CLOCK_AMPLITUDES.values()))
  return np.stack([amplitudes * np.cos(angles), amplitudes * np.sin(angles)], axis=2).reshape(len(beats_F), -1)


def render(song: Song, beats_F: Doubles, arrangement_of: Callable[[int], Arrangement]) -> Floats:
  """Latents for frames that start at these beats of the song. `arrangement_of` takes the number of a bar."""
  roll = PianoRoll(beats_F)
  for bar in range(int(beats_F[0] // BAR_BEATS), int(beats_F[-1] // BAR_BEATS) + 1):
    _play_bar(roll, song, bar, arrangement_of(bar))
  roll.latents_FC[:, CLOCKS] = clocks(beats_F)
  return roll.latents_FC


def sketch(song: Song, beats_F: Doubles, key: str) -> Floats:
  """What a cover keeps of a song: its slow clocks, and its chords held on the keys."""
  latents_FC = np.zeros((len(beats_F), LATENT_CHANNELS), np.float32)
  latents_FC[:, CLOCKS][:, :6] = clocks(beats_F)[:, :6]
  bars_F = (beats_F // BAR_BEATS).astype(int)
  for bar in np.unique(bars_F):
    for pitch in song.chord(bar, key).voicing:
      latents_FC[bars_F == bar, CHANNEL["keys", pitch]] = FULL_LEVEL / 2
  return latents_FC


class PianoRoll:
  """Writes notes and drum hits into latents, at times that are given in beats."""

  def __init__(self, beats_F: Doubles):
    self.latents_FC = np.zeros((len(beats_F), LATENT_CHANNELS), np.float32)
    margin = 1000  # frames, for the notes of the first and last bars that lie outside
    before, after = beats_F[0] - margin * (beats_F[1] - beats_F[0]), beats_F[-1] + margin * (beats_F[-1] - beats_F[-2])
    self._beats = np.concatenate([[before], beats_F, [after]])
    self._frames = np.concatenate([[-margin], np.arange(len(beats_F)), [len(beats_F) - 1 + margin]])

  def note(self, part: Part, pitch: int, start_beat: float, stop_beat: float, level: float) -> None:
    start, stop = np.interp([start_beat, stop_beat], self._beats, self._frames)
    first, end = max(0, math.floor(start)), min(len(self.latents_FC), math.ceil(stop))
    if first >= end:
      return
    ages = np.arange(first, end) + 1 - start
    attack = np.minimum(ages / (part.attack_s * FRAME_RATE), 1)
    release = np.minimum((stop - start + 1 - ages) / RELEASE_FRAMES, 1)
    envelope = attack * release * np.exp(-ages / (part.decay_s * FRAME_RATE))
    self.latents_FC[first:end, CHANNEL[part.instrument, pitch]] += FULL_LEVEL * part.level * level * envelope

  def hit(self, drum: str, beat: float, level: float) -> None:
    """A drum's sound starts half a frame before the frame that holds it."""
    offsets = DRUM_OFFSETS[drum]
    frame, offset = divmod(round(offsets * (float(np.interp(beat, self._beats, self._frames)) + 0.5)), offsets)
    if 0 <= frame < len(self.latents_FC):
      self.latents_FC[frame, CHANNEL[drum, offset]] = FULL_LEVEL * level


def _events(pattern: str, bar: int, swing: float) -> Iterator[tuple[str, float, float]]:
  """Each symbol of a pattern, with the beats at which it starts and stops."""
  for match in re.finditer(r"[^-.]-*", pattern):
    start, stop = (BAR_BEATS * (bar + step / len(pattern)) for step in match.span())
    yield match[0][0], start + swing * (start % 1 == 0.5), stop + swing * (stop % 1 == 0.5)


def _play_bar(roll: PianoRoll, song: Song, bar: int, arrangement: Arrangement) -> None:
  style, role, chord = arrangement.style, ROLES[arrangement.role], song.chord(bar, arrangement.key)
  for symbol, start, stop in _events(style.bass.pattern, bar, style.swing):
    roll.note(style.bass, chord.bass[symbol == "1"], start, stop, role.bass * (SOFT if symbol == "x" else 1))
  for part in style.chords:
    for symbol, start, stop in _events(part.pattern, bar, style.swing):
      for pitch in [chord.voicing[int(symbol)]] if symbol.isdigit() else chord.voicing:
        roll.note(part, pitch, start, stop, role.chords * (SOFT if symbol == "x" else 1))
  for symbol, start, stop in _events(song.motif(bar, style.lead.pattern), bar, style.swing):
    roll.note(style.lead, melody_pitch(symbol, chord, KEYS[arrangement.key]), start, stop, role.lead)
  fill = style.fill if bar % PHRASE_BARS == PHRASE_BARS - 1 else {}
  for drum, pattern in (style.drums | fill).items() if arrangement.drums else ():
    for symbol, start, _ in _events(pattern, bar, style.swing):
      roll.hit(drum, start, (role.hat if drum == "hat" else role.drums) * (SOFT if symbol == "x" else 1))
