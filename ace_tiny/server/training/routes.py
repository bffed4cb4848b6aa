"""The HTTP routes under /training. They serve the page alone, and may change with it."""

import asyncio
import contextlib
import dataclasses
import functools
import secrets
import shutil
import urllib.parse
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import msgspec
from aiohttp import web
from msgspec.structs import replace

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.locate import locate, names
from ace_tiny.checkpoint.published import PLANNER
from ace_tiny.errors import BadInput, Failure
from ace_tiny.kernels.precision import INTEGER_PRECISIONS
from ace_tiny.server import parsing
from ace_tiny.server.client_input import parse_body
from ace_tiny.server.library import outline
from ace_tiny.server.messages import ServerSettings, content_type_of
from ace_tiny.server.training.folders import Trash, file_name, find_folder, folders_in, new_folder_path, subfolder
from ace_tiny.server.training.messages import Guess, Outcome, TaskKind, TaskSpec
from ace_tiny.server.training.runs import OTHER_MODEL, RANGES, Run, RunOptions, RunRequest
from ace_tiny.server.training.song_set import SongSet, is_audio, require_song
from ace_tiny.server.training.tasks import Task, TaskQueue
from ace_tiny.training.run_folder import TrainingOptions
from ace_tiny.units import frames_in

PREFIX = "/training"
PAGE = Path(__file__).with_name("static")
MAX_TAGS_BYTES = 1 << 20

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


class Named(msgspec.Struct, forbid_unknown_fields=True):
  """The body that makes or renames a set."""

  name: str


class NewRun(msgspec.Struct, forbid_unknown_fields=True):
  """The body that starts a run."""

  name: str
  song_set: str
  trigger: str = ""
  options: RunOptions = RunOptions()


class Resumption(msgspec.Struct, forbid_unknown_fields=True):
  """The body that resumes a run, with all that may change on the way."""

  steps: int | None = None
  learning_rate: float | None = None


class TrainingRoutes:
  """The request handlers. `root` holds songs/, runs/ and models/, each of which is made when it is first needed."""

  def __init__(self, settings: ServerSettings, root: Path):
    self.tasks = TaskQueue(settings)
    self._settings = settings
    self._root = root
    self._songs, self._runs, self._trash = root / "songs", root / "runs", Trash(root / "trash")
    self._edits, self._exports = ThreadPoolExecutor(1), ThreadPoolExecutor(1)  # One thread each, so that no two writes overlap.
    precision = "auto" if settings.choice.precision in INTEGER_PRECISIONS else settings.choice.precision
    self._choice = replace(settings.choice, precision=precision, adapter=None, adapter_scale=1.0)

  def add_to(self, app: web.Application) -> None:
    song_set, run = f"{PREFIX}/sets/{{set:[^/]+}}", f"{PREFIX}/runs/{{run:[^/]+}}"
    checkpoint = rf"{run}/checkpoints/{{step:[0-9]{{1,9}}}}"
    app.cleanup_ctx.append(self._lifetime)
    app.add_routes(
      [
        web.get(PREFIX, self._overview),
        web.post(f"{PREFIX}/undo", self._undo),
        web.post(f"{PREFIX}/sets", self._make_set),
        web.get(song_set, self._show_set),
        web.patch(song_set, self._rename_set),
        web.delete(song_set, self._delete_set),
        web.put(f"{song_set}/file", self._upload),
        web.get(f"{song_set}/file", self._send_song),
        web.get(f"{song_set}/waveform", functools.partial(self._send_waveform, self._song)),
        web.patch(f"{song_set}/file", self._edit_song),
        web.delete(f"{song_set}/file", self._remove_file),
        web.post(f"{song_set}/tag", functools.partial(self._work_on_set, "tag")),
        web.post(f"{song_set}/prepare", functools.partial(self._work_on_set, "prepare")),
        web.post(f"{song_set}/stop", self._stop),
        web.post(f"{PREFIX}/runs", self._start_run),
        web.get(run, self._show_run),
        web.delete(run, self._delete_run),
        web.post(f"{run}/resume", self._resume),
        web.post(f"{run}/stop", self._stop),
        web.get(f"{checkpoint}/preview", self._send_preview),
        web.get(f"{checkpoint}/waveform", functools.partial(self._send_waveform, self._preview)),
        web.get(f"{checkpoint}/{{form:peft|comfyui}}", self._download),
        web.post(f"{checkpoint}/use", self._use),
        web.post(f"{checkpoint}/merge", self._merge),
      ]
    )

  async def _lifetime(self, app: web.Application) -> AsyncIterator[None]:
    with self._edits, self._exports:
      self._edits.submit(self._trash.empty_old)
      async with self.tasks.working():
        yield

  @functools.cached_property
  def _model(self) -> Checkpoint:
    """The server has fetched it by the time that it answers."""
    return locate(self._choice)

  @functools.cached_property
  def _constants(self) -> dict[str, Any]:
    return {
      "folder": str(self._root),
      "has_planner": bool(names(self._choice)[PLANNER.key]),
      "defaults": dataclasses.asdict(TrainingOptions()),
      "ranges": RANGES,
      "max_upload_bytes": parsing.MAX_BODY_BYTES,
    }

  async def _overview(self, request: web.Request) -> web.Response:
    """Every set and run, with its task. The page asks for it again and again, so it reads no song and no log."""

    def read() -> tuple[list[Path], dict[Path, dict[str, Any]]]:
      newest_first = sorted(map(Run, folders_in(self._runs).values()), key=lambda run: -run.begun_ns())
      return list(folders_in(self._songs).values()), {run.path: run.summary() for run in newest_first if run.exists()}

    tasks = self._tasks_now()  # Before the folders are read, so that a task that ends meanwhile is not shown with stale files.
    sets, runs = await _in_thread(None, read)
    return web.json_response(
      {
        **self._constants,
        "sets": [{"name": path.name, "task": tasks.get(path)} for path in sets],
        "runs": [summary | {"task": tasks.get(path)} for path, summary in runs.items()],
      }
    )

  def _tasks_now(self) -> dict[Path, dict[str, Any]]:
    return {Path(task.spec.folder): self.tasks.describe(task) for task in self.tasks.all()}

  def _report(self, folder: Path) -> dict[str, Any]:
    """What the folder's latest task has to say."""
    task = self.tasks.latest(folder)
    return {"log": list(task.lines) if task else [], "outcome": task and msgspec.to_builtins(task.outcome)}

  async def _undo(self, request: web.Request) -> web.Response:
    await _in_thread(self._edits, self._trash.restore, request.query.get("id", ""))
    return web.json_response({})

  async def _stop(self, request: web.Request) -> web.Response:
    if task := self.tasks.active(self._set(request).path if "set" in request.match_info else self._run(request).path):
      self.tasks.stop(task)
    return web.json_response({})

  def _require_idle(self, folder: Path) -> None:
    if self.tasks.active(folder):
      raise web.HTTPConflict(text=f"{folder.name!r} is being worked on. Wait, or stop that first.")

  async def _delete(self, folder: Path) -> web.Response:
    self._require_idle(folder)
    self.tasks.forget(folder)
    return web.json_response({"undo": await _in_thread(self._edits, self._trash.put, [folder])})

  # Sets of songs

  def _set(self, request: web.Request) -> SongSet:
    return SongSet(find_folder(self._songs, request.match_info["set"], "set"), self._trash)

  async def _make_set(self, request: web.Request) -> web.Response:
    name = (await parse_body(request, Named)).name
    with _disk_errors():
      (path := new_folder_path(self._songs, name, "set")).mkdir()
    return web.json_response({"name": path.name})

  async def _show_set(self, request: web.Request) -> web.Response:
    songs = self._set(request)
    report = self._report(songs.path)
    return web.json_response(await _in_thread(self._edits, songs.describe) | report)

  async def _rename_set(self, request: web.Request) -> web.Response:
    name, old = (await parse_body(request, Named)).name, self._set(request).path
    self._require_idle(old)
    self.tasks.forget(old)
    new = await _in_thread(self._edits, lambda: old.rename(new_folder_path(self._songs, name, "set", renaming=old)))
    return web.json_response({"name": new.name})

  async def _delete_set(self, request: web.Request) -> web.Response:
    return await self._delete(self._set(request).path)

  async def _upload(self, request: web.Request) -> web.Response:
    """The body is the file. It is hidden until it has been checked. One from a dropped folder keeps its place in it."""
    songs, name = self._set(request), file_name(request.query.get("name", ""))
    folder = subfolder(request.query.get("folder", ""))
    is_song = is_audio(name)
    scratch = songs.path / f".upload-{secrets.token_hex(8)}"
    try:
      with _disk_errors():
        scratch.mkdir()
        await parsing.receive(request, scratch, parts=())
      if is_song:
        await _in_thread(None, require_song, scratch / parsing.REQUEST, name)
      name = await _in_thread(self._edits, songs.add, scratch / parsing.REQUEST, folder / name)
    finally:
      await _in_thread(self._edits, shutil.rmtree, scratch, ignore_errors=True)
    return web.json_response({"name": name})

  def _song(self, request: web.Request) -> Path:
    return self._set(request).audio(request.query.get("name", ""))

  async def _send_song(self, request: web.Request) -> web.FileResponse:
    return _sound_response(await _in_thread(None, self._song, request))

  async def _send_waveform(self, find: Callable[[web.Request], Path], request: web.Request) -> web.Response:
    path = await _in_thread(None, find, request)
    return web.json_response(await _in_thread(None, lambda: _waveform(path, path.stat().st_mtime_ns)))

  async def _edit_song(self, request: web.Request) -> web.Response:
    typed = await parse_body(request, dict[str, str], MAX_TAGS_BYTES)
    return web.json_response(
      {"tags": await _in_thread(self._edits, self._set(request).edit, request.query.get("name", ""), typed)}
    )

  async def _remove_file(self, request: web.Request) -> web.Response:
    return web.json_response({"undo": await _in_thread(self._edits, self._set(request).remove, request.query.get("name", ""))})

  async def _work_on_set(self, kind: TaskKind, request: web.Request) -> web.Response:
    songs = self._set(request)
    self._require_idle(songs.path)

    async def save(guess: Guess) -> None:
      await _in_thread(self._edits, songs.fill_in, guess.song, guess.tags)

    self.tasks.submit(Task(self._spec(kind, songs.path), on_guess=save))
    return web.json_response({})

  def _spec(self, kind: TaskKind, folder: Path) -> TaskSpec:
    return TaskSpec(kind, self._choice, self._settings.planner, str(folder))

  # Runs

  def _run(self, request: web.Request) -> Run:
    if not (run := Run(find_folder(self._runs, request.match_info["run"], "run"))).exists():
      raise web.HTTPNotFound(text=f"{run.path.name!r} holds no training run. Choose one that the page lists.")
    return run

  async def _start_run(self, request: web.Request) -> web.Response:
    body = await parse_body(request, NewRun)
    songs = SongSet(find_folder(self._songs, body.song_set, "set"), self._trash)
    options = {"steps": TrainingOptions.steps} | body.options.given()
    self._model.require_frames(frames_in(options.get("preview_s", TrainingOptions.preview_s)))

    def create() -> Run:
      run = Run(new_folder_path(self._runs, body.name, "run"))
      run.create(songs, RunRequest(song_set=body.song_set, trigger=body.trigger, options=options))
      return run

    async def start() -> Run:
      run = await _in_thread(self._edits, create)
      self._train(run)
      return run

    return web.json_response({"name": (await asyncio.shield(start())).path.name})  # It starts even if the page closes now.

  async def _resume(self, request: web.Request) -> web.Response:
    body = await parse_body(request, Resumption)
    run, changes = self._run(request), RunOptions(steps=body.steps, learning_rate=body.learning_rate).given()
    if self.tasks.active(run.path) and not changes:
      self.tasks.hurry()
      return web.json_response({})

    self._require_idle(run.path)
    if (earlier := run.request()) is None:
      raise BadInput(f"`ace-tiny train` began this run, and knows its songs. Resume it there, with --out {run.path}.")
    if run.folder.is_run() and run.folder.record().weights != self._model.fingerprint:
      raise BadInput(OTHER_MODEL)
    if (options := earlier.options | changes)["steps"] < (reached := max(run.folder.checkpoints(), default=0)):
      raise BadInput(f"The run is at step {reached} already. Ask for more `steps`.")
    with _disk_errors():
      run.save_request(replace(earlier, options=options, error=""))
    self._train(run)
    return web.json_response({})

  def _train(self, run: Run) -> None:
    def keep_error(outcome: Outcome) -> None:
      if outcome.error and (request := run.request()):
        run.save_request(replace(request, error=outcome.error))

    self.tasks.submit(Task(self._spec("train", run.path), on_end=lambda outcome: _in_thread(self._edits, keep_error, outcome)))

  async def _show_run(self, request: web.Request) -> web.Response:
    run = self._run(request)
    report = self._report(run.path)
    return web.json_response(await _in_thread(None, lambda: run.describe(self._model.fingerprint)) | report)

  async def _delete_run(self, request: web.Request) -> web.Response:
    run = self._run(request)
    self._require_idle(run.path)
    with run.folder.claimed():  # which refuses one that `ace-tiny train` is working on
      pass
    return await self._delete(run.path)

  # Checkpoints

  def _checkpoint(self, request: web.Request) -> tuple[Run, int]:
    return self._run(request), int(request.match_info["step"])

  def _preview(self, request: web.Request) -> Path:
    run, step = self._checkpoint(request)
    if not (path := run.folder.preview(step)).is_file():
      raise web.HTTPNotFound(text=f"Step {step} has no preview. Choose another checkpoint.")
    return path

  async def _send_preview(self, request: web.Request) -> web.FileResponse:
    return _sound_response(self._preview(request))

  async def _download(self, request: web.Request) -> web.Response:
    run, step = self._checkpoint(request)
    if request.match_info["form"] == "peft":
      suffix, content = ".zip", await _in_thread(self._exports, run.peft_zip, step)
    else:
      suffix, content = ".safetensors", await _in_thread(self._exports, run.comfyui_file, step, self._model)
    name = urllib.parse.quote(run.export_name(step) + suffix, safe="", errors="replace")
    return web.Response(body=content, headers={"Content-Disposition": f"attachment; filename*=UTF-8''{name}"})

  async def _use(self, request: web.Request) -> web.Response:
    run, step = self._checkpoint(request)
    name = await _in_thread(self._edits, run.install, step, self._model, Path(self._settings.adapters))
    return web.json_response({"adapter": name})

  async def _merge(self, request: web.Request) -> web.Response:
    run, step = self._checkpoint(request)
    return web.json_response({"path": str(await _in_thread(self._exports, run.merge, step, self._model, self._root / "models"))})


def _sound_response(path: Path) -> web.FileResponse:
  return web.FileResponse(path, headers={"Content-Type": content_type_of(path.name)})


@functools.lru_cache(maxsize=2000)
def _waveform(path: Path, modified_ns: int) -> dict[str, Any]:
  seconds, peaks = outline(path, path.name)
  return {"seconds": seconds, "peaks": msgspec.to_builtins(peaks)}


async def _in_thread(
  threads: Executor | None, function: Callable[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Value:
  """A write that was asked for is made even if its client has left."""
  with _disk_errors():
    return await asyncio.shield(asyncio.get_running_loop().run_in_executor(threads, functools.partial(function, *args, **kwargs)))


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
  try:
    yield
  except OSError as error:
    raise Failure(f"Cannot use {error.filename or 'the disk'}: {error.strerror}. Check its room and its permissions.") from error
