from datetime import datetime

import pytest

from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.music.roles import ROLES
from composer.music.schedule import parse_days, parse_duration_s
from composer.music.score import read_score

STATES = "\n[states.a]\n[states.b]\n[states.c]\n"


@pytest.fixture
def schedule(tmp_path):
  def read(entries, zone="europe/berlin"):
    (tmp_path / "radio.toml").write_text(f'timezone = "{zone}"\nschedule = [{entries}]{STATES}')
    return read_score(str(tmp_path / "radio.toml"), Prompt("jazz"), ROLES).schedule

  return read


def utc(text):
  return datetime.fromisoformat(f"2026-{text}+00:00").timestamp()


def slots(schedule, start, count):
  found = [schedule.at(utc(start))]
  while len(found) < count:
    found.append(schedule.at(found[-1].end_s))
    assert found[-1].start_s == found[-2].end_s and schedule.at(found[-1].start_s - 0.001) == found[-2]
  return [(slot.state, slot.start_s) for slot in found]


def test_a_daypart_holds_across_midnight_and_the_days_that_have_none(schedule):
  week = schedule('{at = "22:00", state = "b", days = "Mon-Fri"}, {at = "6am", state = "a", days = "weekdays"}')
  want = [("b", utc("01-08 21:00")), ("a", utc("01-09 05:00")), ("b", utc("01-09 21:00")), ("a", utc("01-12 05:00"))]
  assert slots(week, "01-09 00:30", 4) == want  # The 9th is a Friday.


def test_a_time_that_the_clocks_skip_comes_as_they_change(schedule):
  """The EU changes its clocks at 01:00 UTC on the last Sundays of March and October."""
  night = schedule('{at = "1:00", state = "a"}, {at = "2:30", state = "b"}, {at = "3:15", state = "c"}')
  assert slots(night, "03-29 00:10", 3) == [("a", utc("03-29 00:00")), ("b", utc("03-29 01:00")), ("c", utc("03-29 01:15"))]


def test_a_time_that_the_clocks_repeat_comes_once(schedule):
  night = schedule('{at = "2:10", state = "a"}, {at = "2:30", state = "b"}, {at = "3:00", state = "c"}')
  assert slots(night, "10-25 00:15", 3) == [("a", utc("10-25 00:10")), ("b", utc("10-25 00:30")), ("c", utc("10-25 02:00"))]
  assert night.at(utc("10-25 01:15")).state == "b"  # 2:15 for the second time


def test_a_rotation_fills_its_daypart_and_is_cut_by_the_next(schedule):
  day = schedule('{at = 9, state = "a", for = "25 min"}, {state = "b", for = "5m"}, {at = 09:40:00, state = "c"}', "UTC")
  want = [("a", "09:00"), ("b", "09:25"), ("a", "09:30"), ("c", "09:40")]
  assert slots(day, "06-01 09:01", 4) == [(state, utc(f"06-01 {at}")) for state, at in want]


def test_a_rotation_keeps_its_place_whenever_it_is_started(schedule):
  hourly = schedule('{state = "a", for = "0.75 h"}, {state = "b", for = "15 minutes"}')
  assert slots(hourly, "06-01 13:50", 2) == [("b", utc("06-01 13:45")), ("a", utc("06-01 14:00"))]
  assert hourly.at(hourly.origin_s) == ("a", hourly.origin_s, hourly.origin_s + 2700)


def test_times_as_people_type_them(schedule):
  quoted = ["18:30", "18.30", "18h30", "1830", "6:30 PM", "6.30p.m.", " 18:30:00 ", "18:30 Uhr"]
  spellings = {"18:30": ["18:30", "6:30 pm", "18:30:00", *(f'"{text}"' for text in quoted)], "06:05": ["6:05", '"605"']}
  spellings |= {"00:00": ['"12 am"', '"midnight"', '"24:00"', "0", "24"], "12:00": ['"12pm"', '"Noon"', "12"]}
  for want, texts in spellings.items():
    for text in texts:
      assert schedule(f'{{at = {text}, state = "a"}}', "UTC").at(utc("06-01 23:00")).start_s == utc(f"06-01 {want}"), text


def test_days_and_durations_as_people_type_them():
  assert all(parse_days(days) == {5, 6} for days in ("Weekends", "sat, sun", "Sa Su", "Saturday and Sunday", ["sat", "Sundays"]))
  assert parse_days("Fri – Mon") == parse_days("friday to monday") == {4, 5, 6, 0}
  assert {parse_duration_s(text) for text in ("90 min", "1h30m", "1.5 Hours", "1,5 h", "5400s", "1 hr 30 mins")} == {5400}


@pytest.mark.parametrize(
  ("entries", "cause"),
  [
    ('{at = 1110, state = "a"}', "1110 could mean more than one time"),  # what YAML makes of 18:30
    ('{at = 18.30, state = "a"}', "in quotes"),
    ('{at = "25:00", state = "a"}', "not a time of day"),
    ('{at = "13 pm", state = "a"}', "not a time of day"),
    ('{at = 6, state = "z"}', "no state 'z'"),
    ('{at = 6, state = "a", days = "t"}', "does not name days"),
    ('{at = 6, state = "a"}, {at = "6:00", state = "b", days = "sun"}', "two entries for 06:00 on Sunday"),
    ('{state = "a", for = 25}', "not a duration with a unit"),
    ('{state = "a", for = "1:30"}', "not a duration with a unit"),
    ('{state = "a", for = "0 s"}', "out of range"),
    ('{state = "a", for = "1 h"}, {state = "b"}', "when 'b' ends"),
    ('{at = 6, state = "a", for = "1 h"}', "what follows 'a'"),
    ('{state = "a", for = "1 h"}, {at = 6, state = "b"}', "first entry"),
  ],
)
def test_a_doubtful_schedule_is_refused_with_its_cause(schedule, entries, cause):
  with pytest.raises(BadInput, match=cause):
    schedule(entries)


def test_an_unknown_zone_is_refused(schedule):
  with pytest.raises(BadInput, match="no time zone 'Berlin time'"):
    schedule('{at = 6, state = "a"}', "Berlin time")
