"""The steering checks on made-up sound, whose changes lie at known places. Each check must be able to fail."""

import numpy as np
import pytest

from evidence.steering import checks

RATE = 48_000


def notes(seconds, partials):
  """A tune of eighth notes, whose timbre is its partials."""
  hz = np.resize([200, 300, 250, 400, 350], seconds * 4).repeat(RATE // 4)
  phase = 2 * np.pi * np.cumsum(hz) / RATE
  return sum(np.sin(k * phase) / k for k in partials).astype(np.float32)


DULL, BRIGHT = notes(18, (1, 2)), notes(18, (1, 5, 9))


def loudness(share_of_bright):
  """`share_of_bright` takes times in seconds."""
  share = share_of_bright(np.arange(len(DULL)) / RATE).astype(np.float32)
  return checks.band_loudness((0.2 * ((1 - share) * DULL + share * BRIGHT))[:, None].repeat(2, axis=1))


def failed(verdicts):
  return {name for name, verdict in verdicts.items() if verdict.status == "failed"}


@pytest.mark.parametrize("place_s", [8.3, 10.13])
def test_a_change_is_found_where_it_is(place_s):
  [change], bands = checks.changes_at([8.0], 18), loudness(lambda t_s: t_s > place_s)
  assert checks.change_place_s(bands, change) == pytest.approx(place_s, abs=0.03)
  assert checks.locating_error_s(bands, change) < 0.03


@pytest.mark.parametrize(
  ("heard_s", "promised_s", "error_s", "names"),
  [
    (0.45, 1.4, 0.05, set()),
    (0.55, 0.5, 0.05, {"latency"}),
    (-0.2, 0.3, 0.05, {"latency"}),
    (0.3, 1.4, 0.05, {"heard_in_s"}),
    (0.3, None, 0.05, {"heard_in_s"}),
    (0.3, 0.3, 0.2, {"locating"}),
  ],
)
def test_a_late_change_a_false_promise_and_a_poor_search_fail(heard_s, promised_s, error_s, names):
  assert failed(checks.latency_verdicts([heard_s], [promised_s], [error_s])) == names


@pytest.mark.parametrize(
  ("shares", "names"),
  [
    ([0, 0.1, 0.3, 0.5, 0.7, 0.9, 1], set()),
    ([0, 0, 0, 1, 1, 1, 1], {"step", "deviation"}),
    ([0, 0.2, 0.5, 0.3, 0.5, 0.7, 1], {"step_back"}),
    ([0] * 7, {"ends"}),
  ],
)
def test_only_a_steady_sweep_passes(shares, names):
  bands = loudness(lambda t_s: np.take(shares, (t_s // 2.5).astype(int), mode="clip"))
  first, *spans, last = [(2.5 * i, 2.5 * (i + 1)) for i in range(7)]
  assert failed(checks.sweep_verdicts(bands, first, last, [(i / 6, span) for i, span in enumerate(spans, 1)])) == names
