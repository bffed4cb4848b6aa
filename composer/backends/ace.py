"""ACE-Step 1.5 as a back end. Its state is its latents."""

import contextlib
import itertools
import logging
import math
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from ace_tiny.checkpoint import locate
from ace_tiny.checkpoint.adapters import chosen_adapter
from ace_tiny.checkpoint.seeded import is_untrained
from ace_tiny.prompt import Prompt, Task
from ace_tiny.units import FRAME_RATE, Floats
from composer.backends.ace_conditions import Conditions
from composer.backends.base import GEOMETRY, BackendSpec, Progress
from composer.backends.identity import Identity
from composer.protocol.worker import Compose, Hello

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine


class AceBackend:
  geometry = GEOMETRY

  def __init__(self, engine: "Engine"):
    self._engine, self._conditions = engine, Conditions(engine, GEOMETRY)
    self._warmed: set[tuple[int, int]] = set()

  def prepare(self, hello: Hello, progress: Progress) -> Floats:
    self._engine.require_memory()
    self._engine.tokenizer.warned.clear()  # A resident worker has a new listener.
    identity = Identity.from_bytes(hello.identity) if hello.identity else None
    self._conditions.use(identity)
    timbre = identity.rows["timbre"] if identity else self._conditions.timbre(hello.reference, progress)
    frames = GEOMETRY.opening_frames
    rows = len(self._conditions.condition(hello.prompt, "text2music", frames, timbre, lambda _: progress("loading")))
    if hello.paced:  # Steering must know how long a new caption takes, and the first pass is all compiling.
      ids = self._engine.tokenizer.caption_ids(hello.prompt, "repaint", frames / FRAME_RATE)
      for stage in ("loading", "preparing"):
        progress(stage)
        self._engine.encoders.text_rows([ids])
    # Later windows hold half as many lines again as the opening, and some lines are longer.
    most_rows = rows + hello.paced * len(self._engine.tokenizer.lyric_ids(hello.prompt))
    for frames, each in itertools.product(GEOMETRY.window_frames, (rows, most_rows)):
      self._warm(frames, each, progress)
    return timbre

  def plan(self, prompt: Prompt, seed: int, progress: Progress) -> Prompt | None:
    """Only a trained planner that is on this machine is asked: none is downloaded for this."""
    from ace_tiny.planner.planner import Planner

    choice = self._engine.choice
    if not (part := locate.trained_planner_here(choice)):
      return None
    progress("loading")
    with contextlib.closing(Planner(part, choice)) as planner:
      planned = planner.describe(prompt, seed, lambda *_: progress("loading"), enrich=False)
    return msgspec.structs.replace(prompt, bpm=planned.bpm, keyscale=planned.keyscale)

  def compose(self, request: Compose, progress: Progress) -> tuple[Floats, Floats]:
    engine, frames, prefix = self._engine, request.window_frames, request.prefix
    if request.source is not None:
      progress("loading")
      prefix = engine.encode(request.source, lambda: progress("loading"))
    task: Task = "text2music" if prefix is None else "repaint"
    timbre = self._conditions.timbre(None, progress) if request.timbre is None else request.timbre
    condition = self._conditions.condition(request.prompt, task, frames, timbre, progress)
    self._warm(frames, len(condition), progress)  # Only with lyrics can a new caption spill into another bucket.
    progress("composing")
    latents = engine.compose(condition, frames, request.seed, source=prefix, on_step=lambda *_: progress("composing"))
    latents, (start, stop) = latents[: request.kept_frames], request.span(GEOMETRY)
    blocks = []
    for block in engine.decode(latents, start, stop):
      blocks.append(block)
      progress("composing")
    return latents[start:], np.concatenate(blocks)

  def provenance(self) -> dict[str, str]:
    untrained = {"untrained": "yes"} if is_untrained(self._engine.checkpoint) else {}
    return {"backend": "ace", **self._engine.provenance(), **untrained}

  def device_bytes(self) -> int:
    from ace_tiny.kernels.memory import resident_bytes

    return resident_bytes()

  def _warm(self, frames: int, condition_rows: int, progress: Progress) -> None:
    from ace_tiny.engine.denoiser import CONDITION_STEP

    if (shape := (frames, math.ceil(condition_rows / CONDITION_STEP))) not in self._warmed:
      progress("loading")
      self._engine.warm([frames], condition_rows)
      self._warmed.add(shape)


def fetch(spec: BackendSpec) -> str:
  checkpoint = locate.locate(spec.choice)
  adapter = chosen_adapter(spec.choice, checkpoint.dit.shapes)
  return f"{checkpoint.fingerprint} {adapter.fingerprint} {adapter.strength}" if adapter else checkpoint.fingerprint


def load(spec: BackendSpec) -> AceBackend:
  from ace_tiny.engine.engine import Engine  # The daemon imports this module too, and must stay clear of tinygrad.

  locate.log.setLevel(logging.ERROR)  # `fetch` has given its warnings.
  return AceBackend(Engine(locate.locate(spec.choice), spec.choice))
