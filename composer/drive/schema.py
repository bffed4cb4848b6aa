"""The two records of a drive: the `Reading` that every source produces, and the `DriveEvent` that is detected in readings.

docs/reference/drive-logs.md and drives.md describe their fields.
"""

from typing import Annotated, Literal

import msgspec

Side = Literal["left", "right"]

MAX_SPEED_MPS = 150.0
MAX_YAW_RATE_RPS = 40.0  # the full scale of a phone's gyro

Number = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]  # Bounds keep out NaN too.
YawRate = Annotated[float, msgspec.Meta(ge=-MAX_YAW_RATE_RPS, le=MAX_YAW_RATE_RPS)]  # left is positive
Forecast = Annotated[tuple[tuple[Annotated[float, msgspec.Meta(ge=0, le=60)], YawRate], ...], msgspec.Meta(max_length=256)]

EventKind = Literal[
  "speed",
  "stop",
  "go",
  "curve",
  "apex",
  "signal",
  "signal_end",
  "lane_change",
  "lane_change_end",
  "maneuver_ahead",
  "maneuver",
  "maneuver_end",
  "approach",
  "reroute",
  "alert",
  "alert_end",
  "arrival",
  "pause",
  "departure",
  "end",
]
RESTS: tuple[EventKind, ...] = ("arrival", "pause")  # Each lasts until a departure.


class Reading(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
  """The car's sensors at one time. A field that is left out was not measured this time, and keeps its last value."""

  t: Number = 0.0
  speed_mps: Annotated[float, msgspec.Meta(ge=-MAX_SPEED_MPS, le=MAX_SPEED_MPS)] | None = None
  yaw_rate_rps: YawRate | None = None
  heading_deg: Number | None = None  # clockwise from north
  latitude: Annotated[float, msgspec.Meta(ge=-90, le=90)] | None = None
  longitude: Annotated[float, msgspec.Meta(ge=-360, le=360)] | None = None
  forecast: Forecast | None = None  # pairs of seconds ahead and yaw rate
  left_blinker: bool | None = None
  right_blinker: bool | None = None
  lane_change: Side | Literal["none"] | None = None
  route: int | None = None  # changes with the route; 0 is none
  remaining_s: Number | None = None
  remaining_m: Number | None = None
  maneuver_m: Number | None = None
  maneuver: Side | Literal["straight"] | None = None
  parked: bool | None = None
  alert: bool | None = None


class DriveEvent(msgspec.Struct, frozen=True, omit_defaults=True):
  """Something that the car did or is about to do. It holds no location, so it is safe to keep and to share."""

  t: float  # when it became known, which is never before the reading that showed it
  kind: EventKind
  direction: Side | None = None
  speed_mps: float | None = None
  in_s: float | None = None  # until a forecast apex, a maneuver or the destination


def side_of(leftward: float) -> Side:
  return "left" if leftward > 0 else "right"


def change_of_side(t: float, start: EventKind, end: EventKind, before: Side | None, after: Side | None) -> list[DriveEvent]:
  """The events for a signal or a lane change that goes from one side, or from none, to another."""
  changes = ((end, before), (start, after))
  return [DriveEvent(t, kind, side) for kind, side in changes if side and before != after]
