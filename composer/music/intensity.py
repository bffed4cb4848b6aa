"""A score's map from an intensity of 0 to 1 onto states, roles and layers."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import msgspec

from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt, require_text
from composer.music.roles import AUTO, INTRO, match_name

HYSTERESIS = 0.02  # A level holds this far below its threshold, since each change may cost a section.
MAX_LEVELS = 64


class Level(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
  """An [[intensity]] table of a score file: what holds from a threshold upward."""

  threshold: Annotated[float, msgspec.Meta(ge=0, le=1)] = msgspec.field(name="from")
  state: str | None = None
  role: str | None = None
  layer: str | None = None  # words that are added to the caption


ROLE_LEVELS = tuple(Level(threshold=step / 4, role=role) for step, role in enumerate((INTRO, "verse", "prechorus", "chorus")))


@dataclass(frozen=True)
class IntensityMap:
  """Levels of intensity, rising from 0. A state or a role holds until a higher level names another, and layers add up."""

  levels: tuple[Level, ...] = ROLE_LEVELS

  @classmethod
  def of(cls, written: Sequence[Level], states: Iterable[str], roles: Iterable[str]) -> Self:
    if not written:
      return cls()
    if len(written) > MAX_LEVELS:
      raise BadInput(f"It has {len(written)} levels of intensity. Keep at most {MAX_LEVELS}.")
    levels: list[Level] = []
    for level in sorted(written, key=lambda level: level.threshold):
      if levels and levels[-1].threshold == level.threshold:
        raise BadInput(f"It has two levels of intensity from {level.threshold:g}. Merge them.")
      require_text("layer", level.layer or "")
      state = match_name("state", level.state, list(states)) if level.state else None
      role = match_name("role", level.role, [AUTO, *roles]) if level.role else None
      levels.append(Level(threshold=level.threshold, state=state, role=role, layer=(level.layer or "").strip(" ,.") or None))
    return cls(tuple(levels) if levels[0].threshold == 0 else (Level(threshold=0), *levels))

  def level(self, intensity: float, held: int | None = None) -> int:
    """The level that an intensity falls in. `held` is the last one, which a wobbling fader does not leave."""
    thresholds = [level.threshold for level in self.levels]
    level = max(0, bisect.bisect_right(thresholds, round(intensity, 6)) - 1)  # OSC's 0.7 is a float32, just under 0.7.
    return held if held == level + 1 and intensity > max(0, thresholds[level + 1] - HYSTERESIS) else level

  def state(self, level: int) -> str | None:
    """The state of a level. The lowest that is named also holds below its threshold."""
    nearest = (*self.levels[level::-1], *self.levels[level:])
    return next((each.state for each in nearest if each.state), None)

  def role(self, level: int) -> str | None:
    """The role of a level, or None if it is left to the state."""
    return next((each.role for each in self.levels[level::-1] if each.role or each.state), None)

  def with_layers(self, prompt: Prompt, level: int) -> Prompt:
    """Ends the caption with the layers of a level, in place of those of any other."""
    endings = ["".join(f", {each.layer}" for each in self.levels[: top + 1] if each.layer) for top in range(len(self.levels))]
    present = next((ending for ending in reversed(endings) if prompt.caption.endswith(ending)), "")
    return msgspec.structs.replace(prompt, caption=prompt.caption.removesuffix(present) + endings[level])
