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


def test_every_check_can_fail(tmp_path, monkeypatch):
  leaked = []

  def leak(event, section):
    if isinstance(event, events.Spliced):
      leaked.append(([object() for _ in range(200)], b"x" * (1 << 20), (tmp_path / "radio.toml").open()))

  monkeypatch.setattr(week, "SCORE", week.SCORE.replace("18:30", "00:30"))
  monkeypatch.setattr(week, "RTF", 1.5)
  monkeypatch.setattr(writer, "_store_latents", lambda path, rows: None)
  monkeypatch.setattr(week, "MAX_GROWTH", 0.01)
  station = week.Station(tmp_path, HOUR_S, None, [leak])
  station.play()
  report = week.judge(station)
  for _, _, file in leaked:
    file.close()
  assert report["failed"] == [check["name"] for check in report["checks"]]
