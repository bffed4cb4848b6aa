import numpy as np
import pytest

from ace_tiny.errors import BadInput
from composer.drive.sources import csv_table
from composer.drive.sources.log_files import DriveLog
from tests.composer.drive.roads import ERRAND_EVENTS, assert_events, detected, road

T, V, _, _, LATITUDE, LONGITUDE = road(hz=1)
CAR_SCANNER = '"SECONDS";"PID";"VALUE";"UNITS";', '"{t}";"{name}";"{value}";"{unit}";'
OTHERS = [("Engine RPM", 900 + 90 * V, "rpm"), ("Average speed", np.cumsum(V) / (T + 1), "km/h"), ("Run time", 9 * T, "s")]
SPEED = ("Vehicle speed", 3.6 * V, "km/h")


@pytest.fixture
def save(tmp_path):
  def write(sensors, layout=CAR_SCANNER, start_s=64_676, order=sorted):
    rows = [(t + at / 50, i, *sensor) for at, sensor in enumerate(sensors) for i, t in enumerate(T)]
    lines = [
      layout[1].format(
        t=round((start_s + t) % 86_400, 2), name=name, value=values[i], unit=unit, lat=LATITUDE[i], lon=LONGITUDE[i]
      )
      for t, i, name, values, unit in order(rows)
      if np.isfinite(values[i])
    ]
    (tmp_path / "obd.csv").write_text("\n".join([layout[0], *lines]))
    return tmp_path / "obd.csv"

  return write


@pytest.mark.parametrize(
  ("speed", "options"),
  [
    (SPEED, {}),
    (SPEED, {"start_s": 86_350}),
    (SPEED, {"order": list}),
    (("Fahrzeuggeschwindigkeit", V / 0.44704, "mph"), {}),
    (("Скорость автомобиля", 3.6 * V, "км/ч"), {}),
    (("010D", 3.6 * V, ""), {"layout": ("time,pid,value", "{t},{name},{value}")}),
    (("SPEED", 3.6 * V, "kph"), {"layout": ("Exported time,now\nCommand,Value,Timestamp", "{name},{value} {unit},{t}")}),
    (("vehicleSpeed", V, "m/s"), {"layout": ("t\tsignal\tunit\treading", "{t}\t{name}\t{unit}\t{value}")}),
  ],
  ids=["Car Scanner", "midnight", "sensor by sensor", "German", "Russian", "codes", "units in cells", "signals"],
)
def test_one_reading_a_row(save, speed, options):
  path = save([*OTHERS, speed, ("Speed (GPS)", 3.6 * V + 9, "km/h")] if "order" in options else [*OTHERS, speed], **options)
  assert_events(detected(path), ERRAND_EVENTS[2:])
  assert DriveLog(path).recording.top_speed_mps == pytest.approx(14)


def test_positions_beside_each_reading_or_as_readings_give_curves(save):
  assert_events(
    detected(save([*OTHERS, SPEED], (CAR_SCANNER[0] + '"LATITUDE";"LONGTITUDE";', CAR_SCANNER[1] + '"{lat}";"{lon}";')))
  )
  assert_events(detected(save([("GPS longitude", LONGITUDE, "°"), SPEED, ("GPS latitude", LATITUDE, "°")])))


def test_a_sensor_that_first_answers_late(save, monkeypatch):
  monkeypatch.setattr(csv_table, "CHUNK_ROWS", 16)
  assert_events(detected(save([*OTHERS, ("Vehicle speed", np.where(T < 40, np.nan, 3.6 * V), "km/h")])), ERRAND_EVENTS[2:])


def test_a_name_that_means_nothing_can_be_chosen(save):
  path = save([*OTHERS, ("Nopeus", 3.6 * V, "km/h")])
  with pytest.raises(BadInput, match="No column holds a speed"):
    DriveLog(path)
  assert_events(detected(path, columns=["speed=Nopeus"]), ERRAND_EVENTS[2:])
