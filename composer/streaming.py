"""`composer.stream`: endless music as a Python generator.

Every process imports this package, so what it needs is imported when it is called.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ace_tiny.units import Floats

if TYPE_CHECKING:
  from ace_tiny import Model


def stream(model: "Model", captions: str | Iterable[str], *, seed: int = 0) -> Iterator[Floats]:
  """PCM, [samples, 2] at 48 kHz, that joins without a seam. One caption goes on for ever; of several, each gets a section.

  It is the music that `play` makes. A section lasts about 30 s, and nothing is composed until it is asked for.
  """
  import itertools

  from ace_tiny.api import engine_of
  from ace_tiny.audio.levels import limited
  from ace_tiny.engine.engine import Engine
  from ace_tiny.prompt import Prompt
  from composer.backends.ace import AceBackend
  from composer.backends.sa3 import StableAudioBackend
  from composer.daemon.in_process import sections

  wanted = itertools.repeat(captions) if isinstance(captions, str) else captions
  engine = engine_of(model)
  backend = AceBackend(engine) if isinstance(engine, Engine) else StableAudioBackend(engine)
  return limited(sections(backend, map(Prompt, wanted), seed))
