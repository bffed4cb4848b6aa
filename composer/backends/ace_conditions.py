"""The rows of a condition, each encoded once: from the identity in use, else from the cache, else by the encoders."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec
import numpy as np
import safetensors.numpy

from ace_tiny.errors import BadInput, Failure
from ace_tiny.prompt import Prompt, Task
from ace_tiny.system.cache import FileCache
from ace_tiny.units import FRAME_RATE, Floats
from composer.backends.base import Progress
from composer.backends.identity import CURE, Identity, text_key
from composer.music.prompts import LyricSchedule, instrumental
from composer.music.roles import with_role
from composer.protocol.worker import Geometry

if TYPE_CHECKING:
  from ace_tiny.engine.engine import Engine

CACHED_TENSORS = 512  # about 350 MB at full size


class Conditions:
  def __init__(self, engine: "Engine", geometry: Geometry):
    self._engine, self._provenance = engine, engine.provenance()
    self._shelf = FileCache("conditions", CACHED_TENSORS)
    self._windows: list[tuple[Task, int]] = [("text2music", geometry.opening_frames)]
    self._windows += [("repaint", frames) for frames in geometry.window_frames]
    self._given: dict[str, Floats] = {}  # By the text that they encode. They stay out of the cache, as a file may say anything.

  def use(self, identity: Identity | None) -> None:
    self._given = {}
    if identity is None:
      return
    checkpoint = self._engine.checkpoint
    if identity.weights != checkpoint.fingerprint:
      raise BadInput(f"The identity was prepared with other weights. Give the --model and --dit that it had. Or: {CURE}")
    self._given[identity.prompt.lyric_text()] = identity.rows["lyric"]
    for key, prompt in _tagged(identity.prompt, identity.roles).items():
      if key in identity.rows:
        self._given[prompt.lyric_text()] = identity.rows[key]
    for key, (role, task, frames) in identity.texts().items():  # It may have been prepared for other windows.
      prompt, duration_s = with_role(identity.prompt, identity.roles[role]), frames / FRAME_RATE
      if self._engine.tokenizer.fitted(prompt, task, duration_s) == prompt:  # Else the file's rows may lack the role and tempo.
        self._given[prompt.caption_text(task, duration_s)] = identity.rows[key]

  def identity(self, prompt: Prompt, roles: dict[str, str], reference: Floats | None, progress: Progress) -> Identity:
    variants = self._variants(prompt, roles)
    texts = self._texts(list(variants.values()), progress)
    rows = {"lyric": self.lyric(prompt, progress), "timbre": self.timbre(reference, progress)}
    rows |= {key: self.lyric(tagged, progress) for key, tagged in _tagged(prompt, roles).items()}
    return Identity(prompt, roles, self._engine.checkpoint.fingerprint, rows | dict(zip(variants, texts, strict=True)))

  def condition(self, prompt: Prompt, task: Task, frames: int, timbre: Floats, progress: Progress) -> Floats:
    text = self._given.get(prompt.caption_text(task, frames / FRAME_RATE))
    text = self._texts([(prompt, task, frames)], progress)[0] if text is None else text
    if timbre.shape != (1, text.shape[1]):
      raise BadInput(f"The timbre has the shape {timbre.shape}, and this model's is {(1, text.shape[1])}.")
    return np.concatenate([self.lyric(prompt, progress), timbre, text])

  def lyric(self, prompt: Prompt, progress: Progress) -> Floats:
    if (given := self._given.get(prompt.lyric_text())) is not None:
      return given
    ids = self._engine.tokenizer.lyric_ids(prompt)
    return self._once(("lyric", ids), lambda: self._engine.encoders.lyric_rows(ids), lambda: progress("preparing"))

  def timbre(self, reference: Floats | None, progress: Progress) -> Floats:
    def encode() -> Floats:
      latents = None if reference is None else self._engine.reference_latents(reference, lambda: progress("loading"))
      return self._engine.encoders.timbre_rows(latents)

    return self._once(("timbre", reference), encode, lambda: progress("loading"))

  def _variants(self, prompt: Prompt, roles: dict[str, str]) -> dict[str, tuple[Prompt, Task, int]]:
    return {
      text_key(role, task, frames): (with_role(prompt, words), task, frames)
      for role, words in roles.items()
      for task, frames in self._windows
    }

  def _texts(self, variants: list[tuple[Prompt, Task, int]], progress: Progress) -> list[Floats]:
    wanted = [self._engine.tokenizer.caption_ids(prompt, task, frames / FRAME_RATE) for prompt, task, frames in variants]
    found = {index: rows for index, ids in enumerate(wanted) if (rows := self._find(("text", ids))) is not None}
    if missing := [index for index in range(len(wanted)) if index not in found]:
      progress("preparing")
      for index, rows in zip(missing, self._engine.encoders.text_rows([wanted[index] for index in missing]), strict=True):
        found[index] = self._keep(("text", wanted[index]), rows)
    return [found[index] for index in range(len(wanted))]

  def _once(self, recipe: object, encode: Callable[[], Floats], on_encode: Callable[[], None]) -> Floats:
    if (rows := self._find(recipe)) is None:
      on_encode()
      rows = self._keep(recipe, encode())
    return rows

  def _find(self, recipe: object) -> Floats | None:
    content = self._shelf.find((self._provenance, recipe))
    return safetensors.numpy.load(content)["rows"] if content else None

  def _keep(self, recipe: object, rows: Floats) -> Floats:
    if not np.isfinite(rows).all():
      raise Failure("An encoder's output is not finite. Try --precision fp32.")
    self._shelf.keep((self._provenance, recipe), safetensors.numpy.save({"rows": np.ascontiguousarray(rows)}))
    return rows


def _tagged(prompt: Prompt, roles: dict[str, str]) -> dict[str, Prompt]:
  """An instrumental with each role's tag. Sung lyrics differ in every window, so they cannot be encoded ahead."""
  fields = {} if LyricSchedule(prompt.lyrics).advances else {role: instrumental(role) for role in roles}
  return {f"lyric.{role}": msgspec.structs.replace(prompt, lyrics=text) for role, text in fields.items() if text != prompt.lyrics}
