import random

import pytest

from ace_tiny.analysis.grid import BeatGrid
from ace_tiny.analysis.key import Key
from composer.drive.schema import DriveEvent
from composer.music.gestures import GESTURES, GesturePlanner
from composer.music.timeline import BeatMap


def beat_map(*stretches):
  """Each is its start, its tempo and its first downbeat."""
  whole = BeatMap()
  for start_s, bpm, first_s in stretches:
    whole = whole.spliced(start_s, BeatGrid(bpm, (first_s, first_s + 60 / bpm), confidence=1.0), Key(), 0.0)
  return whole


STEADY = beat_map((0, 120.0, 0.25))  # Bars begin at 0.25, 2.25 and so on.


def perform(script, beat=STEADY, until_s=120.0):
  planner, played = GesturePlanner(), []
  for event in [*(DriveEvent(*line) for line in script), DriveEvent(until_s, "end")]:
    while planner.next_s < event.t:
      played.append(planner.sustain(planner.next_s, beat))
    played.append(planner.answer(event, event.t, beat))
  return [gesture for gesture in played if gesture]


def slots(*arguments, **options):
  return [(gesture.name, round(gesture.beats_s[0], 3)) for gesture in perform(*arguments, **options)]


def test_a_signal_is_answered_within_a_beat_sustained_once_a_bar_and_released():
  sustain = [("signal_sustain", t) for t in (4.25, 6.25, 8.25)]
  assert slots([(1, "signal", "left"), (9, "signal_end", "left")]) == [("signal", 1.25), *sustain, ("signal_release", 9.25)]


def test_a_forgotten_signal_falls_silent_and_so_does_one_at_a_red_light():
  assert slots([(1, "signal", "left")])[-1] == ("signal_sustain", 18.25)
  waiting = slots([(1, "signal", "left"), (5, "stop"), (60, "go"), (63, "signal_end", "left")])
  assert [t for name, t in waiting if name == "signal_sustain"] == [4.25, 62.25]


@pytest.mark.parametrize(
  ("call", "answer", "names"),
  [
    ("curve", "apex", ["curve_fill", "curve_apex"]),
    ("lane_change", "lane_change_end", ["lane_call", "lane_answer"]),
    ("maneuver", "maneuver_end", ["maneuver_call", "maneuver_answer"]),
  ],
)
def test_an_answer_follows_its_call_and_needs_one(call, answer, names):
  first, second = perform([(1, call, "right"), (1.1, answer, "right"), (9, answer, "right")])
  assert [first.name, second.name] == names and first.side == second.side == "right"
  assert second.beats_s[0] >= first.beats_s[-1]


def test_a_forecast_fill_ends_at_the_apex():
  (fill,) = perform([(10, "curve", "left", None, 3.3)])
  assert fill.name == "curve_long_fill" and fill.beats_s[-1] == pytest.approx(13.3, abs=0.25)


def test_nothing_starts_under_an_alert():
  script = [(1, "signal", "left"), (3, "alert"), (4, "curve", "left"), (7, "alert_end"), (8, "apex", "left")]
  assert slots(script, until_s=9) == [("signal", 1.25), ("signal_sustain", 8.25)]


def test_with_no_sure_beat_a_gesture_does_not_wait_for_one():
  unsure = BeatMap().spliced(0, BeatGrid(120.0, (0.25, 0.75), confidence=0.4), Key(), 0)
  (gesture,) = perform([(1.3, "curve", "left")], unsure)
  assert not gesture.on_beat and gesture.beats_s[0] == pytest.approx(1.42)


def test_a_phrase_across_a_join_takes_the_next_sections_beats():
  (gesture,) = perform([(9.5, "maneuver", "left")], beat_map((0, 120.0, 0.25), (10, 100.0, 10.3)))
  assert gesture.beats_s == pytest.approx([9.75, 10.3, 10.9])


@pytest.mark.parametrize("seed", range(5))
def test_a_storm_of_events_stays_on_the_beat_and_under_the_rate(seed):
  rng = random.Random(seed)
  played = perform([(t / 20, rng.choice(list(GESTURES)), rng.choice(["left", "right"])) for t in range(400)], until_s=20)
  assert all(gesture.beats_s[0] > gesture.cause_s for gesture in played)
  assert max(abs(t % 0.5 - 0.25) for gesture in played for t in gesture.beats_s) < 0.001
  assert 10 < sum(gesture.name != "signal_sustain" for gesture in played) <= 2 * (5 + 20 / 2.5)
