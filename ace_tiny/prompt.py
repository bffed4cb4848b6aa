"""The prompt: caption, lyrics and musical metadata, and the two strings in which the model reads them.

Keys and time signatures are checked where a user gives them, and not in stored files.
"""

import re
import unicodedata
from typing import ClassVar, Literal

import msgspec

from ace_tiny.errors import BadInput

Task = Literal["text2music", "repaint", "cover", "lego", "extract", "complete"]

INSTRUCTIONS: dict[Task, str] = {
  "text2music": "Fill the audio semantic mask based on the given conditions:",
  "repaint": "Repaint the mask area based on the given conditions:",
  "cover": "Generate audio semantic tokens based on the given conditions:",
  "lego": "Generate the {} track based on the audio context:",
  "extract": "Extract the {} track from the audio:",
  "complete": "Complete the input track with {}:",
}
INSTRUMENTAL = "[Instrumental]"
BPM_RANGE = (30, 300)
MAX_CHARACTERS = 100_000  # Far past the token limits, so it refuses only a file given by mistake.
LANGUAGES = (
  "ar az bg bn ca cs da de el en es fa fi fr he hi hr ht hu id is it ja ko la lt ms ne nl no pa pl pt ro ru sa sk sr sv sw ta "
  "te th tl tr uk ur vi yue zh unknown"
)
MAX_KEY_CHARACTERS = 60

NOTE = "[a-g]|h(?=.?(?:dur|moll))|d[oó]|ut|r[eé]|mi|f[aá]|sol|l[aá]|[st]i|до|ре|ми|фа|соль|ля|си|[ハニホヘトイロ다라마바사가나]"
SIGN = "[#b♯♭♮x𝄪𝄫]|sharp|flat|natural|[ie]?s|dièse|diesis|sostenido|sustenido|b[eé]mol(?:le)?|диез|бемоль"
SIGN_BEFORE = "[#b♯♭升降嬰変]|올림|내림"
MODE = (
  "m|maj|min|major|minor|dur|moll?|majeur|mineur|maggiore|minore|ma[yi]or|menor|мажор|минор|[大小長短]?[调調]|[장단]조|"
  "ionian|dorian|phrygian|lydian|mixolydian|aeolian|locrian|natural|harmonic|melodic|pentatonic|blues|dominant|altered|"
  "diminished|augmented|chromatic|whole.tone|double|hungarian|neapolitan|bebop|scale|mode|[679]"
)
CAMELOT = "(?:0?[1-9]|1[0-2])[abdm]"  # or Open Key, as DJs' programs write it
ONE_KEY = rf"(?:(?:{SIGN_BEFORE}) ?)?(?:{NOTE})(?:[ -]?(?:{SIGN})){{0,2}}(?:[ _:-]?(?:{MODE})){{0,3}}|{CAMELOT}"
KEY = rf"(?:in |key of )?(?:{ONE_KEY})(?: ?(?:[/,(-]|or|to) ?(?:{ONE_KEY})\)?)?|atonal"
TIME_SIGNATURE = r"[1-9]\d?(?:\+\d){0,4}(?: ?/ ?(?:1|2|4|8|16|32))?|c|(?:common|cut) time"


def require_text(name: str, text: str) -> None:
  if len(text) > MAX_CHARACTERS:
    raise BadInput(f"The {name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it.")
  if any("\ud800" <= character <= "\udfff" for character in text):
    raise BadInput(f"The {name} is not valid UTF-8. Set the terminal's encoding to UTF-8.")


def plain_hint(text: str, is_key: bool = False) -> str:
  """A key, time signature or language as the planner writes it, such as "F# minor" or "fr". N/A means none."""
  word = " ".join(unicodedata.normalize("NFKC", text).split()).removesuffix(".")
  if word.upper() == "N/A":
    return ""
  if not is_key:
    return word.lower()
  return word.capitalize() if word.lower().endswith(("major", "minor")) else word  # AM and Am are different keys.


def instruction(task: Task, track: str = "") -> str:
  """The sentence that tells the model its task."""
  template = INSTRUCTIONS[task]
  return template.format(track.upper()) if track else template.replace(" with {}", "").replace(" {}", "")


class Prompt(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
  """The music that is asked for. None leaves the tempo, key or time signature to the model."""

  needs_caption: ClassVar[bool] = True

  caption: str
  lyrics: str = INSTRUMENTAL
  language: str = "unknown"
  bpm: int | None = None
  keyscale: str | None = None
  timesignature: str | None = None

  def __post_init__(self) -> None:
    if self.needs_caption and not self.caption.strip():
      raise BadInput('The caption is empty. Describe the music, as in "warm synthwave, night drive".')
    if self.bpm is not None and not BPM_RANGE[0] <= self.bpm <= BPM_RANGE[1]:
      raise BadInput(f"A tempo of {self.bpm} bpm is out of range. Use {BPM_RANGE[0]} to {BPM_RANGE[1]}.")
    for name in ("caption", "lyrics", "language", "keyscale", "timesignature"):
      require_text(name, getattr(self, name) or "")

  def caption_text(self, task: Task, duration_s: float, track: str = "") -> str:
    """What the text encoder reads."""
    metas = {"bpm": self.bpm, "timesignature": self.timesignature, "keyscale": self.keyscale}
    lines = "".join(f"- {name}: {value or 'N/A'}\n" for name, value in metas.items())
    return (
      f"# Instruction\n{instruction(task, track)}\n\n# Caption\n{self.caption}\n\n"
      f"# Metas\n{lines}- duration: {int(duration_s)} seconds\n<|endoftext|>\n"
    )

  def lyric_text(self) -> str:
    """What the lyric encoder reads."""
    return f"# Languages\n{self.language}\n\n# Lyric\n{self.lyrics}<|endoftext|>"


class StemPrompt(Prompt, frozen=True):
  """A prompt for the tasks in which the recording and the name of a track say enough."""

  needs_caption: ClassVar[bool] = False


def require_key(text: str | None) -> None:
  """A key may be absent, or spelt in any of the ways that musicians spell it."""
  key = plain_hint(text or "")
  if key and (len(key) > MAX_KEY_CHARACTERS or not re.fullmatch(KEY, key)):
    raise BadInput(f'{text!r:.40} is not a key. Give a note from A to G and a mode, such as "F# minor" or "Bb major".')


def require_time_signature(text: str | None) -> None:
  signature = plain_hint(text or "")
  if signature and not re.fullmatch(TIME_SIGNATURE, signature):
    raise BadInput(f"{text!r:.40} is not a time signature. Give the beats in a bar, such as 3, 4 or 6/8.")
