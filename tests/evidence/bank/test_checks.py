"""Each check of the bank's measurement must find the fault that it is for."""

import numpy as np
import pytest

from evidence.bank import looping
from evidence.bank.matching import longest_repeat, takeover_sample, to_mono
from evidence.bank.playing import judge_changes
from tests.composer.bank.conftest import bank, filled  # noqa: F401
from tests.composer.bank.rig import CALM, RATE, WILD, song
from tests.composer.conftest import cache  # noqa: F401


def test_a_repeat_is_found_at_another_gain_and_under_a_stinger():
  once = to_mono(song(103)[0])[: 39 * RATE]
  again = once[7 * RATE + 321 :][: 31 * RATE] // 2
  again[12 * RATE : 14 * RATE] += once[: 2 * RATE] // 2
  assert longest_repeat(np.concatenate([once, again])) == pytest.approx((31, 39), abs=0.5)


@pytest.mark.parametrize(("wait_s", "off_s", "failed"), [(0.3, 0, []), (0.75, 0.2, ["changes", "on_beat"]), (9, 0, ["changes"])])
def test_a_change_is_timed_in_the_samples(bank, wait_s, off_s, failed):  # noqa: F811
  leaving, coming = (to_mono(bank.read(bank.clips(target)[0]).pcm) for target in (CALM, WILD))
  join = round((bank.read(bank.clips(CALM)[0]).rows[0, 0] / -25 + song(103)[1][28] + off_s) * RATE)
  output = np.concatenate([leaving[:join], coming[RATE:] // 2])
  verdicts = judge_changes(bank, output, [("calm", "wild", join - round(wait_s * RATE))])
  assert [name for name, verdict in verdicts.items() if verdict.status == "failed"] == failed
  assert verdicts["changes"].detail["median_s"] == pytest.approx(wait_s if wait_s < 9 else 0, abs=0.005)


def test_a_join_is_found_where_both_sides_share_a_louder_note():
  note, one, other = np.random.default_rng(0).normal(0, [[2000], [300], [300]], (3, 3 * RATE))
  leaving, coming = (note + one).astype(np.int16), (note + other).astype(np.int16)
  output = np.concatenate([leaving[:70_000], coming[70_000:]])
  assert takeover_sample(output, coming, leaving) == pytest.approx(70_000, abs=10)


def test_librosa_notices_a_click_and_a_slip():
  pytest.importorskip("librosa", reason="needs the reference extra")
  pcm, beats_s = song(103)
  loop = pcm[round((beats_s[4] - 0.01) * RATE) : round((beats_s[36] - 0.01) * RATE), 0]
  assert looping.slips_s(loop, 103)[0] < looping.MAX_SLIP_S < looping.slips_s(loop[: -RATE // 20], 103)[0]
  at, limit = len(loop) // 2 + RATE // 8, looping.MAX_CLICK_RATIO
  assert looping.click_ratio(loop[:at], loop[at:]) < limit < looping.click_ratio(loop[:at], loop[at + 999 :])
