from types import SimpleNamespace

import psutil
import pytest

from composer import events
from composer.archive import retention, writer
from composer.archive.retention import Retention
from evidence import week

HOUR_S = 3600


@pytest.fixture(autouse=True)
def coarse(monkeypatch):
  """An hour keeps only 18 sections, so each one counts."""
  monkeypatch.setattr(week, "READINGS", 42)
  monkeypatch.setattr(week, "OUTAGE_S", 5)
  monkeypatch.setattr(week, "MAX_GROWTH", 0.3)
  monkeypatch.setattr(retention, "MIN_STEP_S", 40)
  monkeypatch.setattr(writer, "sync_to_disk", lambda path: None)


def test_an_hour_of_radio_is_flat(tmp_path):
  station = week.Station(tmp_path, HOUR_S, Retention(max_age_s=HOUR_S / 7))
  station.play()
  report = week.judge(station)
  assert report["failed"] == []
  assert report["sections"] > 100 and station.counts["requests"] == 1


def test_the_least_readings_show_a_slow_leak_at_the_limits_of_a_week(monkeypatch):
  monkeypatch.undo()

  def failed(bytes_an_hour, objects_an_hour):
    """Five days, in which every third reading meets retention at work."""
    extra = [
      (hour * bytes_an_hour + 9e6 * (hour % 3 == 0), hour * objects_an_hour + 6e4 * (hour % 3 == 0)) for hour in range(120)
    ]
    readings = [week.Reading(0, 4, 126e6 + size, 230_000 + objects, 10, 0, 0) for size, objects in extra]
    return [name for name, verdict in week.memory_checks(readings).items() if verdict.status == "failed"]

  assert failed(0, 0) == []
  assert failed(130 * 1000, 130 // 4) == ["memory", "objects"]  # An hour has 130 sections: 1 kB from each, an object from four.


def test_every_check_can_fail(tmp_path, monkeypatch):
  leaked = []

  def leak(event, section):
    if isinstance(event, events.Spliced):
      leaked.append(([object() for _ in range(200)], (tmp_path / "radio.toml").open()))

  # The real figure may fall meanwhile, by what other tests have left.
  monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=(100 + len(leaked)) << 20))
  monkeypatch.setattr(week, "SCORE", week.SCORE.replace("18:30", "00:30"))
  monkeypatch.setattr(week, "RTF", 1.5)
  monkeypatch.setattr(writer, "_store_latents", lambda path, rows: None)
  monkeypatch.setattr(week, "MAX_GROWTH", 0.01)
  station = week.Station(tmp_path, HOUR_S, None, [leak])
  station.play()
  report = week.judge(station)
  for _, file in leaked:
    file.close()
  assert report["failed"] == [check["name"] for check in report["checks"]]
