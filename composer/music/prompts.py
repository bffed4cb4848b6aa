"""Builds each section's prompt: the listener's, with its role, its lines of the lyrics, and the piece's tempo and key."""

import math
import re
from typing import NamedTuple

import msgspec

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.analysis.key import Key
from ace_tiny.prompt import BPM_RANGE, INSTRUMENTAL, Prompt
from composer.music.roles import OUTRO, TAGS, normalize_name, with_role

LINE_S = 4.0  # two bars at 120 BPM
BREAK_LINES = 2  # the length of a tag with no lines under it, and of the pause before each time through
TAG = re.compile(r"\[([^\[\]]*)\]")
ENDINGS = ("outro", "end", "fade", "coda")  # Under such a tag the model ends the piece.


class LyricLine(NamedTuple):
  """One line of the lyrics, or of a break in them."""

  tag: str | None  # as written, in its brackets. None leaves it to the section's role.
  words: str
  part: int  # counts the tags, so that two verses in a row stay two


def instrumental(role: str) -> str:
  """The lyrics field of a section with no words."""
  return f"{INSTRUMENTAL}\n{TAGS[role]}" if role in TAGS else INSTRUMENTAL


class LyricSchedule:
  """Lays lyrics along the timeline, a line every LINE_S, and begins again when they run out."""

  def __init__(self, text: str):
    parts: list[tuple[str | None, list[str]]] = [(None, [])]
    for row in filter(None, map(str.strip, text.splitlines())):
      if tag := TAG.match(row):
        parts.append((None if normalize_name(tag[1]).startswith(ENDINGS) else tag[0], []))
      if words := row[tag.end() if tag else 0 :].strip():
        parts[-1][1].append(words)

    self.advances = text.strip().casefold() not in ("", INSTRUMENTAL.casefold())  # It has words, or tags of its own.
    self._lines = [LyricLine(INSTRUMENTAL, "", -1)] * BREAK_LINES
    for number, (name, rows) in enumerate(parts):
      self._lines += [LyricLine(name, words, number) for words in rows or [""] * BREAK_LINES * bool(name)]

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
    return next((role for role in TAGS if tag and normalize_name(tag[1:]).startswith(role)), None)

  def _line(self, number: int) -> LyricLine:
    return self._lines[max(number, 0) % len(self._lines)]


class SectionPrompts:
  """Makes the prompts of one piece, and keeps its tempo and key the same from section to section."""

  def __init__(self, opening: Prompt, roles: dict[str, str], lyrics_from_s: float):
    """`lyrics_from_s` is how far the lyrics have come at the start of the timeline."""
    self._roles = roles
    self._lyrics = LyricSchedule(opening.lyrics)
    self._lyrics_from_s = lyrics_from_s
    self._bpm, self._keyscale = opening.bpm, opening.keyscale

  def fix(self, bpm: int | None, keyscale: str | None) -> None:
    """The first tempo and the first key that are known hold for the whole piece, wherever the listener names no other."""
    self._bpm, self._keyscale = self._bpm or bpm, self._keyscale or keyscale

  def fix_from_analysis(self, grid: BeatGrid, key: Key) -> None:
    """Keeps the tempo and the key that were detected in the music, where the detection is confident."""
    bpm = round(grid.bpm) if grid.sure and grid.bpm else 0
    self.fix(bpm if BPM_RANGE[0] <= bpm <= BPM_RANGE[1] else None, key.name if key.sure else None)

  def sung_role(self, t_s: float) -> str | None:
    """The role that the lyrics name at this time on the timeline, if any."""
    return self._lyrics.role_at(self._lyrics_from_s + t_s)

  def prompt(self, asked: Prompt, role: str, start_s: float, stop_s: float) -> Prompt:
    """The prompt for the window that covers this part of the timeline, its prefix and guard included."""
    return msgspec.structs.replace(
      with_role(asked, self._roles[role]),
      lyrics=self._lyrics.between(self._lyrics_from_s + start_s, self._lyrics_from_s + stop_s, role),
      bpm=asked.bpm or self._bpm,
      keyscale=asked.keyscale or self._keyscale,
    )
