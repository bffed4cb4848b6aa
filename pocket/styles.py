"""How each style is played, and how each role thins or fills it.

A pattern is one bar, cut into as many equal steps as it has characters. A dash holds and a dot rests. X strikes hard and x
softly; in a pitched part that is the whole chord or the bass's root, and a digit is one note of the chord.
"""

from typing import NamedTuple


class Part(NamedTuple):
  instrument: str
  pattern: str  # for the lead, the family of its tunes
  level: float
  decay_s: float = 4.0
  attack_s: float = 0.04


class Style(NamedTuple):
  bpm: int
  key: str
  bass: Part
  chords: tuple[Part, ...]
  lead: Part
  drums: dict[str, str]
  fill: dict[str, str]  # replaces these drums in the last bar of a phrase
  swing: float = 0.0  # how late the second eighth of a beat comes, in beats


class Role(NamedTuple):
  """The level of each layer."""

  bass: float
  chords: float
  lead: float
  drums: float
  hat: float


ROLES = {
  "plain": Role(1.0, 0.9, 0.9, 0.9, 0.9),
  "intro": Role(0.6, 0.9, 0.0, 0.0, 0.7),
  "verse": Role(1.0, 0.8, 0.7, 0.85, 0.7),
  "prechorus": Role(1.0, 1.0, 0.6, 0.9, 1.2),
  "chorus": Role(1.1, 1.1, 1.15, 1.1, 1.1),
  "bridge": Role(0.6, 1.0, 0.9, 0.0, 0.8),
  "outro": Role(0.8, 0.9, 0.6, 0.0, 0.0),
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
