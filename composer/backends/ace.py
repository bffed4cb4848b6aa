"""ACE-Step 1.5 as a back end, with the cache and the identity from which it takes its conditions. Its state is its latents."""

import contextlib
import dataclasses
import itertools
import logging
import math
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import safetensors.numpy

from ace_tiny.checkpoint import locate
from ace_tiny.checkpoint.adapters import chosen_adapter
from ace_tiny.checkpoint.tokenizer import LYRIC_TOKENS
from ace_tiny.errors import BadInput, Failure, Setting
from ace_tiny.prompt import Prompt, Task
from ace_tiny.system.cache import FileCache
from ace_tiny.units import FRAME_RATE, Floats
from composer.backends.base import GEOMETRY, Backend, BackendSpec, Progress
from composer.backends.identity_file import CURE, Identity, text_key
from composer.music.prompts import LyricSchedule, instrumental
from composer.music.roles import with_role
from composer.protocol.worker import Compose, Geometry, Hello

if TYPE_CHECKING:  # The daemon imports this module too, and must stay clear of tinygrad.
  from ace_tiny.engine.conditions import ConditionPart, Encode
  from ace_tiny.engine.engine import Engine

CACHED_TENSORS = 512  # about 350 MB at full size


class AceBackend(Backend):
  """Composes each section as a repaint of what follows its prefix, and decodes the part that is to be heard."""

  geometry = GEOMETRY

  def __init__(self, engine: "Engine"):
    self._engine = engine
    self._conditions = CachedConditions(engine, GEOMETRY)
    self._warmed: set[tuple[int, int]] = set()

  def prepare(self, hello: Hello, progress: Progress) -> Floats:
    """Load and compile all that a run will need, and return its timbre."""
    self._engine.require_memory()
    self._engine.tokenizer.warned.clear()  # A resident worker has a new listener.
    identity = Identity.from_bytes(hello.identity) if hello.identity else None
    self._conditions.use(identity)

    timbre = identity.rows["timbre"] if identity else self._conditions.timbre(hello.reference, progress)
    opening = self._conditions.condition(
      hello.prompt, "text2music", GEOMETRY.opening_frames, timbre, lambda _: progress("loading")
    )
    if hello.paced:  # Steering must know how long a new caption takes, and the first pass is all compiling.
      ids = self._engine.tokenizer.caption_ids(hello.prompt, "repaint", GEOMETRY.opening_frames / FRAME_RATE)
      for stage in ("loading", "preparing"):
        progress(stage)
        self._engine.encoders.text_rows([ids])

    # Later windows hold half as many lines again as the opening, and some lines are longer.
    max_rows = len(opening) + hello.paced * len(self._engine.tokenizer.lyric_ids(hello.prompt))
    for frames, rows in itertools.product(GEOMETRY.window_frames, (len(opening), max_rows)):
      self._warm(frames, rows, progress)
    return timbre

  def plan(self, prompt: Prompt, seed: int, progress: Progress) -> Prompt | None:
    """Let the planner choose the tempo and key. Only a trained one that is on this machine is asked: none is downloaded."""
    from ace_tiny.planner.planner import Planner

    weights = locate.trained_planner_on_disk(self._engine.choice)
    if not weights:
      return None
    progress("loading")
    with contextlib.closing(Planner(weights, self._engine.choice)) as planner:
      planned = planner.describe(prompt, seed, lambda *_: progress("loading"), enrich=False)
    return msgspec.structs.replace(prompt, bpm=planned.bpm, keyscale=planned.keyscale)

  def compose(self, request: Compose, progress: Progress) -> tuple[Floats, Floats]:
    """The latents and the PCM of one section."""
    prefix = request.prefix if request.source is None else self._engine.encode(request.source, lambda *_: progress("loading"))
    task: Task = "text2music" if prefix is None else "repaint"
    timbre = self._conditions.timbre(None, progress) if request.timbre is None else request.timbre
    condition = self._conditions.condition(request.prompt, task, request.window_frames, timbre, progress)
    self._warm(request.window_frames, len(condition), progress)  # Only with lyrics can a new caption spill into another bucket.

    progress("composing")
    window = self._engine.compose(
      condition, request.window_frames, request.seed, source=prefix, on_step=lambda *_: progress("composing")
    )
    latents = window[: request.kept_frames]

    start, stop = request.span(GEOMETRY)
    blocks = []
    for block in self._engine.decode(latents, start, stop):
      blocks.append(block)
      progress("composing")
    return latents[start:], np.concatenate(blocks)

  def provenance(self) -> dict[str, str]:
    untrained = {"untrained": "yes"} if self._engine.checkpoint.dit.is_seeded else {}
    return {"backend": "ace", **self._engine.provenance(), **untrained}

  def device_bytes(self) -> int:
    from ace_tiny.kernels.memory import resident_bytes

    return resident_bytes()

  def _warm(self, frames: int, condition_rows: int, progress: Progress) -> None:
    from ace_tiny.engine.denoiser import CONDITION_STEP

    shape = frames, math.ceil(condition_rows / CONDITION_STEP)
    if shape not in self._warmed:
      progress("loading")
      self._engine.warm([frames], condition_rows)
      self._warmed.add(shape)


class CachedConditions:
  """The engine's condition builder, with each row taken from the identity in use, else from a cache on disk, else encoded."""

  def __init__(self, engine: "Engine", geometry: Geometry):
    self._engine = engine
    self._geometry = geometry
    self._provenance = engine.provenance()
    self._builder = dataclasses.replace(engine.conditions, source=self._stored_rows)
    self._cache = FileCache("conditions", CACHED_TENSORS)
    # By part and token ids. These stay out of the cache, as a file may say anything.
    self._identity_rows: dict[tuple[str | int, ...], Floats] = {}

  def use(self, identity: Identity | None) -> None:
    """Take rows from this identity from now on, and no longer from an earlier one."""
    self._identity_rows = {}
    if identity is None:
      return
    if identity.weights != self._engine.checkpoint.fingerprint:
      models = Setting("model"), " and ", Setting("dit")
      raise BadInput("The identity was prepared with other weights. Give the ", *models, f" that it had. Or: {CURE}")

    tokenizer = self._engine.tokenizer
    for key, prompt in _lyric_prompts(identity.prompt, identity.roles).items():
      if key in identity.rows:
        self._identity_rows["lyric", *tokenizer.encode(prompt.lyric_text(), LYRIC_TOKENS)] = identity.rows[key]
    for key, (role, task, frames) in identity.texts().items():  # It may have been prepared for other windows.
      prompt = with_role(identity.prompt, identity.roles[role])
      if tokenizer.fitted(prompt, task, frames / FRAME_RATE) == prompt:  # Else the file's rows may lack the role and tempo.
        self._identity_rows["text", *tokenizer.caption_ids(prompt, task, frames / FRAME_RATE)] = identity.rows[key]

  def identity(self, prompt: Prompt, roles: dict[str, str], reference: Floats | None, progress: Progress) -> Identity:
    """Encode the prompt for every role in every window."""
    tokenizer = self._engine.tokenizer
    windows: list[tuple[Task, int]] = [("text2music", self._geometry.opening_frames)]
    windows += [("repaint", frames) for frames in self._geometry.window_frames]
    captions = {
      text_key(role, task, frames): tokenizer.caption_ids(with_role(prompt, words), task, frames / FRAME_RATE)
      for role, words in roles.items()
      for task, frames in windows
    }
    lyrics = {key: tokenizer.lyric_ids(variant) for key, variant in _lyric_prompts(prompt, roles).items()}

    text_rows = self._builder.rows("text", list(captions.values()), lambda *_: progress("preparing"))
    lyric_rows = self._builder.rows("lyric", list(lyrics.values()), lambda *_: progress("preparing"))
    rows = dict(zip([*captions, *lyrics], text_rows + lyric_rows, strict=True))
    return Identity(prompt, roles, self._engine.checkpoint.fingerprint, rows | {"timbre": self.timbre(reference, progress)})

  def condition(self, prompt: Prompt, task: Task, frames: int, timbre: Floats, progress: Progress) -> Floats:
    caption_ids = self._engine.tokenizer.caption_ids(prompt, task, frames / FRAME_RATE)
    lyric_ids = self._engine.tokenizer.lyric_ids(prompt)
    return self._builder.build(lyric_ids, timbre, [caption_ids], lambda *_: progress("preparing"))[0]

  def timbre(self, reference: Floats | None, progress: Progress) -> Floats:
    return self._builder.rows("timbre", [reference], lambda *_: progress("loading"))[0]

  def _stored_rows(self, part: "ConditionPart", inputs: list[Any], encode: "Encode") -> list[Floats]:
    """The builder's `RowSource`."""
    found = {i: rows for i, given in enumerate(inputs) if (rows := self._find(part, given)) is not None}
    missing = [i for i in range(len(inputs)) if i not in found]
    encoded = encode([inputs[i] for i in missing]) if missing else []
    for i, rows in zip(missing, encoded, strict=True):
      if not np.isfinite(rows).all():
        raise Failure("An encoder's output is not finite. Try ", Setting("precision", "fp32"), ".")
      self._cache.keep((self._provenance, (part, inputs[i])), safetensors.numpy.save({"rows": np.ascontiguousarray(rows)}))
      found[i] = rows
    return [found[i] for i in range(len(inputs))]

  def _find(self, part: "ConditionPart", given: Any) -> Floats | None:
    if part != "timbre" and (part, *given) in self._identity_rows:
      return self._identity_rows[part, *given]
    content = self._cache.find((self._provenance, (part, given)))
    return safetensors.numpy.load(content)["rows"] if content else None


def _lyric_prompts(prompt: Prompt, roles: dict[str, str]) -> dict[str, Prompt]:
  """The prompt, and an instrumental with each role's tag, by their keys in an identity.

  Sung lyrics differ in every window, so they cannot be encoded ahead.
  """
  tags = {} if LyricSchedule(prompt.lyrics).advances else {role: instrumental(role) for role in roles}
  tagged = {f"lyric.{role}": msgspec.structs.replace(prompt, lyrics=tag) for role, tag in tags.items() if tag != prompt.lyrics}
  return {"lyric": prompt} | tagged


def fetch(spec: BackendSpec) -> str:
  """Download the weights if need be, and return their fingerprint."""
  checkpoint = locate.locate(spec.choice)
  adapter = chosen_adapter(spec.choice, checkpoint.dit.shapes)
  return f"{checkpoint.fingerprint} {adapter.fingerprint} {adapter.strength}" if adapter else checkpoint.fingerprint


def load(spec: BackendSpec) -> AceBackend:
  from ace_tiny.engine.engine import Engine

  locate.log.setLevel(logging.ERROR)  # `fetch` has given its warnings.
  return AceBackend(Engine(locate.locate(spec.choice), spec.choice))
