import numpy as np
import pytest

from ace_tiny.engine.tolerances import distance, limit

WANT = np.random.default_rng(0).standard_normal((1000, 64))


def passes(got, stage="dit", precision="fp32", want=WANT):
  return distance(got, want).share_of(limit(stage, precision)) <= 1


def test_the_three_measures_on_a_worked_example():
  found = distance(np.array([3.0, 0.0]), np.array([3.0, 4.0]))
  assert (found.rel_rmse, found.peak_rel, found.cosine) == pytest.approx((0.8, 1.0, 0.6))


@pytest.mark.parametrize(
  ("stage", "precision", "allowed"),
  [
    ("dit", "fp32", 1e-4),
    ("vae", "fp32", 1e-4),
    ("encoder", "int8", 1e-4),
    ("dit", "fp16", 3e-3),
    ("vae", "fp16", 1e-2),
    ("dit", "bf16", 3e-2),
    ("dit", "int8-storage", 3e-2),
    ("vae", "int8", 5e-2),
    ("latents from a seed", "fp32", 3e-4),
    ("audio from a seed", "fp32", 2e-3),
  ],
)
def test_a_gain_error_fails_just_past_the_limit_though_the_cosine_is_blind_to_it(stage, precision, allowed):
  assert passes(WANT * (1 + 0.99 * allowed), stage, precision) and not passes(WANT * (1 + 1.01 * allowed), stage, precision)


def test_one_wrong_value_fails_by_its_peak():
  got = WANT.copy()
  got[500, 7] += 0.01
  assert distance(got, WANT).rel_rmse < 1e-4 and not passes(got)


@pytest.mark.parametrize("got", [WANT * np.nan, WANT * np.inf, WANT * 0, WANT[:-1], WANT[:1]])
def test_what_cannot_be_measured_fails(got):
  assert not passes(got, precision="int8")


def test_token_ids_must_be_equal():
  ids = np.array([151_643] * 2048)
  assert passes(ids, "ids", want=ids) and not passes(ids + (np.arange(2048) == 5), "ids", want=ids)
