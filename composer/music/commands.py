"""Works out what a `Steer` asks of the music: the new target, and the steps of a move that takes time. It reads no clock."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from ace_tiny.errors import BadInput
from composer.music.moves import Move
from composer.music.score import MusicTarget, Score, ScoreSettings
from composer.protocol.control import Steer
from composer.protocol.worker import NO_ADAPTER

MUSIC_FIELDS = ("caption", "role", "bpm", "key", "state", "weight", "intensity", "adapter", "adapter_scale")
MOVING_FIELDS = ("weight", "intensity", "adapter_scale")
MOVE_STEP_S = 0.5  # Each step has to be composed.


class Intensity(NamedTuple):
  """An intensity, and the level of the score that it holds."""

  value: float
  level: int


@dataclass(frozen=True)
class Change:
  """What a command makes of the music."""

  target: MusicTarget
  stinger: str | None = None  # of a state that it enters
  intensity: Intensity | None = None


def change(score: Score, current: MusicTarget, intensity: Intensity | None, steer: Steer) -> Change | None:
  """What `steer` does to the `current` target and `intensity`, or None if it leaves the music alone. Raises BadInput."""
  if all(getattr(steer, name) is None for name in MUSIC_FIELDS):
    return None
  blends = steer.weight is not None
  state, caption = (None, None) if blends else (steer.state, steer.caption)
  target, stinger = (current, None) if state is None else score.state(state)

  if steer.intensity is not None:
    intensity = Intensity(steer.intensity, score.intensity.level(steer.intensity, intensity.level if intensity else None))
    levelled, level_stinger = score.at_intensity(intensity.level, target)
    if state is None or levelled.state == target.state:  # A state that is named outright prevails.
      target, stinger = levelled, stinger or level_stinger
  if caption is not None:
    target = replace(target, state=None, blend=None, weight=0.0)
  ends_blend = current.blend and not (target.blend or _named_caption(score, steer))  # The intensity has changed the state.
  if steer.weight is not None and not ends_blend:
    target = _blended(target, _named_caption(score, steer), steer.weight)

  prompt = ScoreSettings(caption=caption, bpm=steer.bpm, key=steer.key).over(target.prompt)
  adapter = current.adapter if steer.adapter is None else steer.adapter
  scale = current.adapter_scale if steer.adapter is None else None if adapter == NO_ADAPTER else 1.0
  target = replace(
    target,
    prompt=score.intensity.with_layers(prompt, intensity.level) if intensity else prompt,
    role=target.role if steer.role is None else score.role(steer.role),
    arrangement=None,
    adapter=adapter,
    adapter_scale=scale if steer.adapter_scale is None else steer.adapter_scale,
  )
  return Change(target, stinger if target.state != current.state else None, intensity)


def _named_caption(score: Score, steer: Steer) -> str | None:
  return steer.caption if steer.caption is not None or steer.state is None else score.state(steer.state)[0].prompt.caption


def _blended(target: MusicTarget, caption: str | None, weight: float) -> MusicTarget:
  """A blend holds two captions, so a third takes the place of the weaker one."""
  if caption is None and target.blend is None:
    raise BadInput("There is no caption to weigh against the one that plays. Give a caption or a state with the weight.")
  ScoreSettings(caption=caption).over(target.prompt)  # It refuses a bad one.
  if caption not in (None, target.blend) and target.weight > 0.5:
    target = replace(target, prompt=ScoreSettings(caption=target.blend).over(target.prompt), state=None)
  return replace(target, blend=caption or target.blend, weight=weight)


@dataclass
class TimedMoves:
  """Turns a command with `over_s` into a series of commands without."""

  _moves: dict[str, Move] = field(default_factory=dict)  # by the field of `Steer` that each one sets
  _arrival: Steer | None = None  # the caption or state that a blend is moving over to
  _next_s: float = math.inf

  def after(
    self, steer: Steer, score: Score, current: MusicTarget, intensity: Intensity | None, now_s: float
  ) -> tuple["TimedMoves", Steer]:
    """The moves that go on after a command, and its first step. It ends any move of what it sets."""
    names_music = steer.caption is not None or steer.state is not None
    stops = {name: value for name in MOVING_FIELDS if (value := getattr(steer, name)) is not None}
    overridden = {"weight": names_music, "intensity": steer.state is not None, "adapter_scale": steer.adapter is not None}
    moves = {name: move for name, move in self._moves.items() if name not in stops and not overridden[name]}
    arrival = self._arrival if "weight" in moves else None
    if not steer.over_s:
      return TimedMoves(moves, arrival, self._next_s), steer

    if names_music and steer.weight is None:
      stops["weight"], arrival = 1.0, Steer(caption=steer.caption, state=steer.state, role=steer.role)
    if steer.adapter not in (None, NO_ADAPTER):
      stops.setdefault("adapter_scale", 1.0)
    scale = 1.0 if current.adapter_scale is None else current.adapter_scale
    starts = {
      "weight": current.weight if _named_caption(score, steer) in (None, current.blend) else 0.0,
      "intensity": intensity.value if intensity else _implied_intensity(score, current),
      "adapter_scale": scale if steer.adapter in (None, current.adapter) else 0.0,
    }
    begun = {name: Move(starts[name], stop, now_s, steer.over_s) for name, stop in stops.items()}
    first = msgspec.structs.replace(steer, **_values(begun, now_s))
    return TimedMoves(moves | begun, arrival, now_s + MOVE_STEP_S), first

  def due(self, now_s: float, current: MusicTarget) -> Steer | None:
    """The next step, if it is time for one. A move of the weight ends with its blend, as when an intensity changes the state."""
    if current.blend is None:
      self._moves.pop("weight", None)
      self._arrival = None
    if not self._moves or now_s < self._next_s:
      return None
    values = _values(self._moves, now_s)
    self._moves = {name: move for name, move in self._moves.items() if not move.is_over(now_s + MOVE_STEP_S)}
    self._next_s = now_s + MOVE_STEP_S
    step = Steer()
    if self._arrival and "weight" not in self._moves:
      step, self._arrival = self._arrival, None
      del values["weight"]
    return msgspec.structs.replace(step, **values)


def _values(moves: dict[str, Move], now_s: float) -> dict[str, float]:
  """Where each will be at the next step, which is about when this one is heard."""
  return {name: round(move.at(now_s + MOVE_STEP_S), 3) for name, move in moves.items()}


def _implied_intensity(score: Score, current: MusicTarget) -> float:
  """The lowest at which the score would play this music, for a move to start from."""
  for number, level in enumerate(score.intensity.levels):
    if score.at_intensity(number, current)[0] == current:
      return level.threshold
  return 0.0
