import numpy as np
import pytest

from ace_tiny.analysis.grid import BeatGrid
from composer import events
from composer.live.page_state import PageState
from composer.protocol.renderer import Sound
from tests.composer.rig import RATE

BLOCK = np.zeros((RATE // 50, 2), np.float32)


def splice(page, start_s, grid):
  rest = dict(serial=0, gain_db=0, trimmed=False, final=False, caption="x", role="plain", state=None)
  page.on_event(events.Spliced(at_sample=round(start_s * RATE), samples=10 * RATE, new_s=10, grid=grid, **rest))


def test_each_sure_beat_is_announced_once_and_ahead_and_a_cut_takes_the_later_ones():
  page = PageState()
  splice(page, 0, BeatGrid(120, tuple(np.arange(0.51, 10, 0.5)), confidence=1, beats_per_bar=3, first_downbeat=1))
  splice(page, 2.2, BeatGrid(60, tuple(np.arange(1.33, 10)), confidence=1))
  splice(page, 4, BeatGrid(90, tuple(np.arange(4.1, 10)), confidence=0.2))
  heads = range(len(BLOCK), 6 * RATE, len(BLOCK))
  announced = [(head / RATE, beat) for head in heads for beat in page.on_sound(Sound(BLOCK, head))]
  assert [now_s + beat.in_s for now_s, beat in announced] == pytest.approx([0.51, 1.01, 1.51, 2.01, 2.33, 3.33])
  assert [(beat.beat, beat.bpm) for _, beat in announced] == [(3, 120), (1, 120), (2, 120), (3, 120), (2, 60), (3, 60)]
  assert all(0.2 < beat.in_s <= 0.25 for _, beat in announced)
