"""The VAE in windows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ace_tiny.engine import codec
from ace_tiny.units import FRAME_SAMPLES
from tests.material import case, rel_rmse


@given(st.integers(1, 500), st.integers(0, 12), st.integers(1, 100), st.data())
def test_windows_cover_each_frame_once_with_its_context(length, context, core, data):
  start = data.draw(st.integers(0, length - 1))
  stop, size, kept = data.draw(st.integers(start + 1, length)), core + 2 * context, []
  for begin, first, end in codec.windows(length, start, stop, size, context):
    assert 0 <= begin <= max(0, first - context)
    assert min(length, end + context) <= begin + size <= max(length, size)
    kept += range(first, end)
  assert kept == list(range(start, stop))


@pytest.mark.parametrize("window", [codec.DECODE_FRAMES, 375])
def test_any_window_gives_the_official_whole_decode(engine, window):
  official = case("vae_decode_long")
  pcm = np.concatenate(list(engine.codec.decode(official["latents"][0], window=window)))
  excerpts = np.stack([pcm[start : start + official["pcm"].shape[2]].T for start in official["pcm_starts"]])
  assert rel_rmse(excerpts, official["pcm"]) < 1e-5
  levels = np.sqrt(np.mean(pcm.T.reshape(2, -1, FRAME_SAMPLES) ** 2, axis=2))
  np.testing.assert_allclose(levels, official["pcm_frame_rms"], rtol=1e-5)


def test_the_encoder_in_windows_gives_the_official_whole_encode(engine, monkeypatch):
  monkeypatch.setattr(codec, "ENCODE_FRAMES", 15)
  official = case("vae_encode")
  assert rel_rmse(engine.encode(official["pcm"][0].T), official["mean"][0]) < 1e-5
