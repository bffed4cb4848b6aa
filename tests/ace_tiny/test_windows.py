"""The VAE in windows, and the sampler's edges."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.checkpoint.locate import locate
from ace_tiny.engine import codec
from ace_tiny.engine.engine import Engine
from ace_tiny.kernels import internals
from ace_tiny.prompt import Prompt
from ace_tiny.sampling.sampler import Repaint, schedule
from ace_tiny.units import FRAME_SAMPLES
from tests.material import case, rel_rmse


@pytest.fixture(scope="module")
def engine():
  choice = ModelChoice("miniature", precision="fp32", kernels="tuned")
  return Engine(locate(choice), choice)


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


def test_turbo_schedule():
  assert schedule(8, 3.0) == pytest.approx([1, 21 / 22, 9 / 10, 5 / 6, 3 / 4, 9 / 14, 1 / 2, 3 / 10, 0])


def test_the_blend_shrinks_to_the_frames_there_are():
  weights = Repaint(np.zeros((20, 1), np.float32), 3, 6).blend(np.ones((20, 1), np.float32))
  assert weights.ravel().tolist() == pytest.approx([1 / 4, 2 / 4, 3 / 4, 1, 1, 1, *(n / 13 for n in range(12, 0, -1)), 0, 0])


def test_a_new_caption_runs_only_kernels_that_are_already_compiled(engine):
  def kernels(caption):
    with internals.watching() as submissions:
      latents = engine.compose(engine.condition(Prompt(caption), "repaint", 20), 500, 1, source=engine.checkpoint.silence[:300])
      next(engine.decode(latents, 276))
    return {kernel.source for submission in submissions for kernel in submission}

  first = kernels("short")
  assert first and kernels("a caption of quite another length, " * 20) <= first
