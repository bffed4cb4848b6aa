"""One section after another, each checked: the composer with no clock and no other process."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from ace_tiny.prompt import Prompt
from ace_tiny.units import Floats
from composer.backends.base import Backend
from composer.daemon import review
from composer.listening.silence import FLOOR_LUFS
from composer.protocol.worker import Compose, Section, Timing
from device.errors import Failure

ATTEMPTS = 5
SEEDS = 2**63


def sections(backend: Backend, prompts: Iterable[Prompt], seed: int) -> Iterator[Floats]:
  geometry, seeds = backend.geometry, itertools.count(seed)
  state: Floats | None = None  # of the last window
  for prompt in prompts:
    prefix = None if state is None else state[-geometry.prefix_frames :]
    frames = geometry.opening_frames if prefix is None else geometry.window_frames[-1]
    for attempt in range(1, ATTEMPTS + 1):
      request = Compose(serial=0, prompt=prompt, seed=next(seeds) % SEEDS, window_frames=frames, prefix=prefix)
      rows, pcm = backend.compose(request, lambda stage: None)
      try:
        fit = review.as_it_came(Section(serial=0, state=rows, pcm=pcm, timing=Timing(0)), request, geometry)
        section = review.checked(fit, geometry, given_samples=0, needed_samples=None, floor_lufs=FLOOR_LUFS).section
        break
      except review.Unfit as unfit:
        if attempt == ATTEMPTS:
          raise Failure(f"{ATTEMPTS} sections in a row were unfit, the last because {unfit}. Try another caption.") from unfit
    state = section.state if prefix is None else np.concatenate([prefix[: -geometry.lag_frames], section.state])
    yield section.pcm
