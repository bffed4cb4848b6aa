"""Which texts name a key, a time signature or a language. They are checked where a user gives them, and not in stored files."""

import re

from ace_tiny.prompt import plain_hint
from device.errors import BadInput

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


def require_key(text: str | None) -> None:
  """A key may be absent, or spelt in any of the ways that musicians spell it."""
  if (key := plain_hint(text or "")) and (len(key) > MAX_KEY_CHARACTERS or not re.fullmatch(KEY, key)):
    raise BadInput(f'{text!r:.40} is not a key. Give a note from A to G and a mode, such as "F# minor" or "Bb major".')


def require_time_signature(text: str | None) -> None:
  if (signature := plain_hint(text or "")) and not re.fullmatch(TIME_SIGNATURE, signature):
    raise BadInput(f"{text!r:.40} is not a time signature. Give the beats in a bar, such as 3, 4 or 6/8.")
