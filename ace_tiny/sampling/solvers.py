"""The solvers, which move the latents from t to t_next along a velocity. Each evaluates the model once a step.

To add one, write it here and name it in `SOLVERS`. Requests, flags and config files take their choices from that table.
"""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from ace_tiny.sampling.noise import Noise
from ace_tiny.units import Floats

Solver = Callable[[Floats, Floats, float, float], Floats]  # x, v, t, t_next

ADAMS_BASHFORTH = ((1.0,), (3 / 2, -1 / 2), (23 / 12, -16 / 12, 5 / 12))
STORK_GUARD = 5  # A derivative that would change the velocity by this many times its size in one step is noise.


def euler(x: Floats, v: Floats, t: float, t_next: float) -> Floats:
  return x - (t - t_next) * v


class Sde:
  """Goes to the clean estimate, and adds fresh noise. The official sampler leaves it unseeded; this is acestep.cpp's seeding."""

  def __init__(self, noise: Noise):
    self._noise = noise
    self._draws = itertools.count(1)

  def __call__(self, x: Floats, v: Floats, t: float, t_next: float) -> Floats:
    noise = self._noise.draw(len(x), next(self._draws))
    return t_next * noise + (1 - t_next) * (x - t * v)


class Dpm3m:
  """What acestep.cpp calls DPM++ 3M: Adams-Bashforth on up to three velocities, with the weights of equal steps."""

  def __init__(self) -> None:
    self._latest: deque[Floats] = deque(maxlen=3)

  def __call__(self, x: Floats, v: Floats, t: float, t_next: float) -> Floats:
    self._latest.appendleft(v)
    weights = np.array(ADAMS_BASHFORTH[len(self._latest) - 1], np.float32)
    return euler(x, np.tensordot(weights, np.stack(self._latest), 1), t, t_next)


class Stork4:
  """STORK (arXiv 2505.24210) extends the velocity in time as a Taylor polynomial, with derivatives from earlier steps.

  It then takes ROCK4 substeps on that polynomial. They are of fourth order and it is at most quadratic, so any number of them
  gives its exact integral, which is what this computes.
  """

  def __init__(self) -> None:
    self._earlier: deque[tuple[Floats, float]] = deque(maxlen=2)  # velocities with the length of their steps, latest first

  def __call__(self, x: Floats, v: Floats, t: float, t_next: float) -> Floats:
    h = t - t_next
    mean = v
    for order, derivative in enumerate(self._derivatives(v), 1):
      if np.linalg.norm(derivative) * self._earlier[0][1] ** order > STORK_GUARD * np.linalg.norm(v) > 0:
        break
      mean = mean + (-h / 2, h * h / 6)[order - 1] * derivative
    self._earlier.appendleft((v, h))
    return x - h * mean

  def _derivatives(self, v: Floats) -> list[Floats]:
    if not self._earlier:
      return []
    v1, h1 = self._earlier[0]
    first = (v1 - v) / h1
    if len(self._earlier) == 1:
      return [first]
    v2, h2 = self._earlier[1]
    return [first, ((v2 - v1) / h2 - first) * (2 / (h1 + h2))]


# Each makes the solver for one run, from the run's noise.
SOLVERS: dict[str, Callable[[Noise], Solver]] = {
  "euler": lambda noise: euler,
  "sde": Sde,
  "dpm3m": lambda noise: Dpm3m(),
  "stork4": lambda noise: Stork4(),
}
SolverName: TypeAlias = Literal[*SOLVERS]  # type: ignore[valid-type]
