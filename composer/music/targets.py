"""Tracks what the listener has asked for: the newest target, the one that is playing, and those queued between them."""

from dataclasses import replace

from composer.music.roles import AUTO
from composer.music.score import MusicTarget, Score
from composer.protocol.control import Coming


def without_drive(target: MusicTarget) -> MusicTarget:
  """The part of a target that the listener chose, without the roles that a drive has added."""
  return replace(target, arrangement=None)


def same_sound(one: MusicTarget | None, other: MusicTarget) -> bool:
  """Whether two targets differ in no more than their roles and names."""
  return one is not None and replace(one, role=other.role, state=other.state, arrangement=other.arrangement) == other


def revision_noise(draft: MusicTarget, wanted: MusicTarget) -> float:
  """How much of the draft a revision has to give up, from 0 for the back end's least to 1 for its most."""
  if replace(draft, blend=wanted.blend, weight=wanted.weight, adapter_scale=wanted.adapter_scale) != without_drive(wanted):
    return 1.0
  moved = abs(wanted.weight - draft.weight) if wanted.blend == draft.blend else max(wanted.weight, draft.weight)
  scales = [1.0 if target.adapter_scale is None else target.adapter_scale for target in (draft, wanted)]
  return min(1.0, moved + abs(scales[1] - scales[0]))


class TargetQueue:
  """Follows each target from when it is asked for, through its splice, until it is heard."""

  def __init__(self, score: Score):
    self.wanted = self._playing = score.opening
    self.on_bar = False  # The change to `wanted` should start on a downbeat.
    self.spliced: MusicTarget | None = None  # that of the timeline's last section
    self.first_new_frame = 0  # of the last change to be queued, which a section's splice comes a little before
    self._score = score
    self._may_cut = True
    self._turns = 0  # how many sections in a row have had the arrangement of `spliced`
    self._queued: list[tuple[int, MusicTarget]] = []  # the listener's changes, each with the frame of its splice

  def steer(self, target: MusicTarget, *, on_bar: bool) -> None:
    """Ask for a change. A drive's arrangement stays, unless the target holds a role."""
    self.wanted = replace(target, arrangement=self.wanted.arrangement if target.role == AUTO else None)
    self.on_bar = on_bar

  def append(self, target: MusicTarget) -> None:
    """From now on a target follows all that is queued, where `steer` would cut into it."""
    self.wanted = target
    self._may_cut = False

  def arrange(self, arrangement: tuple[str, ...] | None) -> bool:
    """Take a drive's choice of roles, which gives way to a role that the listener holds. Return whether it is a change."""
    arrangement = arrangement if self.wanted.role == AUTO else None
    if arrangement == self.wanted.arrangement:
      return False
    self.wanted = replace(self.wanted, arrangement=arrangement)
    self.on_bar = True
    return True

  def splice(self, at_frame: int, target: MusicTarget, first_new_frame: int = 0) -> None:
    """Note a new section, which replaces all that was queued after its start."""
    same_arrangement = self.spliced and self.spliced.arrangement == target.arrangement
    self._turns = self._turns + 1 if same_arrangement else 1
    self.spliced = target
    self._queued = [(frame, each) for frame, each in self._queued if frame < at_frame]
    if without_drive(target) != self.last:
      self._queued.append((at_frame, without_drive(target)))
      self.first_new_frame = first_new_frame

  def play_until(self, frame: float) -> None:
    while self._queued and self._queued[0][0] < frame:
      _, self._playing = self._queued.pop(0)

  def needs_cut(self, in_flight: MusicTarget | None) -> bool:
    """Whether the wanted target is neither being composed nor, if nothing is, at the end of the timeline."""
    return self._may_cut and self.wanted != (in_flight or self.spliced)

  @property
  def heard(self) -> bool:
    """Whether what the listener last asked for is playing."""
    return not self._queued and without_drive(self.wanted) == self._playing

  @property
  def revisable(self) -> bool:
    """Whether the listener asks for a change that keeps the tempo and key of all that is still to be played."""
    drafts = [self._playing, *(target for _, target in self._queued)]
    pulses = {(each.prompt.bpm, each.prompt.keyscale, each.prompt.timesignature) for each in (*drafts, self.wanted)}
    return len(pulses) == 1 and without_drive(self.wanted) != self.last

  @property
  def drive_role(self) -> str | None:
    """The role whose turn it is in a drive's arrangement, if there is one."""
    if not (roles := self.wanted.arrangement):
      return None
    return roles[self._turns % len(roles)] if self.spliced and self.spliced.arrangement == roles else roles[0]

  @property
  def last(self) -> MusicTarget:
    """The listener's last target to reach the timeline."""
    return self._queued[-1][1] if self._queued else self._playing

  @property
  def last_frame(self) -> int | None:
    """Where `last` is spliced, or None if it is playing."""
    return self._queued[-1][0] if self._queued else None

  def coming(self, in_s: float | None) -> Coming:
    """Describe how the wanted target differs from what is playing. A state's name stands for all that the state sets."""
    entered = self.wanted.state if self.wanted.state != self._playing.state else None
    before = self._score.state(entered)[0] if entered else self._playing
    changed = [new for old, new in zip(_words(before), _words(self.wanted), strict=True) if new != old]
    text = ", ".join(filter(None, [entered, *changed]))
    if not text:  # It takes back a change that has yet to land.
      entered = self.wanted.state
      text = self.wanted.state or self.wanted.prompt.caption
    return Coming(text=text, in_s=in_s, state=entered, role=self.wanted.role if self.wanted.role != before.role else None)


def _words(target: MusicTarget) -> tuple[str | None, ...]:
  prompt = target.prompt
  blend = f"{target.weight:.0%} {target.blend}" if target.blend else None
  scale = None if target.adapter_scale is None else f"scale {target.adapter_scale:g}"
  adapter = f"adapter {target.adapter}" if target.adapter else None
  return prompt.caption, target.role, prompt.keyscale, f"{prompt.bpm} bpm" if prompt.bpm else None, blend, adapter, scale
