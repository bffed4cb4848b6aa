"""Converts openpilot's messages to readings. Run with openpilot's own Python, it prints them as JSON Lines.

It only reads, and openpilot cannot tell that it is there. It imports nothing of ace-tiny, so this one file is all that the car
needs. Forks change the schema, so any field may be absent.
"""

import contextlib
import importlib
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

ALERT_SERVICES = ("selfdriveState", "controlsState")  # The alert moved from the second to the first.
PLAN_SERVICES = ("modelV2", "drivingModelData", "lateralPlan", "lateralPlanDEPRECATED")  # each has held the lane change
SERVICES = ("carState", "carParams", "navInstruction", "navRoute", *ALERT_SERVICES, *PLAN_SERVICES)

QUEUE_STEMS = ("/dev/shm/msgq_", "/dev/shm/")  # the second before 2026
MIN_QUEUE_BYTES = 4096
NEXT_LAP = -1  # in place of a message's length
POLL_S = 0.02

STEER_RATIO, WHEELBASE_M = 15.0, 2.7  # of a middling car
UNDERSTEER = 0.0015  # for each (m/s)²
FORECAST_S = [10 * (index / 32) ** 2 for index in range(33)]
LANE_CHANGING = ("laneChangeStarting", "laneChangeFinishing")


def yaw_rate_from_steering(
  steering_deg: Any, speed_mps: Any, steer_ratio: float = STEER_RATIO, wheelbase_m: float = WHEELBASE_M
) -> Any:
  """The yaw rate of a bicycle model, for numbers or arrays."""
  return steering_deg * (math.pi / 180) / steer_ratio * speed_mps / (wheelbase_m * (1 + UNDERSTEER * speed_mps**2))


class OpenpilotTranslator:
  """Translates a stream of openpilot messages, and remembers the car, the route and the state of each service."""

  def __init__(self) -> None:
    self._car_geometry = STEER_RATIO, WHEELBASE_M
    self._has_steering_angle = False
    self._route, self._route_ends = 1, None
    self._alerts: dict[str, bool] = {}
    self._lanes: dict[str, str] = {}

  def fields(self, service: str, message: Any, valid: bool) -> dict[str, Any]:
    """Returns the fields of a reading, or none if the message carries nothing new."""
    try:
      if service == "carState":
        return self._car_state(message)
      if service in PLAN_SERVICES:
        return self._plan(service, message)
      if service in ALERT_SERVICES:
        return self._alert(service, message)
      if service == "navInstruction":
        return self._instruction(message) if valid else {"route": 0}
      if service == "navRoute":
        self._update_route(message.coordinates)
      elif service == "carParams" and message.steerRatio > 0 and message.wheelbase > 0:
        self._car_geometry = message.steerRatio, message.wheelbase
    except AttributeError:
      pass
    return {}

  def _car_state(self, state: Any) -> dict[str, Any]:
    """Few cars set yawRate, so the wheel comes first. Both are positive to the left."""
    steering_deg = getattr(state, "steeringAngleDeg", 0.0)
    self._has_steering_angle |= steering_deg != 0
    speed_mps = 0.0 if getattr(state, "standstill", False) else state.vEgo
    return {
      "speed_mps": speed_mps,
      "yaw_rate_rps": yaw_rate_from_steering(steering_deg, speed_mps, *self._car_geometry)
      if self._has_steering_angle
      else getattr(state, "yawRate", 0.0),
      "left_blinker": getattr(state, "leftBlinker", False),
      "right_blinker": getattr(state, "rightBlinker", False),
      "parked": str(getattr(state, "gearShifter", "")) == "park",
    }

  def _plan(self, service: str, plan: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if rates := getattr(plan, "orientationRate", None):
      # The model's z axis points down, so its yaw is positive to the right.
      fields["forecast"] = [(s, -rate) for s, rate in zip(list(getattr(rates, "t", ())) or FORECAST_S, rates.z, strict=False)]

    meta = getattr(plan, "meta", plan)
    side = str(meta.laneChangeDirection) if str(getattr(meta, "laneChangeState", "")) in LANE_CHANGING else "none"
    if side != self._lanes.get(service, "none"):  # A message that no longer carries it says "off" for ever.
      self._lanes[service] = fields["lane_change"] = side
    return fields

  def _alert(self, service: str, state: Any) -> dict[str, Any]:
    holder = getattr(state, "deprecated", state)
    sounds = getattr(state, "alertSound", "none"), getattr(state, "alertSound2DEPRECATED", getattr(holder, "alertSound2", "none"))
    alert = any(str(sound) != "none" for sound in sounds)
    if alert == self._alerts.get(service, False):
      return {}
    self._alerts[service] = alert
    return {"alert": alert}

  def _instruction(self, instruction: Any) -> dict[str, Any]:
    modifier = getattr(instruction, "maneuverModifier", "").lower()
    return {
      "route": self._route,
      "remaining_m": getattr(instruction, "distanceRemaining", None),
      "remaining_s": getattr(instruction, "timeRemaining", None),
      "maneuver_m": getattr(instruction, "maneuverDistance", None),
      "maneuver": "left" if "left" in modifier else "right" if "right" in modifier else "straight",
    }

  def _update_route(self, points: Any) -> None:
    """Counts a route as new only if its ends differ: the same one is sent again when the screen restarts."""
    ends: Any = [(points[index].latitude, points[index].longitude) for index in (0, len(points) - 1) if len(points)]
    self._route += ends != self._route_ends
    self._route_ends = ends


class QueueReader:
  """Reads one service's queue in shared memory, without subscribing to it.

  msgq gives each subscriber one of a queue's 15 slots, and does not take it back when the subscriber exits. When they run out it
  evicts every reader, openpilot's too, so each restart of a subscriber is a risk. This opens the file read-only instead.

  The file is a header and then a ring of messages, each after its length and padded to 8 bytes.
  """

  def __init__(self, service: str):
    prefix = os.environ.get("OPENPILOT_PREFIX")
    self._paths = [Path(f"{stem}{prefix}/{service}" if prefix else stem + service) for stem in QUEUE_STEMS]
    self._queue: tuple[int, int] | None = None  # the inode and size of the file that `_read_to` is about
    self._read_to = 0, 0  # laps of the ring, and an offset in it

  def latest(self) -> bytes | None:
    """Returns the newest message since the last call, if there is one."""
    for path in self._paths:
      with contextlib.suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        return self._latest(file.fileno())
    return None

  def _latest(self, file: int) -> bytes | None:
    stat = os.fstat(file)
    if stat.st_size < MIN_QUEUE_BYTES:  # Its publisher is only now making it.
      return None
    ring_start = _header_bytes(stat.st_size)
    ring_bytes = stat.st_size - ring_start
    start, end = self._read_to, _write_position(file)
    is_known = self._queue == (stat.st_ino, stat.st_size)
    self._queue, self._read_to = (stat.st_ino, stat.st_size), end

    def ahead(position: tuple[int, int]) -> int:
      return (position[0] - start[0]) * ring_bytes + position[1] - start[1]

    # A message takes at most a third of the ring, so within half of it the publisher cannot be writing over what is read here.
    if not (is_known and 0 < ahead(end) < ring_bytes // 2):
      return None
    (lap, offset), newest = start, None
    while (lap, offset) < end:
      length = int.from_bytes(_read_at(file, 8, ring_start + offset), "little", signed=True)
      if length == NEXT_LAP:
        lap, offset = lap + 1, 0
      elif 0 < length < ring_bytes - offset:
        newest = length, ring_start + offset + 8
        offset += (8 + length + 7) & -8
      else:
        return None
    message = _read_at(file, *newest) if newest else None
    return message if (lap, offset) == end and ahead(_write_position(file)) < ring_bytes // 2 else None


def _header_bytes(file_bytes: int) -> int:
  """The header is three words, and three more for each slot. Releases differ in their slots, but a ring is always whole KiB."""
  for size in range(file_bytes % 1024, 3 * 1024, 1024):
    if size > 24 and size % 24 == 0:
      return size
  raise SystemExit(f"A message queue of {file_bytes} bytes has a layout that this bridge does not know. It needs a later one.")


def _read_at(file: int, size: int, offset: int) -> bytes:
  if sys.platform == "win32":
    raise SystemExit("openpilot's message queues do not exist on Windows. Run this on the device.")
  return os.pread(file, size, offset)


def _write_position(file: int) -> tuple[int, int]:
  return divmod(int.from_bytes(_read_at(file, 8, 8), "little"), 1 << 32)


def main() -> None:
  """Prints a reading for each service's newest message, until interrupted."""
  try:
    messaging = importlib.import_module("openpilot.cereal.messaging")
  except ImportError:
    messaging = importlib.import_module("cereal.messaging")
  readers = {service: QueueReader(service) for service in SERVICES if service in messaging.SERVICE_LIST}
  translator = OpenpilotTranslator()

  while True:
    for service, reader in readers.items():
      if message := reader.latest():
        event = messaging.log_from_bytes(message)
        if fields := translator.fields(service, getattr(event, service), event.valid):
          print(json.dumps({"t": event.logMonoTime / 1e9, **fields}), flush=True)
    time.sleep(POLL_S)


if __name__ == "__main__":
  try:
    main()
  except ImportError as error:
    raise SystemExit(f"{error}. Run this with openpilot's Python, in openpilot's folder.") from None
  except (BrokenPipeError, KeyboardInterrupt):
    pass
