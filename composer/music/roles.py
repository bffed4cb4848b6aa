"""Section roles, such as verse and chorus, and the order that they come in: by default, or to suit a drive.

A role is a few words added to the caption, and a tag in the lyrics.
"""

import math
from collections.abc import Mapping

import msgspec

from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.drive.schema import DriveEvent

AUTO = "auto"  # not a role: the arrangement below picks one for each section
INTRO, OUTRO, PLAIN = "intro", "outro", "plain"
ROLES = {
  INTRO: "intro, sparse arrangement, setting the scene",
  "verse": "verse, steady groove, medium energy",
  "prechorus": "pre-chorus, building tension, rising energy",
  "chorus": "chorus, full arrangement, high energy",
  "bridge": "bridge, contrasting texture, lighter drums",
  OUTRO: "outro, winding down, final cadence",
  PLAIN: "",
}
TAGS = {  # for the lyrics field, which is where the model has learned to find them
  INTRO: "[Intro]",
  "verse": "[Verse]",
  "prechorus": "[Pre-Chorus]",
  "chorus": "[Chorus]",
  "bridge": "[Bridge]",
  OUTRO: "[Outro]",
}
ARRANGEMENT = ("verse", "prechorus", "chorus", "verse", "prechorus", "chorus", "bridge", "chorus")
CLOSING = (OUTRO,)  # the arrangement as a destination nears. The music goes on until the arrival.

# From a speed in m/s, the roles that take turns.
PACES = (
  (0.0, ("bridge", "verse")),
  (3.0, ("verse", "verse", "bridge")),
  (14.0, ("prechorus", "verse", "prechorus", "chorus")),
  (22.0, ("chorus", "chorus", "bridge")),
)
BEFORE_A_MANEUVER = ("prechorus", "chorus")
SMOOTHING_S = 10.0
HYSTERESIS_MPS = 1.0
HOLD_S = 20.0  # Each change may cost a section.


def with_role(prompt: Prompt, words: str) -> Prompt:
  """Adds a role's words to the caption."""
  return msgspec.structs.replace(prompt, caption=f"{prompt.caption.rstrip(' ,.')}, {words}") if words else prompt


def arranged_role(sections_before: int) -> str:
  """The role of the next section in the default arrangement."""
  return ARRANGEMENT[(sections_before - 1) % len(ARRANGEMENT)] if sections_before else INTRO


def normalize_name(name: str) -> str:
  """Normalises a name, so that it matches as people type it: Pre-Chorus is prechorus."""
  return "".join(character for character in name.casefold() if character not in " -_")


def match_name(kind: str, name: str, names: Mapping[str, object] | list[str]) -> str:
  """Returns the one of `names` that `name` matches, or raises BadInput. `kind` says what they are names of."""
  for known in names:
    if normalize_name(known) == normalize_name(name):
      return known
  cure = f"Use one of: {', '.join(names)}." if names else "Start `play` with a --score that names it."
  raise BadInput(f"There is no {kind} {name[:80]!r}. {cure}")


class DriveRoles:
  """Chooses the arrangement from a drive's speed and navigation."""

  def __init__(self) -> None:
    self._speed: tuple[float, float] | None = None  # when, and smoothed
    self._pace: int | None = None
    self._changed_t = -math.inf
    self._maneuver = self._approaching = self._resting = False

  @property
  def arrangement(self) -> tuple[str, ...] | None:
    """The roles that take turns now, or None until the drive has given a speed."""
    if self._resting:
      return (INTRO,)
    if self._approaching:
      return CLOSING
    return BEFORE_A_MANEUVER if self._maneuver else None if self._pace is None else PACES[self._pace][1]

  def update(self, event: DriveEvent) -> None:
    match event.kind:
      case "speed":
        self._update_pace(event.t, event.speed_mps or 0.0)
      case "maneuver_ahead" | "maneuver_end":
        self._maneuver = event.kind == "maneuver_ahead"
      case "approach" | "reroute":
        self._approaching, self._maneuver = event.kind == "approach", False
      case "arrival" | "pause" | "departure":
        self._resting, self._approaching, self._maneuver = event.kind != "departure", False, False

  def _update_pace(self, t: float, speed_mps: float) -> None:
    """Smooths the speed, and changes pace once it has clearly left the current one."""
    if self._speed:
      then, before_mps = self._speed
      speed_mps += (before_mps - speed_mps) * math.exp((then - t) / SMOOTHING_S)
    self._speed = t, speed_mps
    lowest, highest = (sum(speed_mps + by >= min_mps for min_mps, _ in PACES[1:]) for by in (-HYSTERESIS_MPS, HYSTERESIS_MPS))
    if self._pace is None or (not lowest <= self._pace <= highest and t - self._changed_t >= HOLD_S):
      self._pace, self._changed_t = sum(speed_mps >= min_mps for min_mps, _ in PACES[1:]), t
