"""Drives whose events are known, because they are built from them."""

import math

import numpy as np

from composer.drive.event_feeds import detect_events
from composer.drive.schema import Reading
from composer.drive.sources.log_files import DriveLog

RADIUS_M = 6_371_000
# Seconds, the speed at their end in m/s, and degrees turned to the left.
ERRAND = [
  (5, 12, 0),
  (25, 12, 0),
  (6, 12, 90),
  (14, 12, 0),
  (6, 12, -90),
  (8, 12, 0),
  (6, 0, 0),
  (20, 0, 0),
  (6, 14, 0),
  (10, 14, 0),
]
ERRAND_EVENTS = [("curve", "left", 30, 36), ("curve", "right", 50, 56), ("stop", None, 69, 74), ("go", None, 90, 95)]


def road(legs=ERRAND, hz=10, speed=12.0, heading=30.0, east=179.999):
  """Arrays of time, speed, yaw rate (rad/s, left positive), compass heading, latitude and longitude."""
  speeds, rates = [], []
  for seconds, end_speed, degrees in legs:
    through = (np.arange(round(seconds * hz)) + 0.5) / round(seconds * hz)
    speeds.append(speed + (end_speed - speed) * through)
    rates.append(math.radians(degrees) / seconds * 2 * np.sin(np.pi * through) ** 2)
    speed = end_speed
  v, rate = np.concatenate(speeds), np.concatenate(rates)
  course = math.radians(heading) - np.cumsum(rate) / hz
  latitude = 48 + np.degrees(np.cumsum(v * np.cos(course)) / hz / RADIUS_M)
  longitude = east + np.degrees(np.cumsum(v * np.sin(course)) / hz / RADIUS_M / math.cos(math.radians(48)))
  return np.arange(len(v)) / hz, v, rate, np.degrees(course) % 360, latitude, (longitude + 180) % 360 - 180


def readings(legs=ERRAND, hz=10, speed=12.0, **fields):
  """`fields` are functions of the time."""
  t, v, rate, *_ = (column.tolist() for column in road(legs, hz, speed))
  return [
    Reading(t=now, **{"speed_mps": v[i], "yaw_rate_rps": rate[i]} | {name: value(now) for name, value in fields.items()})
    for i, now in enumerate(t)
  ]


def table(path, columns, separator=",", top="", spell=str):
  rows = [
    separator.join(map(spell, row)) for row in zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
  ]
  path.write_text(top + "\n".join([separator.join(columns), *rows]) + "\n")
  return path


def detected(source, *kinds, **options):
  recording = detect_events(source) if isinstance(source, list) else DriveLog(source, **options).recording
  return [event for event in recording.events if event.kind in (kinds or ("curve", "stop", "go", "arrival"))]


def assert_events(events, expected=ERRAND_EVENTS):
  assert [(event.kind, event.direction) for event in events] == [(kind, side) for kind, side, *_ in expected], events
  assert [event for event, (*_, start, end) in zip(events, expected, strict=True) if not start <= event.t <= end] == [], events
