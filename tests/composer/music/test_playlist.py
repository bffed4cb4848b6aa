"""The schedule and the queue of requests, second by second."""

import pytest

from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.music.playlist import Playlist, QueuedRequest
from composer.music.schedule import Schedule, ScheduleEntry
from composer.music.score import MusicTarget
from composer.protocol.control import MAX_QUEUE, Steer

BEFORE = MusicTarget(Prompt("before"))
ROTATION = Schedule.of([ScheduleEntry(state=name, duration="100 s") for name in "ab"], "UTC", "ab")
ONE, TWO = (QueuedRequest(Steer(caption=caption), hold_s=60) for caption in ("one", "two"))


def changes(playlist, seconds, *, heard_after_s=0):
  found = {}
  for second in seconds:
    heard = second > max(found, default=0) + heard_after_s - 1
    if due := playlist.due(second, ROTATION.origin_s + second, BEFORE, heard):
      found[second] = due
  return found


def test_the_schedule_acts_only_as_a_slot_begins_and_follows_a_jump_of_the_clock():
  assert changes(Playlist(ROTATION, ROTATION.origin_s), [*range(250), 10_150, 10_151]) == {100: "b", 200: "a", 10_150: "b"}


def test_requests_play_in_turn_and_then_the_schedules_state_of_that_moment():
  playlist = Playlist(ROTATION, ROTATION.origin_s)
  assert [playlist.add(request, 0) for request in (ONE, TWO)] == [0, 60] and playlist.names == ("one", "two")
  assert changes(playlist, range(201), heard_after_s=1) == {0: ONE, 61: TWO, 122: "b", 200: "a"}


def test_a_request_is_held_from_when_it_is_heard_and_then_the_music_before_it_returns():
  playlist = Playlist(None, None)
  playlist.add(ONE, 0)
  assert changes(playlist, range(200), heard_after_s=45) == {0: ONE, 105: BEFORE}


def test_the_end_of_a_request_does_not_undo_what_the_listener_has_since_chosen():
  playlist = Playlist(None, None)
  playlist.add(ONE, 0)
  changes(playlist, range(10))
  playlist.on_steered()
  assert not changes(playlist, range(10, 200))


def test_a_slot_that_began_during_a_request_does_not_undo_it_either():
  playlist = Playlist(ROTATION, ROTATION.origin_s)
  playlist.add(ONE, 90)
  changes(playlist, range(90, 110))
  playlist.on_steered()
  assert changes(playlist, range(110, 201)) == {200: "a"}


@pytest.mark.parametrize("cleared", [False, True])
def test_what_the_listener_chose_while_requests_waited_comes_back(cleared):
  playlist = Playlist(ROTATION if cleared else None, ROTATION.origin_s)
  for request in (ONE, TWO):
    playlist.add(request, 0)
  changes(playlist, range(10))
  playlist.on_steered()
  if cleared:
    playlist.clear()
  assert list(changes(playlist, range(10, 100 if cleared else 200)).values()) == ([] if cleared else [TWO, BEFORE])


def test_a_full_queue_refuses_until_it_is_cleared():
  playlist = Playlist(None, None)
  for _ in range(MAX_QUEUE):
    playlist.add(ONE, 0)
  with pytest.raises(BadInput, match="full"):
    playlist.add(TWO, 0)
  playlist.clear()
  assert playlist.add(TWO, 0) == 0
