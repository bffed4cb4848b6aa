"""The prompt of each section: the listener's, with its role, its lines of the lyrics, and the piece's tempo and key."""

import msgspec

from ace_tiny.analysis.grid import Grid
from ace_tiny.analysis.key import Key
from ace_tiny.prompt import BPM_RANGE, Prompt
from composer.identity.roles import with_role
from composer.lyrics import Lyrics


class SectionPrompts:
  def __init__(self, opening: Prompt, roles: dict[str, str], lyrics_from_s: float):
    """`lyrics_from_s` is how far the lyrics have come at the start of the timeline."""
    self._roles, self._lyrics, self._lyrics_from_s = roles, Lyrics(opening.lyrics), lyrics_from_s
    self._bpm, self._keyscale = opening.bpm, opening.keyscale

  def fix(self, bpm: int | None, keyscale: str | None) -> None:
    """The first tempo and the first key that are known hold for the whole piece, wherever the listener names no other."""
    self._bpm, self._keyscale = self._bpm or bpm, self._keyscale or keyscale

  def fix_as_heard(self, grid: Grid, key: Key) -> None:
    bpm = round(grid.bpm) if grid.sure and grid.bpm else 0
    self.fix(bpm if BPM_RANGE[0] <= bpm <= BPM_RANGE[1] else None, key.name if key.sure else None)

  def sung_role(self, t_s: float) -> str | None:
    return self._lyrics.role_at(self._lyrics_from_s + t_s)

  def prompt(self, asked: Prompt, role: str, start_s: float, stop_s: float) -> Prompt:
    """For the window that covers this part of the timeline, its prefix and guard included."""
    return msgspec.structs.replace(
      with_role(asked, self._roles[role]),
      lyrics=self._lyrics.between(self._lyrics_from_s + start_s, self._lyrics_from_s + stop_s, role),
      bpm=asked.bpm or self._bpm,
      keyscale=asked.keyscale or self._keyscale,
    )
