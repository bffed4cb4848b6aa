"""The DiT under the sampler, and the input that it is given."""

import numpy as np
import pytest

from ace_tiny.engine.dit_input import MIN_FRAMES, Blend, build_input, looped
from ace_tiny.kernels import internals
from ace_tiny.prompt import Prompt
from ace_tiny.sampling.noise import philox_noise
from ace_tiny.sampling.sampler import Sampling, schedule
from tests.material import rel_rmse


def test_a_new_caption_runs_only_kernels_that_are_already_compiled(engine):
  def kernels(caption):
    with internals.watch_launches() as submissions:
      latents = engine.compose(engine.condition(Prompt(caption), "repaint", 20), 500, 1, source=engine.checkpoint.silence[:300])
      next(engine.decode(latents, 276))
    return {kernel.source for submission in submissions for kernel in submission}

  first = kernels("short")
  assert first and kernels("a caption of quite another length, " * 20) <= first


def test_euler_on_the_host_agrees_with_euler_on_the_device_after_every_step(engine):
  inputs = build_input(
    engine.checkpoint.silence, engine.condition(Prompt("calm"), "repaint", 6), 150, philox_noise(1, 150), (40, 90)
  )

  def trajectory(**options):
    states = []
    engine.denoiser.sample(inputs, philox_noise(2, 150), Sampling(4), on_step=lambda *step: states.append(step[2]()), **options)
    return np.stack(states)

  on_device = trajectory()
  assert len(on_device) == 4 and rel_rmse(trajectory(times=schedule(4, 3)), on_device) < 1e-5


@pytest.mark.parametrize("hide_region", [True, False])
def test_a_short_source_is_lengthened_with_silence_and_its_region_is_marked(hide_region):
  silence = np.zeros((200, 64), np.float32)
  inputs = build_input(silence, silence[:1], 10, np.full((10, 64), 7, np.float32), (2, 5), hide_region=hide_region)
  assert inputs.context.shape == (MIN_FRAMES, 128)
  assert inputs.context[:11, 0].tolist() == [7, 7, *[0 if hide_region else 7] * 3, 7, 7, 7, 7, 7, 0]
  assert np.flatnonzero(inputs.context[:, 64]).tolist() == np.flatnonzero(inputs.repaint.kept() == 0).tolist() == [2, 3, 4]


def test_a_blend_weighs_the_velocities_of_its_two_conditions(engine):
  calm, loud = (engine.condition(Prompt(caption), "text2music", 6) for caption in ("calm", "loud drums and brass"))
  inputs, noise = build_input(engine.checkpoint.silence, calm, 150, blend=Blend(loud, 0.3)), philox_noise(2, 150)
  first, second = (engine.denoiser.velocity(noise, inputs.context, condition, 1.0) for condition in (calm, loud))
  velocity = noise - engine.denoiser.sample(inputs, noise, Sampling(1))
  assert rel_rmse(velocity, 0.7 * first + 0.3 * second) < 1e-5 < 1e-3 < rel_rmse(velocity, first)


def test_short_latents_are_looped_where_they_repeat():
  endless = np.tile(philox_noise(1, 37), (11, 1))
  assert np.array_equal(looped(endless[:100], 384), endless[:384]) and np.array_equal(looped(endless, 384), endless[:384])
  assert np.array_equal(looped(endless[:37], 384), endless[:384])
