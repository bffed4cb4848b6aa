"""Which lines of the lyrics each window sings. They are laid along the timeline, and begin again when they run out."""

import math
import re
from typing import NamedTuple

from ace_tiny.prompt import INSTRUMENTAL
from composer.identity.roles import OUTRO, TAGS, folded

LINE_S = 4.0  # two bars at 120 BPM
BREAK_LINES = 2  # the length of a tag with no lines under it, and of the pause before each time through
TAG = re.compile(r"\[([^\[\]]*)\]")
ENDINGS = ("outro", "end", "fade", "coda")  # Under such a tag the model ends the piece.


class Line(NamedTuple):
  tag: str | None  # as written, in its brackets. None leaves it to the section's role.
  words: str
  part: int  # counts the tags, so that two verses in a row stay two


def instrumental(role: str) -> str:
  return f"{INSTRUMENTAL}\n{TAGS[role]}" if role in TAGS else INSTRUMENTAL


class Lyrics:
  def __init__(self, text: str):
    parts: list[tuple[str | None, list[str]]] = [(None, [])]
    for row in filter(None, map(str.strip, text.splitlines())):
      if tag := TAG.match(row):
        parts.append((None if folded(tag[1]).startswith(ENDINGS) else tag[0], []))
      if words := row[tag.end() if tag else 0 :].strip():
        parts[-1][1].append(words)
    self.advances = text.strip().casefold() not in ("", INSTRUMENTAL.casefold())  # It has words, or tags of its own.
    self._lines = [Line(INSTRUMENTAL, "", -1)] * BREAK_LINES
    for number, (name, rows) in enumerate(parts):
      self._lines += [Line(name, words, number) for words in rows or [""] * BREAK_LINES * bool(name)]

  def between(self, start_s: float, stop_s: float, role: str) -> str:
    """The lyrics field of a window. Times count from where the lyrics begin, and may lie before that."""
    if not self.advances:
      return instrumental(role)
    rows, before = [], None
    for line in map(self._line, range(round(start_s / LINE_S), round(stop_s / LINE_S))):
      if before is None or line.part != before.part:
        rows += ["", line.tag or (TAGS[role] if role in TAGS and role != OUTRO else TAGS["verse"])]
      rows += [line.words] if line.words else []
      before = line
    return "\n".join([*rows, *(["", TAGS[OUTRO]] if role == OUTRO else [])]).strip()

  def role_at(self, t_s: float) -> str | None:
    """The role that the lyrics' own tag names there, as [Verse 2] does."""
    tag = self._line(math.floor(t_s / LINE_S)).tag if self.advances else None
    return next((role for role in TAGS if tag and folded(tag[1:]).startswith(role)), None)

  def _line(self, number: int) -> Line:
    return self._lines[max(number, 0) % len(self._lines)]
