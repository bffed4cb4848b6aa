"""What each task shows the DiT: a context for every frame, and a condition. None of it depends on the seed."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ace_tiny.audio.timbre_excerpt import timbre_excerpt
from ace_tiny.pipeline.resolve import COVERS, covers, layout_of, uses_source
from ace_tiny.pipeline.source_audio import SourceLayout, is_pcm
from ace_tiny.progress import Progress
from ace_tiny.prompt import Task
from ace_tiny.request import Request
from ace_tiny.sampling.sampler import MIN_FRAMES, Repaint
from ace_tiny.units import FRAME_RATE, Floats

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine


@dataclass(frozen=True)
class DitInput:
  context: Floats  # [frames, 128]: source channels, and then a mask that is 1 where the model is to compose
  condition: Floats


@dataclass(frozen=True)
class TaskInputs:
  view: DitInput
  free_view: DitInput | None = None  # what a cover of less than full strength changes to
  repaint: Repaint | None = None
  cover_source: Floats | None = None  # as it was before any codes were made of it


class TaskInputBuilder:
  """For requests that share a source and a reference, each of which is encoded once."""

  def __init__(self, engine: "Engine", source: Floats | None, reference: Floats | None, progress: Progress):
    self._engine, self._source, self._reference, self._progress = engine, source, reference, progress
    self._encoded: dict[tuple[int, int], Floats] = {}
    self._timbre: Floats | None = None

  def __call__(self, request: Request) -> TaskInputs:
    """`request` is resolved."""
    canvas, task = layout_of(request, self._source), request.task_type
    silence = self._engine.checkpoint.silence[: max(canvas.frames, MIN_FRAMES)]
    source, cover_source, repaint, new = silence, None, None, np.ones_like(silence)
    if uses_source(request, self._source):
      source = self._lengthened(self._source_latents(canvas))
      cover_source = source if task in COVERS else None
      if task == "cover":
        source = self._hints(self._engine.codes(source, self._counted("tokenizing")))[: len(silence)]
    elif codes := request.codes():
      source = self._lengthened(self._hints(codes))
    if canvas.region:
      repaint = Repaint(source, *canvas.region, request.repaint_strength)
      new = new * (repaint.distances() == 0)
      if task == "repaint":  # Lego hears the other tracks inside its region too.
        source = np.where(new, silence, source)
    condition, *free = self._conditions(request)
    free_view = DitInput(np.hstack([silence, new]), free[0]) if free else None
    return TaskInputs(DitInput(np.hstack([source, new]), condition), free_view, repaint, cover_source)

  def _lengthened(self, latents: Floats) -> Floats:
    return np.concatenate([latents, self._engine.checkpoint.silence[: max(0, MIN_FRAMES - len(latents))]])

  def _source_latents(self, canvas: SourceLayout) -> Floats:
    assert self._source is not None
    if (key := (canvas.lead_frames, canvas.frames)) not in self._encoded:
      placed = canvas.placed(self._source, self._engine.checkpoint.silence)
      self._encoded[key] = self._encode(placed) if is_pcm(placed) else placed
    return self._encoded[key]

  def _encode(self, pcm: Floats) -> Floats:
    windows = itertools.count(1)
    self._progress("encoding", 0, 0)
    return self._engine.encode(pcm, lambda: self._progress("encoding", next(windows), 0))

  def _hints(self, codes: list[int]) -> Floats:
    return self._engine.hints(codes, self._counted("detokenizing"))

  def _counted(self, stage: str) -> Callable[[int, int], None]:
    self._progress(stage, 0, 0)
    return lambda done, total: self._progress(stage, done, total)

  def _conditions(self, request: Request) -> list[Floats]:
    engine, reference = self._engine, self._reference
    if self._timbre is None:
      if reference is not None and is_pcm(reference):
        reference = self._encode(timbre_excerpt(reference))
      elif reference is not None and len(reference) > engine.checkpoint.dit.config.timbre_fix_frame:
        reference = timbre_excerpt(reference, FRAME_RATE)
      self._progress("preparing", 0, 3)
      self._timbre = engine.encoders.timbre_rows(reference)
    self._progress("preparing", 1, 3)
    lyric = engine.encoders.lyric_rows(engine.tokenizer.lyric_ids(request.prompt()))
    self._progress("preparing", 2, 3)
    return [np.concatenate([lyric, self._timbre, text]) for text in engine.encoders.text_rows(caption_ids(engine, request))]


def caption_ids(engine: "Engine", request: Request) -> list[list[int]]:
  """The task's prompt, and for a cover of less than full strength that of text2music too."""
  tokenizer, track = engine.tokenizer, " | ".join(request.tracks())
  task: Task = "cover" if covers(request) else "text2music"
  if request.task_type in ("repaint", "lego", "extract", "complete"):
    task = request.task_type
  prompt = tokenizer.fitted(request.prompt(), task, request.duration, track)
  first = tokenizer.encode(prompt.caption_text(task, request.duration, track))
  if task != "cover" or request.audio_cover_strength == 1:
    return [first]
  # The official handler cuts the second prompt to the length of the first, even if that drops its end token.
  return [first, tokenizer.encode(prompt.caption_text("text2music", request.duration))[: len(first)]]
