"""From noise to latents, by the schedule, solver and guidance that a request names."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from ace_tiny.pipeline.task_inputs import DitInput, TaskInputs
from ace_tiny.request import Request
from ace_tiny.sampling import sampler
from ace_tiny.sampling.guidance import Apg, Dcw
from ace_tiny.sampling.sampler import REPAINT_STRENGTH, Velocity
from ace_tiny.sampling.solvers import solver
from ace_tiny.units import Floats

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine

# Called after each step with the number done, the number in all and a way to read the latents.
OnStep = Callable[[int, int, Callable[[], Floats]], None]


def sample(engine: "Engine", request: Request, staged: TaskInputs, noise: Floats, on_step: OnStep) -> Floats:
  """`request` is resolved."""
  view, steps, repaint = staged.view, request.inference_steps, staged.repaint
  source = staged.cover_source if request.cover_noise_strength else None
  dcw = (
    Dcw(request.dcw_mode, request.dcw_scaler, request.dcw_high_scaler) if request.dcw_scaler + request.dcw_high_scaler else None
  )
  plain = request.solver == "euler" and request.guidance_scale <= 1 and not (request.timesteps() or dcw or staged.free_view)
  if plain and source is None and (repaint is None or repaint.strength == REPAINT_STRENGTH):
    return engine.denoiser.denoise(
      noise,
      view.context,
      view.condition,
      steps=steps,
      shift=request.shift,
      repaint=repaint,
      on_step=lambda done, current: on_step(done, steps, current),
    )

  times = request.timesteps() or sampler.schedule(steps, request.shift)
  if source is not None:
    times = list(sampler.from_nearest(times, 1 - request.cover_noise_strength))
    noise, steps = sampler.renoised(source, noise, times[0]), len(times) - 1
  velocity = _velocity(engine, request, staged, int(steps * request.audio_cover_strength))
  step = solver(request.solver or "euler", request.seed)
  for done, latents in enumerate(sampler.sample(velocity, noise, times, step, dcw, repaint), 1):
    on_step(done, steps, latents.copy)
  return latents


def _velocity(engine: "Engine", request: Request, staged: TaskInputs, cover_steps: int) -> Velocity:
  """To be called once a step."""
  apg, denoiser, steps = Apg(request.guidance_scale), engine.denoiser, itertools.count()

  def guided(view: DitInput) -> Velocity:
    if request.guidance_scale <= 1:
      return denoiser.flow(view.context, view.condition)
    return engine.guided_flow(view.context, view.condition, apg)

  current = guided(staged.view)

  def velocity(x: Floats, t: float) -> Floats:
    nonlocal current
    if next(steps) == cover_steps and staged.free_view:
      current = guided(staged.free_view)
    return current(x, t)

  return velocity
