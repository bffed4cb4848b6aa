"""Receives the body of a POST, and validates it into a JobSpec against the models and adapters that `/props` lists.

A body is JSON or a multipart form, and each of its parts is streamed into a file. Whatever can be found wrong without loading
weights is refused here, and never queued.
"""

import asyncio
import difflib
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from aiohttp import BodyPartReader, web
from msgspec.structs import replace

from ace_tiny import __version__
from ace_tiny.audio.files import MAX_SECONDS, AudioReader
from ace_tiny.audio.latent_files import read_latents
from ace_tiny.checkpoint import published
from ace_tiny.checkpoint.adapters import adapters_in, chosen_adapter
from ace_tiny.checkpoint.locate import locate, locate_planner, names
from ace_tiny.checkpoint.model_choice import is_stable_audio
from ace_tiny.checkpoint.published import DIT, PLANNER, TEXT, VAE, NetworkKind, split_name
from ace_tiny.checkpoint.sa3 import locate as sa3_locate
from ace_tiny.errors import BadInput
from ace_tiny.pipeline.pipeline import Pipeline
from ace_tiny.pipeline.resolve import resolve_without_model
from ace_tiny.pipeline.source_audio import require_sound
from ace_tiny.request import FIELDS, Request
from ace_tiny.request_files import MAX_BYTES, SYNONYMS, fields_of, is_field, no_such_field, request_objects
from ace_tiny.server.messages import INPUTS, JobKind, JobSpec, ServerSettings, as_client_term, holds_latents
from ace_tiny.units import CHANNELS, Floats

MAX_BATCH = 9  # plans or tracks from one job, as in ace-server
PEAK_CLIP = 10  # ace-server's default
NAME_FIELDS = ("synth_model", "lm_model", "vae", "adapter")
PRESETS = {
  "turbo": {"inference_steps": 8, "guidance_scale": 1.0, "shift": 3.0},
  "sft": {"inference_steps": 50, "guidance_scale": 1.0, "shift": 1.0},
}

MAX_BODY_BYTES = 256 << 20
CHUNK_BYTES = 64 << 10
IDLE_S = 60.0  # An upload holds a place in the queue.
REQUEST = "request"
PARTS = (REQUEST, "audio", "src_latents", "ref_audio", "ref_latents")
MAX_UNKNOWN_FIELDS = 64
MIN_SIMILARITY = 0.82  # of a misspelling. `location` has 0.8 to `caption`.


@dataclass
class ModelRegistry:
  """Knows the names of the server's networks and adapters. Call `open` before any request is served."""

  settings: ServerSettings

  def open(self) -> None:
    """Fetch the default model if need be, and refuse one that is wrong. No weight is read."""
    settings = self.settings
    if is_stable_audio(settings.choice):
      self._open_stable_audio()
      return
    checkpoint = locate(settings.choice)
    chosen_adapter(settings.choice, checkpoint.dit.shapes)

    self._untrained = checkpoint.dit.is_seeded
    self._times_lyrics = bool(checkpoint.dit.config.lyric_heads())
    self._names = names(settings.choice)
    self._defaults = {DIT: checkpoint.dit.store.path.name, VAE: checkpoint.vae.store.path.name}
    self._defaults[PLANNER] = locate_planner(settings.choice, settings.planner).store.path.name if settings.planner else ""

  def _open_stable_audio(self) -> None:
    choice = self.settings.choice
    if self.settings.planner:
      raise BadInput("Stable Audio 3 has no planner. Leave out --planner, or serve ACE-Step.")
    self._untrained = sa3_locate.locate(choice).model.is_seeded
    self._times_lyrics = False
    self._names = {DIT.key: sa3_locate.variants(choice), VAE.key: [], TEXT.key: [], PLANNER.key: []}
    self._defaults = {DIT: sa3_locate.variant(choice)}

  @property
  def has_planner(self) -> bool:
    return bool(self._names[PLANNER.key])

  def adapters(self) -> list[str]:
    """The adapters' names. The folder is read afresh, so that one just trained can be used at once."""
    return [path.name for path in adapters_in(Path(self.settings.adapters))]

  def require_names(self, request: Request) -> None:
    """Refuse unknown names, and paths. On the command line an adapter may be a path, but here nothing may."""
    for field in NAME_FIELDS:
      if (name := getattr(request, field)).startswith((".", "~")) or any(mark in name for mark in "/\\:\0"):
        raise BadInput(f"`{field}` is {name!r:.100}, which is a path. Give one of the names that /props lists.")

    if request.adapter and request.adapter not in (known := self.adapters()):
      cure = f"Choose from: {', '.join(known):.400}." if known else "Start the server with --adapters, naming its folder."
      raise BadInput(f"There is no adapter {request.adapter!r:.100}. {cure}")

    planners = self._names[PLANNER.key]
    if request.lm_model and request.lm_model not in planners and not _is_planner_name(request.lm_model):
      raise BadInput(f"There is no planner {request.lm_model!r:.100}. Choose from: {', '.join(planners)}.")

  def props(self) -> dict[str, Any]:
    """The answer to `GET /props`."""
    kinds = {"lm": PLANNER, "embedding": TEXT, "dit": DIT, "vae": VAE}
    scale = self.settings.choice.adapter_scale if self.settings.choice.adapter else 1.0
    return {
      "version": __version__,
      "models": {key: self._listed(kind) for key, kind in kinds.items()},
      "adapters": self.adapters(),
      "cli": {"max_batch": MAX_BATCH},
      "default": msgspec.structs.asdict(Request(task_type="text2music", peak_clip=PEAK_CLIP, adapter_scale=scale)),
      "presets": PRESETS,
      "untrained": self._untrained,
      "times_lyrics": self._times_lyrics,
    }

  def _listed(self, kind: NetworkKind) -> list[str]:
    """The names of one kind of network. The default is first, which is where clients look for it."""
    default = split_name(self._defaults.get(kind) or kind.default)[0]
    return sorted(self._names[kind.key], key=lambda name: (name != self._defaults.get(kind), split_name(name)[0] != default))


def _is_planner_name(name: str) -> bool:
  """A published planner that is absent has a stand-in, since requests travel between machines."""
  return PLANNER.full_name(split_name(name)[0]).lower() in {known.lower() for known in published.names(PLANNER.prefix)}


async def receive(request: web.Request, folder: Path, parts: tuple[str, ...] = PARTS) -> None:
  """Save each part of the body as a file in `folder`. A body that is no form is the part `request`, whatever type it claims."""
  room = MAX_BODY_BYTES

  async def save(name: str, read: Callable[[int], Awaitable[bytes]]) -> None:
    nonlocal room
    with (folder / name).open("wb") as file:
      while chunk := await read(CHUNK_BYTES):
        room -= len(chunk)
        if room < 0:
          message = f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send less."
          raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, MAX_BODY_BYTES - room, text=message)
        file.write(chunk)
        idle.reschedule(asyncio.get_running_loop().time() + IDLE_S)

  try:
    async with asyncio.timeout(IDLE_S) as idle:
      if request.content_type != "multipart/form-data":
        return await save(REQUEST, request.content.read)
      async for part in await request.multipart():
        if not isinstance(part, BodyPartReader) or part.name not in parts:
          raise BadInput(f"The form has a part named {getattr(part, 'name', None)!r:.40}. Its parts may be {', '.join(parts)}.")
        if (folder / part.name).exists():
          raise BadInput(f"The form has the part `{part.name}` twice. Send one.")
        await save(part.name, part.read_chunk)
  except TimeoutError as error:
    raise web.HTTPRequestTimeout(text=f"The upload stood still for {IDLE_S:g} s. Send it again.") from error
  except (ValueError, AssertionError, RuntimeError) as error:
    raise BadInput(f"The form is malformed or cut short ({error!s:.100}). Send JSON, or a whole multipart form.") from error


class RequestParser:
  """Validates a job's uploaded parts against the server's models. Several threads may use it at once."""

  def __init__(self, registry: ModelRegistry):
    self._registry = registry
    self._pipeline = Pipeline(registry.settings.choice, Path(registry.settings.adapters))
    self._pipeline_lock = threading.Lock()

  def write_spec(self, kind: JobKind, folder: Path) -> list[str]:
    """Save the JobSpec of the job in `folder`. This may take seconds, so call it in a thread.

    Returns warnings about what was ignored or cut down, which ace-server does in silence.
    """
    inputs = folder / INPUTS
    warnings: list[str] = []
    requests = _capped_batches(self._read_requests(kind, inputs / REQUEST, warnings), kind, warnings)
    _require_parts(kind, inputs, requests)

    parts = _first_part(inputs, "src_latents", "audio"), _first_part(inputs, "ref_latents", "ref_audio")
    source, reference = (_validated_sound(inputs / part) if part else None for part in parts)
    JobSpec(kind, [self._validated(kind, request, source, reference) for request in requests], *parts).save(folder)
    return list(dict.fromkeys(warnings))

  def _read_requests(self, kind: JobKind, path: Path, warnings: list[str]) -> list[Request]:
    data = b"{}"
    if path.exists():
      with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    elif kind in ("lm", "synth"):
      raise BadInput('The form has no part `request`. Add one, holding JSON such as {"caption": "warm synthwave"}.')

    requests = read_requests(data, {} if kind == "lm" else {"peak_clip": PEAK_CLIP}, warnings)
    for request in requests:
      self._registry.require_names(request)
    return requests

  def _validated(self, kind: JobKind, request: Request, source: Floats | None, reference: Floats | None) -> Request:
    if kind == "lm":
      request.prompt()
      return request
    if kind == "synth":
      request = resolve_without_model(request, source)

    with self._pipeline_lock:
      try:
        choice = self._pipeline.choose_model(request)
        here = self._pipeline.is_on_disk(choice)
      except BadInput as error:
        raise BadInput("The request's model cannot be used. ", *error.parts) from error
      if here and kind == "synth":  # What has yet to be downloaded is checked when the job runs.
        self._pipeline.checked([request], source, reference)
      elif here:
        self._pipeline.checkpoint(choice)
    return request


def read_requests(data: bytes, defaults: dict[str, Any], warnings: list[str]) -> list[Request]:
  """The requests in a client's JSON. What is ignored of it is added to `warnings`."""
  requests = []
  unknown: dict[str, None] = {}
  for fields in request_objects(data, lambda warning: warnings.append(warning.worded(as_client_term))):
    unknown |= dict.fromkeys(name for name in fields if not is_field(name))
    known = fields_of([pair for pair in fields.items() if is_field(pair[0])])
    requests.append(Request(**defaults | known))
  warnings += _unknown_field_warnings(list(unknown))
  return requests


def _unknown_field_warnings(unknown: list[str]) -> list[str]:
  """A client may send fields of its own, as to ace-server. A synonym or a misspelling of one of ours is refused."""
  if len(unknown) > MAX_UNKNOWN_FIELDS:
    raise BadInput(f"The request has {len(unknown):,} unknown fields, such as `{unknown[0]:.40}`. Leave them out.")
  for name in unknown:
    if name in SYNONYMS or _is_misspelt(name[:100]):
      raise BadInput(no_such_field(name))
  return [f"`{name:.40}` is not a field of a request. It is ignored." for name in unknown]


def _is_misspelt(name: str) -> bool:
  """Swapped letters leave a short name, such as `bmp`, with little similarity."""
  return sorted(name) in map(sorted, FIELDS) or bool(difflib.get_close_matches(name, FIELDS, cutoff=MIN_SIMILARITY))


def _capped_batches(requests: list[Request], kind: JobKind, warnings: list[str]) -> list[Request]:
  """The requests, cut down to MAX_BATCH results in all."""
  if kind not in ("lm", "synth"):
    return requests

  field = f"{kind}_batch_size"
  room = MAX_BATCH
  kept = []
  for request in requests:
    if count := min(getattr(request, field), room):
      kept.append(replace(request, **{field: count}))
      room -= count
  if (asked := sum(getattr(request, field) for request in requests)) > MAX_BATCH:
    warnings.append(f"A job makes {MAX_BATCH} results at most, so the last {asked - MAX_BATCH} are left out.")
  return kept


def _first_part(inputs: Path, *parts: str) -> str | None:
  """The first of `parts` that was sent. An empty reference counts as none, as a form's unused file field is sent so."""
  return next((part for part in parts if (path := inputs / part).exists() and (path.stat().st_size or part != "ref_audio")), None)


def _require_parts(kind: JobKind, inputs: Path, requests: list[Request]) -> None:
  sources = sum((inputs / part).exists() for part in ("audio", "src_latents"))
  if kind in ("understand", "vae") and len(requests) > 1:
    raise BadInput(f"/{kind} takes one request, and got {len(requests)}. Send each in a job of its own.")
  if kind == "vae" and sources != 1:
    raise BadInput("/vae takes a form with exactly one of the parts `audio`, to encode, and `src_latents`, to decode.")
  if kind == "understand" and not (sources or requests[0].codes()):
    raise BadInput("There is nothing to understand. Send a form with `audio` or `src_latents`, or a request with `audio_codes`.")


def _validated_sound(path: Path) -> Floats:
  """Audio is decoded to find its faults and its length, and is then replaced by silence that takes no memory."""
  name = f"the part `{path.name}`"
  if holds_latents(path.name):
    return read_latents(path, name=name)
  with AudioReader(path, name) as reader:
    sound = np.broadcast_to(np.float32(0), (sum(map(len, reader.blocks(max_s=MAX_SECONDS))), CHANNELS))
  require_sound(f"part `{path.name}`", sound)
  return sound
