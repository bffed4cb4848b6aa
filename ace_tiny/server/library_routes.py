"""The library's HTTP routes, and the part that it plays in a job: giving the source and the timbre, and keeping the tracks."""

import asyncio
import dataclasses
import logging
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
from aiohttp import web

from ace_tiny.errors import BadInput, Failure, TooLong
from ace_tiny.request_files import MAX_BYTES
from ace_tiny.server import parsing
from ace_tiny.server.client_input import MAX_JSON_BYTES, Parsed, parse_body, parse_json, parse_query
from ace_tiny.server.jobs import Job
from ace_tiny.server.library import LATENTS, LYRICS, REQUEST, Library, Name, NoSuchTake, Take, TakeId, TakeNotes
from ace_tiny.server.library_search import View, children_of, family, search
from ace_tiny.server.messages import INPUTS, RESULTS, JobResult, JobSpec, as_client_term, content_type_of
from ace_tiny.web.app import error_response

PAGE_TAKES, MAX_PAGE_TAKES = 50, 500
MAX_UPLOADS = 8  # under way at once
MAX_FAULTS = 10  # in a listing

TRACK_FILES = {".json": REQUEST, ".vae": LATENTS, ".lrc": LYRICS}  # by their suffixes among a job's results
MODEL_CHOSEN_FIELDS = ("inference_steps", "guidance_scale", "shift", "solver")

log = logging.getLogger(__name__)


class Listing(msgspec.Struct, frozen=True):
  """The query of `GET /library`."""

  q: Annotated[str, msgspec.Meta(max_length=500)] = ""
  view: View = "all"
  family: TakeId | None = None
  offset: Annotated[int, msgspec.Meta(ge=0)] = 0
  limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_PAGE_TAKES)] = PAGE_TAKES


class Upload(TakeNotes, frozen=True, kw_only=True, forbid_unknown_fields=True):
  """The part `take` of `POST /library`."""

  id: TakeId | None = None
  extension: Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9]{1,5}\Z")] = "bin"


class Change(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
  """The body of `PATCH /library/ID`."""

  name: Name | None = None
  favourite: bool | None = None
  deleted: bool | None = None


class JobLinks(msgspec.Struct, frozen=True):
  """What the query of a job's POST asks of the library."""

  source: TakeId | None = None
  reference: TakeId | None = None
  keep: bool = False
  parent: TakeId | None = None
  name: Name = ""


@dataclass
class LibraryRoutes:
  """Lists, serves, adds, changes and erases takes."""

  library: Library
  scratch: Path  # for uploads under way
  _uploads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_UPLOADS), init=False)

  def routes(self) -> list[web.RouteDef]:
    return [
      web.get("/library", self._list),
      web.post("/library", self._upload),
      web.get("/library/{id}", self._describe),
      web.patch("/library/{id}", self._change),
      web.delete("/library/{id}", self._erase),
      web.get("/library/{id}/{file}", self._file),
    ]

  async def _list(self, request: web.Request) -> web.Response:
    return _json_response(await asyncio.to_thread(self._listing, parse_query(request, Listing)))

  def _listing(self, asked: Listing) -> dict[str, Any]:
    takes, faults = self.library.takes()
    depths = family(takes, self._find(asked.family)) if asked.family else dict.fromkeys(search(takes, asked.view, asked.q), 0)

    children = children_of(takes)
    page = [
      _described(take) | _kin(take, takes) | {"children": len(children[take.id]), "depth": depths[take]}
      for take in list(depths)[asked.offset : asked.offset + asked.limit]
    ]
    return {"takes": page, "total": len(depths), "folder": str(self.library.folder), "unreadable": faults[:MAX_FAULTS]}

  async def _describe(self, request: web.Request) -> web.Response:
    return _json_response(_described(await self._named(request)))

  async def _file(self, request: web.Request) -> web.FileResponse:
    take, name = await self._named(request), request.match_info["file"]
    if name not in take.files:
      raise web.HTTPNotFound(text=f"The take has no such file. It has {', '.join(take.files)}.")
    return web.FileResponse(take.folder / name, headers={"Content-Type": content_type_of(name)})

  async def _change(self, request: web.Request) -> web.Response:
    change, take = await parse_body(request, Change), await self._named(request)
    changes: dict[str, Any] = {}
    if change.name is not None:
      changes["name"] = " ".join(change.name.split())
    if change.favourite is not None:
      changes["favourite"] = change.favourite
    if change.deleted is not None:
      changes["deleted_at"] = take.record.deleted_at or datetime.now(UTC) if change.deleted else None

    take = await asyncio.to_thread(self.library.change, take.id, **changes)
    if change.deleted:
      await asyncio.to_thread(self.library.clear_out)
    return _json_response(_described(take))

  async def _erase(self, request: web.Request) -> web.Response:
    take = await self._named(request)
    await asyncio.to_thread(self.library.erase, take.id)
    return _json_response({"id": take.id})

  async def _upload(self, request: web.Request) -> web.Response:
    if self._uploads.locked():
      raise web.HTTPServiceUnavailable(text=f"{MAX_UPLOADS} uploads are already under way. Wait for one.")
    try:
      async with self._uploads:
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as folder:
          await parsing.receive(request, Path(folder), ("audio", "request", "take"))
          return _json_response(_described(await asyncio.to_thread(self._add_upload, Path(folder))))
    except TooLong as error:
      return error_response(413, error.worded(as_client_term))
    except OSError as error:
      raise Failure(f"Cannot keep the upload: {error.strerror}. Make room, or start the server with another TMPDIR.") from error

  def _add_upload(self, folder: Path) -> Take:
    if not (folder / "audio").exists():
      raise BadInput("There is no sound to add. Send a multipart form with the part `audio`.")
    _read_part(folder / "request", dict, MAX_BYTES)
    upload = _read_part(folder / "take", Upload, MAX_JSON_BYTES)
    notes = TakeNotes(**{name: getattr(upload, name) for name in TakeNotes.__struct_fields__})
    others = {REQUEST: folder / "request"} if (folder / "request").exists() else {}

    take = self.library.add(upload.id, notes, folder / "audio", f".{upload.extension}", others)
    is_wanted_again = take.record.deleted_at and not (upload.id or upload.deleted_at)
    return self.library.change(take.id, deleted_at=None) if is_wanted_again else take

  async def _named(self, request: web.Request) -> Take:
    return await asyncio.to_thread(self._find, request.match_info["id"])

  def _find(self, id: str) -> Take:
    try:
      return self.library.find(id)
    except NoSuchTake as error:
      raise web.HTTPNotFound(text=str(error)) from error


@dataclass(frozen=True)
class LinkedJob:
  """A job's dealings with the library. Each method waits for the disk."""

  library: Library
  links: JobLinks

  def check(self) -> int:
    """Refuse links that cannot be followed, and return the bytes that they add to the job's inputs."""
    if self.links.keep:
      self.library.require_writable()
    return sum(path.stat().st_size for path in self._inputs().values())

  def copy_inputs(self, job: Job) -> None:
    for part, path in self._inputs().items():
      if (job.folder / INPUTS / part).exists():
        raise BadInput(f"The part `{part}` is sent, and the query names a take for it too. Keep one.")
      shutil.copyfile(path, job.folder / INPUTS / part)

  def keep_tracks(self, job: Job, result: JobResult) -> JobResult:
    """Add a finished job's tracks to the library. If that fails, they can still be fetched from the job."""
    links, results = self.links, job.folder / RESULTS
    warnings = tuple(dataclasses.replace(job, result=result).warnings)
    ids = []
    try:
      requests = [request for request in JobSpec.load(job.folder).requests for _ in range(request.synth_batch_size)]
      for number, request in enumerate(requests):
        paths = [results / name for name in result.files if Path(name).stem == str(number)]
        [audio] = [path for path in paths if path.suffix in (".wav", ".mp3")]
        notes = TakeNotes(
          name=" ".join(links.name.split()),
          parent=links.parent or links.source,
          source=links.source,
          reference=links.reference,
          extend=request.extend,
          left_open=tuple(name for name in MODEL_CHOSEN_FIELDS if not getattr(request, name)),
          warnings=warnings,
        )
        others = {TRACK_FILES[path.suffix]: path for path in paths if path.suffix in TRACK_FILES}
        ids.append(self.library.add(f"{job.id}-{number}", notes, audio, audio.suffix, others).id)
    except (Failure, OSError) as error:
      warning = f"Not every track was kept. {error.worded(as_client_term) if isinstance(error, Failure) else error}"
      log.warning("Job %s: %s", job.id, warning)
      result = msgspec.structs.replace(result, warnings=(*result.warnings, warning))
    return msgspec.structs.replace(result, takes=tuple(ids))

  def _inputs(self) -> dict[str, Path]:
    """The library's files, by the form parts that they stand for."""
    named = {"audio": self.links.source, "ref_audio": self.links.reference}
    paths = {part: self.library.find(id).audio_path for part, id in named.items() if id}
    if lost := [path for path in paths.values() if not path.is_file()]:
      raise BadInput(f"The take {lost[0].parent.name} has lost its file {lost[0].name}. Put it back, or choose another take.")
    return paths


def _read_part(path: Path, kind: type[Parsed], max_bytes: int) -> Parsed:
  """A form part of JSON. One that is absent counts as an empty object."""
  if path.exists() and path.stat().st_size > max_bytes:
    raise BadInput(f"The part `{path.name}` is over the limit of {max_bytes:,} bytes. Send less.")
  return parse_json(path.read_bytes() if path.exists() else b"{}", kind, f"The part `{path.name}`")


def _described(take: Take) -> dict[str, Any]:
  return msgspec.structs.asdict(take.record) | {
    "id": take.id,
    "title": take.title,
    "files": take.files,
    "request": take.request_text,
  }


def _kin(take: Take, takes: Mapping[str, Take]) -> dict[str, str | None]:
  """The titles of the takes that this one names, or None where it names none or they are erased."""
  named = {"parent_title": take.record.parent, "reference_title": take.record.reference}
  return {key: takes[id].title if id and id in takes else None for key, id in named.items()}


def _json_response(answer: object) -> web.Response:
  return web.Response(body=msgspec.json.encode(answer), content_type="application/json")
