"""Which of the listener's wishes is playing, which are queued behind it, and what a new one would change."""

from dataclasses import replace

from composer.music.score import MusicTarget, Score
from composer.protocol.control import Coming


def asked(wish: MusicTarget) -> MusicTarget:
  """Without what a drive has added."""
  return replace(wish, arrangement=None)


class TargetQueue:
  def __init__(self, score: Score):
    self._score, self._playing = score, score.opening
    self._queued: list[tuple[int, MusicTarget]] = []  # each with the frame of its splice

  def splice(self, at_frame: int, wish: MusicTarget) -> None:
    self._queued = [(frame, each) for frame, each in self._queued if frame < at_frame]
    if asked(wish) != self.last:
      self._queued.append((at_frame, asked(wish)))

  def play_until(self, frame: float) -> None:
    while self._queued and self._queued[0][0] < frame:
      _, self._playing = self._queued.pop(0)

  @property
  def last(self) -> MusicTarget:
    return self._queued[-1][1] if self._queued else self._playing

  @property
  def last_frame(self) -> int | None:
    """Where the last one is spliced, or None if it is playing."""
    return self._queued[-1][0] if self._queued else None

  def coming(self, wish: MusicTarget, in_s: float | None) -> Coming:
    """A state's name stands for all that the state sets."""
    entered = wish.state if wish.state != self._playing.state else None
    before = self._score.state(entered)[0] if entered else self._playing
    changed = [new for old, new in zip(_words(before), _words(wish), strict=True) if new != old]
    if not (text := ", ".join(filter(None, [entered, *changed]))):  # It takes back a change that has yet to land.
      entered, text = wish.state, wish.state or wish.prompt.caption
    return Coming(text=text, in_s=in_s, state=entered, role=wish.role if wish.role != before.role else None)


def _words(wish: MusicTarget) -> tuple[str | None, ...]:
  prompt = wish.prompt
  return prompt.caption, wish.role, prompt.keyscale, f"{prompt.bpm} bpm" if prompt.bpm else None
