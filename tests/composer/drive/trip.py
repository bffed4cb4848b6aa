"""Builds examples/trip.gpx: python -m tests.composer.drive.trip > examples/trip.gpx"""

import math

from tests.composer.drive.roads import road

# Seconds, the speed at their end in m/s, and degrees turned to the left.
TRIP = [
  *[(6, 0, 0), (7, 11, 0), (12, 12, 0)],  # away from the kerb at 6 s
  *[(4, 6, 0), (6, 6, 90), (6, 13, 0), (12, 13, 0)],  # a corner to the left, from 29 to 35 s
  *[(9, 12, -60), (10, 13, 0)],  # a bend to the right, from 53 to 62 s
  *[(7, 0, 0), (18, 0, 0)],  # a red light, from 79 to 97 s
  *[(8, 13, 0), (14, 25, 0), (12, 25, 0), (12, 25, 50), (14, 25, 0)],  # the open road, with a bend from 131 to 143 s
  *[(10, 13, 0), (8, 13, 0), (4, 6, 0), (6, 6, -90), (4, 8, 0), (8, 8, 0)],  # a corner to the right, from 179 to 185 s
  *[(6, 0, 0), (8, 0, 0)],  # home at 203 s
]
TRIP_EVENTS = [
  ("go", None, 6, 11),
  ("curve", "left", 29, 35),
  ("curve", "right", 53, 62),
  ("stop", None, 79, 82),
  ("go", None, 97, 102),
  ("curve", "left", 131, 143),
  ("curve", "right", 179, 185),
  ("stop", None, 203, 206),
  ("arrival", None, 210, 212),
]


def trip_gpx():
  t, *_, latitude, longitude = (column[::10].tolist() for column in road(TRIP, speed=0, east=11))
  points = [
    f'<trkpt lat="{north + 8e-6 * math.sin(s / 9):.6f}" lon="{east + 12e-6 * math.cos(s / 13):.6f}">'  # A fix wanders by a metre.
    f"<time>2024-05-01T09:{s // 60:02.0f}:{s % 60:02.0f}Z</time></trkpt>"
    for s, north, east in zip(t, latitude, longitude, strict=True)
  ]
  head = [
    '<?xml version="1.0" encoding="UTF-8"?>',
    '<gpx version="1.1" creator="ace-tiny" xmlns="http://www.topografix.com/GPX/1/1">',
    "<trk><name>A synthetic drive, on no real road</name><trkseg>",
  ]
  return "\n".join([*head, *points, "</trkseg></trk>", "</gpx>", ""])


if __name__ == "__main__":
  print(trip_gpx(), end="")
