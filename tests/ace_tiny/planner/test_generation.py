import numpy as np
import pytest

from ace_tiny.planner.generation import TokenSampler

CHANCES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])


@pytest.mark.parametrize(
  ("temperature", "top_k", "top_p", "want"),
  [
    (1, 0, 1, CHANCES),
    (0.5, 0, 0, CHANCES**2),
    (0, 0, 0.9, [0, 1, 0, 0, 0]),
    (1, 2, 1, [0, 4, 0, 3, 0]),
    (1, 99, 1, CHANCES),
    (1, 0, 0.75, [0, 40, 0, 30, 15]),  # The token that crosses it stays.
    (1, 3, 0.75, [0, 4, 0, 3, 0]),  # Top-k comes first, so two of its three make up 82%.
    (0.5, 0, 0.75, [0, 16, 0, 9, 0]),  # So does the temperature.
  ],
)
def test_how_often_each_token_is_drawn(temperature, top_k, top_p, want):
  sampler, want = TokenSampler(temperature, top_k, top_p, np.random.default_rng(0)), np.divide(want, sum(want))
  logits = np.append(np.log(CHANCES) + 500, -np.inf).astype(np.float32)
  *shares, masked = np.bincount([sampler(logits) for _ in range(2000)], minlength=6) / 2000
  assert shares == pytest.approx(want, abs=0.035) and np.array_equal(np.equal(shares, 0), want == 0) and not masked
