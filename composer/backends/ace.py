"""ACE-Step 1.5 as a back end, with the cache and the identity from which it takes its conditions. Its state is its latents."""

import contextlib
import dataclasses
import itertools
import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import safetensors.numpy

from ace_tiny.checkpoint import locate
from ace_tiny.checkpoint.adapters import chosen_adapter
from ace_tiny.checkpoint.tokenizer import LYRIC_TOKENS
from ace_tiny.engine.dit_input import Blend, looped
from ace_tiny.errors import BadInput, Failure, Setting
from ace_tiny.kernels.precision import Precision
from ace_tiny.prompt import Prompt, Task
from ace_tiny.system.cache import FileCache
from ace_tiny.units import FRAME_RATE, Floats
from composer.backends import sa3
from composer.backends.adapter_library import AdapterLibrary, require_adapters
from composer.backends.base import GEOMETRY, Backend, BackendSpec, Progress
from composer.backends.identity_file import Identity, text_key
from composer.music.prompts import LyricSchedule, instrumental
from composer.music.roles import with_role
from composer.protocol.worker import Compose, Geometry, Hello, Revision

if TYPE_CHECKING:  # The daemon imports this module too, and must stay clear of tinygrad.
  from ace_tiny.engine.conditions import ConditionPart, Encode
  from ace_tiny.engine.engine import Conditioning, Engine

log = logging.getLogger(__name__)

# The preview is one fine window of the decoder. On the turbo schedule, the two levels of noise leave 5 and 7 steps.
REVISION = Revision(window_frames=384, prefix_frames=50, guard_frames=75, preview_frames=44, noise_small=0.83, noise_large=0.95)
REVISION_DURATION_S = 120  # what its prompts say. Told the window's own length, the model would bring the piece to an end.


class AceBackend(Backend):
  """Composes each section as a repaint of what follows its prefix, or revises a draft, and decodes what is to be heard."""

  geometry = msgspec.structs.replace(GEOMETRY, long_window_frames=(1700, 2200), revision=REVISION, blends=True)

  def __init__(self, engine: "Engine", library: AdapterLibrary | None = None):
    self._choice = engine.choice  # the user's own
    self._library = library or AdapterLibrary(engine.choice, None, engine.checkpoint.dit.shapes)
    self._paced_precision: Precision | None = None  # It is chosen once, since a loaded DiT would count against the free memory.
    self._previewed: tuple[Compose, Floats] | None = None  # a request, and its latents
    self._use_engine(engine)

  def prepare(self, hello: Hello, progress: Progress) -> Floats:
    """Load and compile all that a run will need, and return its timbre."""
    self._choose_precision(hello.paced, progress)
    self._engine.require_memory()
    self._engine.tokenizer.warned.clear()  # A resident worker has a new listener.
    identity = Identity.from_bytes(hello.identity) if hello.identity else None
    self._conditions.use(identity)

    timbre = identity.rows["timbre"] if identity else self._conditions.timbre(hello.reference, progress)
    [opening] = self._conditions.conditions(
      hello.prompt, ["text2music"], GEOMETRY.opening_frames / FRAME_RATE, timbre, lambda _: progress("loading")
    )
    if hello.paced:  # Steering must know how long a new caption takes, and the first pass is all compiling.
      ids = self._engine.tokenizer.caption_ids(hello.prompt, "repaint", GEOMETRY.opening_frames / FRAME_RATE)
      progress("loading")
      self._engine.encoders.text_rows([ids])
      self._engine.encoders.warm_text()
      progress("preparing")
      self._engine.encoders.text_rows([ids])

    # Later windows hold half as many lines again as the opening, and some lines are longer.
    max_rows = len(opening) + hello.paced * len(self._engine.tokenizer.lyric_ids(hello.prompt))
    for frames, rows in itertools.product(GEOMETRY.window_frames, (len(opening), max_rows)):
      self._warm(frames, rows, progress)
    if hello.paced:
      self._warm(REVISION.window_frames, len(opening), progress, blended=True)
      if self._engine.ops.device != "CPU":  # A CPU's kernels take any length, so there a new one compiles nothing.
        for frames in self.geometry.long_window_frames:
          self._warm(frames, max_rows, progress)
    return timbre

  def adapters(self) -> tuple[str, ...]:
    return self._library.names

  def plan(self, prompt: Prompt, seed: int, progress: Progress) -> Prompt | None:
    """Let the planner choose the tempo and key. Only a trained one that is on this machine is asked: none is downloaded."""
    from ace_tiny.planner.planner import Planner

    weights = locate.trained_planner_on_disk(self._choice)
    if not weights:
      return None
    progress("loading")
    with contextlib.closing(Planner(weights, self._choice)) as planner:
      planned = planner.describe(prompt, seed, lambda *_: progress("loading"), enrich=False)
    return msgspec.structs.replace(prompt, bpm=planned.bpm, keyscale=planned.keyscale)

  def preview(self, request: Compose, progress: Progress) -> Floats:
    latents = self._sample(request, progress)
    self._previewed = request, latents
    start = 0 if request.prefix is None else len(request.prefix)
    return np.concatenate(list(self._engine.decode(latents, start, start + request.preview_frames)))

  def compose(self, request: Compose, progress: Progress) -> tuple[Floats, Floats]:
    """The latents and the PCM of one section."""
    previewed, self._previewed = self._previewed, None
    latents = previewed[1] if previewed and previewed[0] is request else self._sample(request, progress)

    start, stop = request.span(GEOMETRY)
    blocks = []
    progress("composing")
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

  def _use_engine(self, engine: "Engine") -> None:
    self._engine = engine
    self._merged: tuple[str, float] | None = self._library.resolve(None, None)  # None in the middle of a switch
    self._conditions = CachedConditions(engine, GEOMETRY)
    self._warmed: set[tuple[int, int, bool]] = set()

  def _choose_precision(self, paced: bool, progress: Progress) -> None:
    """A paced run computes in a precision that keeps up. Any other has the user's own, so that a seed gives the same samples."""
    from ace_tiny.engine import auto_precision
    from ace_tiny.engine.engine import Engine
    from ace_tiny.engine.speed import Workload, predicted_rtf
    from ace_tiny.kernels.memory import collect_garbage

    checkpoint, precision = self._engine.checkpoint, self._choice.precision
    if paced:
      window = GEOMETRY.window_frames[-1]
      workload = Workload(window, window - GEOMETRY.prefix_frames - GEOMETRY.guard_frames)
      precision = self._paced_precision = self._paced_precision or auto_precision.choose(
        checkpoint, self._choice, workload, lambda: progress("loading"), self._library.weight_names
      )
    if precision != self._engine.choice.precision:
      self._use_engine(Engine(checkpoint, msgspec.structs.replace(self._choice, precision=precision), self._library.weight_names))
      collect_garbage()
    if paced and precision != self._choice.precision:  # It was chosen by its predicted speed.
      sampling = self._engine.sampling(repaint=True)
      is_slow = predicted_rtf(self._engine.ops, checkpoint.dit.config, checkpoint.vae.config, sampling, workload) > 1
      if is_slow and (advice := sa3.speed_advice(self._choice)):
        log.warning("ACE-Step is slower than the music on this machine. %s", advice)

  def _sample(self, request: Compose, progress: Progress) -> Floats:
    """The window's latents, up to its guard."""

    def on_step(*_: object) -> None:
      progress("composing")

    engine, frames = self._engine, request.window_frames
    self._use_adapter(request, progress)
    prefix = request.prefix if request.source is None else engine.encode(request.source, lambda *_: progress("loading"))
    if prefix is not None and request.draft is not None:
      cover, free = self._conditioning(request, ["cover", "text2music"], REVISION_DURATION_S, progress)
      source = looped(np.concatenate([prefix, request.draft]), frames)
      window = engine.revise(source, request.noise, request.seed, cover=cover, free=free, on_step=on_step)
      window[: len(prefix)] = prefix
    else:
      task: Task = "text2music" if prefix is None else "repaint"
      [(condition, blend)] = self._conditioning(request, [task], frames / FRAME_RATE, progress)
      window = engine.compose(condition, frames, request.seed, source=prefix, blend=blend, on_step=on_step)
    return window[: request.kept_frames]

  def _conditioning(self, request: Compose, tasks: list[Task], duration_s: float, progress: Progress) -> list["Conditioning"]:
    """The request's conditioning for each task, with the DiT ready to compose on it."""
    timbre = self._conditions.timbre(None, progress) if request.timbre is None else request.timbre
    weight = request.weight if request.blend else 0.0
    prompts = [prompt for prompt, share in ((request.prompt, 1 - weight), (request.blend, weight)) if prompt and share]
    first, *others = (self._conditions.conditions(prompt, tasks, duration_s, timbre, progress) for prompt in prompts)

    for condition in itertools.chain(first, *others):  # Only with lyrics can a new caption spill into another bucket.
      self._warm(request.window_frames, len(condition), progress, blended=bool(others) or request.draft is not None)
    progress("composing")
    return [(condition, Blend(others[0][i], weight) if others else None) for i, condition in enumerate(first)]

  def _use_adapter(self, request: Compose, progress: Progress) -> None:
    wanted = self._library.resolve(request.adapter, request.adapter_scale)
    if wanted == self._merged:
      return
    progress("preparing")
    try:
      adapter = self._library.read(*wanted)
    except BadInput as error:  # Its file has gone or changed, which is no reason for the music to stop.
      log.warning("The music goes on without the adapter %r. %s", wanted[0], error)
      adapter = None
    self._merged = None
    self._engine.switch_adapter(adapter, lambda: progress("preparing"))
    self._merged = wanted

  def _warm(self, frames: int, condition_rows: int, progress: Progress, *, blended: bool = False) -> None:
    from ace_tiny.engine.denoiser import CONDITION_STEP

    shape = frames, math.ceil(condition_rows / CONDITION_STEP), blended
    if shape not in self._warmed:
      progress("loading")
      self._engine.warm([frames], condition_rows, blended=blended)
      self._warmed.add(shape)


class CachedConditions:
  """The engine's condition builder, with each row taken from the identity in use, else from a cache on disk, else encoded."""

  def __init__(self, engine: "Engine", geometry: Geometry):
    self._engine = engine
    self._geometry = geometry
    self._provenance = engine.provenance()
    self._builder = dataclasses.replace(engine.conditions, source=self._stored_rows)
    self._cache = FileCache("conditions")
    # By part and token ids. These stay out of the cache, as a file may say anything.
    self._identity_rows: dict[tuple[str | int, ...], Floats] = {}

  def use(self, identity: Identity | None) -> None:
    """Take rows from this identity from now on, and no longer from an earlier one."""
    self._identity_rows = {}
    if identity is None:
      return
    identity.require_weights(self._engine.checkpoint.fingerprint)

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

  def conditions(self, prompt: Prompt, tasks: list[Task], duration_s: float, timbre: Floats, progress: Progress) -> list[Floats]:
    """The prompt's condition for each task."""
    captions = [self._engine.tokenizer.caption_ids(prompt, task, duration_s) for task in tasks]
    lyric_ids = self._engine.tokenizer.lyric_ids(prompt)
    return self._builder.build(lyric_ids, timbre, captions, lambda *_: progress("preparing"))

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


def is_on_disk(spec: BackendSpec) -> bool:
  return locate.is_on_disk(spec.choice)


def fetch(spec: BackendSpec) -> str:
  """Download the weights if need be, and return their fingerprint."""
  if spec.adapters:
    require_adapters(Path(spec.adapters))
  checkpoint = locate.locate(spec.choice)
  adapter = chosen_adapter(spec.choice, checkpoint.dit.shapes)
  return f"{checkpoint.fingerprint} {adapter.fingerprint} {adapter.strength}" if adapter else checkpoint.fingerprint


def load(spec: BackendSpec) -> AceBackend:
  from ace_tiny.engine.engine import Engine

  locate.log.setLevel(logging.ERROR)  # `fetch` has given its warnings.
  checkpoint = locate.locate(spec.choice)
  library = AdapterLibrary(spec.choice, spec.adapters, checkpoint.dit.shapes)
  return AceBackend(Engine(checkpoint, spec.choice, library.weight_names), library)
