"""The keys, chords, tunes and styles of the generator, and how each role thins or fills a style. Pitches are multiples of 25 Hz.

A pattern is one bar, cut into as many equal steps as it has characters. A dash holds and a dot rests. X strikes hard and x
softly; in a pitched part that is the whole chord or the bass's root, and a digit is one note of the chord.
"""

from typing import NamedTuple


class Chord(NamedTuple):
  """A chord's pitches for each instrument."""

  bass: tuple[int, int]  # the root where the bass has it, and a second note for a moving line
  voicing: tuple[int, int, int]
  melody: tuple[int, int, int]  # its notes in the lead's range


class Tonality(NamedTuple):
  """A key's scale, and the chord progressions that are played in it."""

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
  "D major": Tonality(D_MAJOR_SCALE, ("D A Bm G", "D Bm G A", "D G D A")),
  "D minor": Tonality((24, 27, 28, 32, 36, 38, 42, 48), ("Dm Gm Am Dm", "Dm Dm Gm A", "Dm Am Gm Am")),
  "B minor": Tonality(D_MAJOR_SCALE, ("Bm G A Bm", "Bm Em G Bm", "Bm Bm Em A")),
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


def melody_pitch(symbol: str, chord: Chord, key: Tonality) -> int:
  """The pitch that a symbol of a tune stands for."""
  if symbol.isdigit():
    return chord.melody[int(symbol)]
  return min(pitch for pitch in key.scale if pitch > chord.melody["ab".index(symbol)])


class Part(NamedTuple):
  """What one instrument plays, and its envelope."""

  instrument: str
  pattern: str  # for the lead, the family of its tunes
  level: float
  decay_s: float = 4.0
  attack_s: float = 0.04


class Style(NamedTuple):
  """A genre: its usual tempo and key, its parts and its drum patterns."""

  bpm: int
  key: str
  bass: Part
  chords: tuple[Part, ...]
  lead: Part
  drums: dict[str, str]
  fill: dict[str, str]  # replaces these drums in the last bar of a phrase
  swing: float = 0.0  # how late the second eighth of a beat comes, in beats


class RoleLevels(NamedTuple):
  """The level of each layer in a section of one role."""

  bass: float
  chords: float
  lead: float
  drums: float
  hat: float


ROLES = {
  "plain": RoleLevels(1.0, 0.9, 0.9, 0.9, 0.9),
  "intro": RoleLevels(0.6, 0.9, 0.0, 0.0, 0.7),
  "verse": RoleLevels(1.0, 0.8, 0.7, 0.85, 0.7),
  "prechorus": RoleLevels(1.0, 1.0, 0.6, 0.9, 1.2),
  "chorus": RoleLevels(1.1, 1.1, 1.15, 1.1, 1.1),
  "bridge": RoleLevels(0.6, 1.0, 0.9, 0.0, 0.8),
  "outro": RoleLevels(0.8, 0.9, 0.6, 0.0, 0.0),
}

STYLES = {
  "ambient": Style(
    72,
    "D major",
    Part("bass", "X-------", 0.6, 6.0, 0.2),
    (Part("strings", "X-------", 0.4, 8.0, 0.5), Part("keys", "0-1-2-1-", 1.0, 0.35)),
    Part("flute", "slow", 0.6, 1.5, 0.1),
    {},
    {},
  ),
  "lofi": Style(
    82,
    "B minor",
    Part("bass", "X--.xX-.", 0.9, 0.9),
    (Part("keys", "X---X---", 0.8, 1.0),),
    Part("flute", "song", 0.6, 0.3),
    {"kick": "X...Xx..", "snare": "..X...X.", "hat": "XxXxXxXx"},
    {"snare": "..X...Xx"},
    swing=0.06,
  ),
  "techno": Style(
    126,
    "D minor",
    Part("bass", ".X.X.X.1", 0.9, 0.2),
    (Part("strings", "..X...X.", 0.8, 0.15), Part("keys", "X-------", 0.35, 8.0, 0.3)),
    Part("synth", "busy", 0.5, 0.1),
    {"kick": "X.X.X.X.", "snare": "..x...x.", "hat": "xXxXxXxX"},
    {"snare": "..x.xxXX"},
  ),
  "synthwave": Style(
    104,
    "B minor",
    Part("bass", "XxXxXxX1", 0.9, 0.2),
    (Part("strings", "X-------", 0.7, 6.0, 0.1),),
    Part("synth", "song", 0.8, 0.9),
    {"kick": "X...X...", "snare": "..X...X.", "hat": "XxXxXxXx"},
    {"tom": "....XxXX"},
  ),
  "orchestral": Style(
    96,
    "D minor",
    Part("bass", "X---X---", 0.8, 2.0, 0.08),
    (Part("strings", "X-XxX-Xx", 0.8, 0.4),),
    Part("synth", "slow", 0.7, 3.0, 0.15),
    {"tom": "X.x.X.x."},
    {"tom": "X.x.XxXX", "snare": "....xxxx"},
  ),
  "folk": Style(
    108,
    "D major",
    Part("bass", "X-..1-..", 0.8, 0.5),
    (Part("keys", "01210121", 1.0, 0.3),),
    Part("flute", "song", 0.9, 2.0, 0.06),
    {"tom": "x...x...", "hat": "..X...X."},
    {"hat": "..X.XxXx"},
  ),
  "jazz": Style(
    116,
    "D major",
    Part("bass", "X-1-X-1-", 1.0, 0.4),
    (Part("keys", "X-.x..X-", 0.8, 0.5),),
    Part("flute", "busy", 0.8, 0.3),
    {"hat": "X.XxX.Xx", "snare": "..x...x."},
    {"snare": "..x..xxx"},
    swing=0.16,
  ),
  "rock": Style(
    132,
    "D major",
    Part("bass", "X-X-X-X1", 1.0, 0.5),
    (Part("strings", "XxXxXxXx", 0.75, 0.25),),
    Part("synth", "busy", 0.8, 0.6),
    {"kick": "X...XX..", "snare": "..X...X.", "hat": "XXXXXXXX"},
    {"snare": "..X.XX..", "tom": "......XX"},
  ),
}

# The model never learns this one. It is for trying adapters.
UNSEEN_STYLE = Style(
  90,
  "D minor",
  Part("bass", "X.......", 0.5, 0.3),
  (Part("keys", ".X.X.X.X", 1.0, 0.08),),
  Part("flute", "busy", 1.1, 0.08),
  {"tom": "XxXxXxXx", "snare": "X...X..."},
  {},
)
