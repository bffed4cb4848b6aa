"""Folding events into a status."""

from composer import events
from composer.protocol.worker import Timing
from composer.status import StatusTracker


def composed(serial):
  return events.Composed(serial=serial, timing=Timing(14.0), busy_s=14.0, peak_host_bytes=0, device_bytes=0)


def spliced(serial):
  place = {"at_sample": serial * 28 * 48_000, "samples": 28 * 48_000, "new_s": 28.0}
  return events.Spliced(serial=serial, **place, gain_db=0, trimmed=False, final=False, caption="", role="verse", state=None)


def test_a_sections_time_counts_only_once_its_music_is_kept_or_dropped():
  """In between, a machine twice as fast as the music would be told that it cannot keep up."""
  tracker, rtfs = StatusTracker.of([composed(0), spliced(0)]), []
  for event in composed(1), spliced(1), composed(2), events.Rejected(2, "it is silent"):
    tracker(event)
    rtfs.append(tracker.status().rtf)
  assert rtfs == [0.5, 0.5, 0.5, 0.75]
