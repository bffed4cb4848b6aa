"""The expected counts are those of PyTorch's FlopCounterMode on diffusers' full-size model, in GFLOP."""

import msgspec
import pytest

from ace_tiny.checkpoint import published
from ace_tiny.checkpoint.config import DitConfig, VaeConfig
from ace_tiny.checkpoint.tensor_shapes import vae_shapes
from evidence.benchmarks.continuation import workload

FORWARD, ONCE, OUTSIDE_THE_WINDOW, TIME_EMBEDDINGS, DECODED_FRAME = 1538.46, 53.69, 13.57, 0.12, 4.8741


@pytest.mark.parametrize("steps", [1, 8])
def test_the_dit_is_credited_only_with_what_it_must_compute(steps):
  want = ONCE + steps * (FORWARD - ONCE - OUTSIDE_THE_WINDOW - TIME_EMBEDDINGS)
  assert workload.dit_flop(msgspec.convert(published.TURBO_CONFIG, DitConfig), steps) / 1e9 == pytest.approx(want, rel=2e-5)


def test_a_decoded_frame():
  shapes = vae_shapes(msgspec.convert(published.VAE_CONFIG, VaeConfig))
  assert workload.decoder_flop(shapes) / 1e9 == pytest.approx(DECODED_FRAME, rel=2e-5)
