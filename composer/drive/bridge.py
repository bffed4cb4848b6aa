"""Converts openpilot's messages to readings. Run with openpilot's own Python, it prints them as JSON Lines.

It only subscribes. It imports nothing of ace-tiny, so this one file is all that the car needs. Forks change the schema, so any
field may be absent.
"""

import importlib
import json
import math
from typing import Any

ALERT_SERVICES = ("selfdriveState", "controlsState")  # The alert moved from the second to the first.
PLAN_SERVICES = ("modelV2", "drivingModelData", "lateralPlan", "lateralPlanDEPRECATED")  # each has held the lane change
SERVICES = ("carState", "carParams", "navInstruction", "navRoute", *ALERT_SERVICES, *PLAN_SERVICES)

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


def main() -> None:
  """Prints a reading for each of openpilot's messages, until interrupted."""
  try:
    messaging = importlib.import_module("openpilot.cereal.messaging")
  except ImportError:
    messaging = importlib.import_module("cereal.messaging")
  services = [service for service in SERVICES if service in messaging.SERVICE_LIST]
  master, translator = messaging.SubMaster(services), OpenpilotTranslator()

  while True:
    master.update(1000)
    for service in services:
      if master.updated[service] and (fields := translator.fields(service, master[service], master.valid[service])):
        print(json.dumps({"t": master.logMonoTime[service] / 1e9, **fields}), flush=True)


if __name__ == "__main__":
  try:
    main()
  except ImportError as error:
    raise SystemExit(f"{error}. Run this with openpilot's Python, in openpilot's folder.") from None
  except (BrokenPipeError, KeyboardInterrupt):
    pass
