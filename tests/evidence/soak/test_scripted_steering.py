"""The measuring of steering delay, on sound and events whose delays are known."""

from collections import Counter

import numpy as np
import pytest

from ace_tiny.prompt import Prompt
from composer import Steered, events
from composer.backends.base import GEOMETRY
from evidence.soak import checks
from evidence.soak.plan import SoakPlan
from evidence.soak.run import CAPTION_AT_S, MUTE_AT_S, ScriptedSteering, SoakRecord
from tests.composer.rig import RATE


class FakeClient:
  def __init__(self, address):
    pass

  def steer(self, **change):
    return Steered(3.0)


def record(monkeypatch, mute_after_s, caption_after_s):
  monkeypatch.setattr("evidence.soak.run.Client", FakeClient)
  steering = ScriptedSteering("", 30)
  for second in range(1, 31):
    pcm = np.full((RATE, 2), 0.2, np.float32)
    if second == MUTE_AT_S + 1:
      pcm[round(mute_after_s * RATE) :] /= 1000
    steering.add(pcm, second * RATE)
  (caption,), start_frame = steering.captions, round((CAPTION_AT_S + caption_after_s) * 25)
  section = {"samples": 29 * RATE, "new_s": 29, "gain_db": 0, "trimmed": False, "final": False, "role": "verse", "state": None}
  request = {"prompt": Prompt(caption), "seed": 0, "prefix_frames": 75, "window_frames": 500, "final": False}
  log = [
    events.WorkerReady(geometry=GEOMETRY, provenance={}, after_s=0),
    events.Spliced(serial=1, at_sample=0, caption="the first", **section),
    events.Requested(t_s=4.0, serial=2, start_frame=start_frame, **request),
    events.Spliced(t_s=5.0, serial=2, at_sample=(start_frame - 24) * 1920, caption=caption, **section),
  ]
  return SoakRecord(
    events=log,
    plan=SoakPlan(backend=None, seconds=30),
    audio=None,
    features=None,
    steering=steering,
    lives={},
    orphans=0,
    fired=Counter(),
    wall_s=0,
    cpu_percents=[],
  )


@pytest.mark.parametrize(("mute_after_s", "caption_after_s", "status"), [(0.04, 2.6, "passed"), (0.06, 2.8, "failed")])
def test_delays_are_held_to_their_limits(monkeypatch, mute_after_s, caption_after_s, status):
  run = record(monkeypatch, mute_after_s, caption_after_s)
  gain, caption = checks.gain(run), checks.caption(run)
  assert (gain.status, gain.value) == (status, pytest.approx(mute_after_s, abs=1e-3))
  assert (caption.status, caption.value, caption.limit) == (status, pytest.approx(caption_after_s), pytest.approx(2.7))
