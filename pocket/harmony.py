"""The keys, chords, progressions and tunes that the generator draws on. Pitches are multiples of 25 Hz."""

from typing import NamedTuple


class Chord(NamedTuple):
  bass: tuple[int, int]  # the root where the bass has it, and a second note for a moving line
  voicing: tuple[int, int, int]
  melody: tuple[int, int, int]  # its notes in the lead's range


class Key(NamedTuple):
  scale: tuple[int, ...]
  progressions: tuple[str, ...]  # of four bars


CHORDS = {
  "D": Chord((3, 6), (12, 15, 18), (24, 30, 36)),
  "Dm": Chord((3, 6), (12, 14, 18), (24, 28, 36)),
  "Em": Chord((4, 5), (16, 20, 27), (27, 32, 40)),
  "G": Chord((4, 6), (12, 16, 20), (32, 40, 48)),
  "Gm": Chord((4, 6), (12, 16, 19), (32, 38, 48)),
  "A": Chord((9, 9), (18, 27, 45), (27, 36, 45)),
  "Am": Chord((9, 9), (18, 21, 27), (27, 36, 42)),
  "Bm": Chord((5, 6), (12, 15, 20), (24, 30, 40)),
}
D_MAJOR_SCALE = (24, 27, 30, 32, 36, 40, 45, 48)
KEYS = {
  "D major": Key(D_MAJOR_SCALE, ("D A Bm G", "D Bm G A", "D G D A")),
  "D minor": Key((24, 27, 28, 32, 36, 38, 42, 48), ("Dm Gm Am Dm", "Dm Dm Gm A", "Dm Am Gm Am")),
  "B minor": Key(D_MAJOR_SCALE, ("Bm G A Bm", "Bm Em G Bm", "Bm Bm Em A")),
}

# A tune is a call, an answer and a cadence, played as call, answer, call, cadence. Each is a bar of eighths: 0, 1 and 2 are the
# chord's notes from the lowest, a and b are the scale's next note above 0 and 1, a dash holds and a dot rests.
TUNES = {
  "slow": (("2---1---", "0-----..", "1-0-----"), ("0---1-2-", "1-----..", "2---0---"), ("1-----2-", "2---1---", "0-------")),
  "song": (("0-1-2-b1", "2---1-..", "1-a-0---"), ("2-2-1-0-", "1-b-2---", "2-1-0---"), ("1-.12-1-", "0-a-1---", "2-b10---")),
  "busy": (("0120212.", "2-1-0a1-", "21a10---"), ("2-212-0.", "1b2-1-0-", "0a1b2---"), ("0.0a1.2.", "2b1.1a0.", "1.2.0---")),
}
FORM = (0, 1, 0, 2)


def nearest_key(name: str) -> str:
  """The key that the model plays when it is asked for `name`."""
  return name if name in KEYS else "D minor" if name.endswith("minor") else "D major"


def melody_pitch(symbol: str, chord: Chord, key: Key) -> int:
  if symbol.isdigit():
    return chord.melody[int(symbol)]
  return min(pitch for pitch in key.scale if pitch > chord.melody["ab".index(symbol)])
