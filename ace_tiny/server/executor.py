"""The model process. It takes a job's folder on each line of stdin, and tells of steps and outcomes on stdout.

The four kinds of job, as the model process does them.
"""

import itertools
import json
import logging
import logging.handlers
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from ace_tiny.audio.files import read_audio
from ace_tiny.audio.latent_files import latent_bytes, read_latents
from ace_tiny.checkpoint.locate import locate_planner
from ace_tiny.cli.main import log_to_stderr
from ace_tiny.errors import Failure
from ace_tiny.pipeline.pipeline import Pipeline
from ace_tiny.pipeline.source_audio import SourceLayout, is_pcm
from ace_tiny.pipeline.track import Track, file_format
from ace_tiny.planner.planner import Planner
from ace_tiny.progress import Progress, watched
from ace_tiny.request import Request
from ace_tiny.request_files import request_json
from ace_tiny.server.messages import CANCEL_FILE, INPUTS, RESULTS, JobProgress, JobResult, JobSpec, ServerSettings, holds_latents
from ace_tiny.units import Floats

Files = Iterator[tuple[str, bytes]]


class JobExecutor:
  """With `keep_loaded` it holds the last DiT and the last planner. Without, only one of the two at a time."""

  def __init__(self, settings: ServerSettings):
    self._settings, self._studio = settings, Pipeline(settings.choice, Path(settings.adapters))
    self._planner: tuple[Path, Planner] | None = None

  def do(self, folder: Path, progress: Progress) -> tuple[str, ...]:
    """The names of the results."""
    order, names = JobSpec.load(folder), []
    progress("loading", 0, 0)
    source, reference = (_read(folder / INPUTS / part) if part else None for part in (order.source, order.reference))
    if order.kind != "lm" and not self._settings.keep_loaded:
      self._unload_planner()
    match order.kind:
      case "lm":
        files = self._plan(order.requests, progress)
      case "synth":
        files = self._synth(order.requests, source, reference, progress)
      case "understand":
        files = self._understand(order.requests[0], source, progress)
      case "vae":
        assert source is not None
        files = self._convert(order.requests[0], source, progress)
    (folder / RESULTS).mkdir()
    for name, content in files:
      (folder / RESULTS / name).write_bytes(content)
      names.append(name)
    return tuple(names)

  def _plan(self, requests: list[Request], progress: Progress) -> Files:
    yield "requests.json", _array([plan for request in requests for plan in self._planner_for(request).plan(request, progress)])

  def _synth(self, requests: list[Request], source: Floats | None, reference: Floats | None, progress: Progress) -> Files:
    tracks = self._studio.tracks(requests, source, reference, progress)
    askers = itertools.chain.from_iterable([request] * request.synth_batch_size for request in requests)
    for number, asker in enumerate(askers):
      yield from _track_files(number, next(tracks), asker)

  def _understand(self, request: Request, sound: Floats | None, progress: Progress) -> Files:
    codes, latents = request.codes(), None
    if sound is not None:
      latents = self._encoded(request, sound, progress) if is_pcm(sound) else sound
      codes = self._studio.engine(request).codes(latents, lambda done, total: progress("tokenizing", done, total))
    yield "requests.json", _array([self._planner_for(request).understand(codes, request, progress)])
    if latents is not None and latents is not sound:
      yield "0.vae", latent_bytes(latents, "vae")

  def _convert(self, request: Request, sound: Floats, progress: Progress) -> Files:
    if is_pcm(sound):
      yield "0.vae", latent_bytes(self._encoded(request, sound, progress), "vae")
    else:
      track = Track(request, sound, self._studio.engine(request), SourceLayout(len(sound)), None, progress)
      yield f"0{file_format(request).suffix}", track.encoded()

  def _encoded(self, request: Request, pcm: Floats, progress: Progress) -> Floats:
    windows = itertools.count(1)
    return self._studio.engine(request).encode(pcm, lambda: progress("encoding", next(windows), 0))

  def _planner_for(self, request: Request) -> Planner:
    settings = self._settings
    if not settings.keep_loaded:
      self._studio.unload()
    part = locate_planner(settings.choice, "" if request.lm_model else settings.planner, request.lm_model)
    if self._planner is None or self._planner[0] != part.store.path:
      self._unload_planner()
      self._planner = part.store.path, Planner(part, settings.choice)
    return self._planner[1]

  def _unload_planner(self) -> None:
    if self._planner:
      self._planner[1].close()
    self._planner = None


def _read(path: Path) -> Floats:
  return read_latents(path) if holds_latents(path.name) else read_audio(path)


def _array(requests: list[Request]) -> bytes:
  return b"[" + b",".join(request_json(request).strip() for request in requests) + b"]"


def _track_files(number: int, track: Track, asker: Request) -> Files:
  yield f"{number}{file_format(track.request).suffix}", track.encoded()
  yield f"{number}.vae", latent_bytes(track.latents, "vae")
  # So that it can be sent again: the adapter goes by its name and not its path, and a null `peak_clip` is spelt out.
  fields = json.loads(request_json(track.request)) | {"adapter": asker.adapter, "peak_clip": asker.peak_clip}
  yield f"{number}.json", json.dumps({k: v for k, v in fields.items() if v != ""}, indent=2, ensure_ascii=False).encode()


ORPHAN_GRACE_S = 4.0
# Their warnings are about the request, so the client gets them too.
REQUEST_LOGS = ("ace_tiny.tasks", "ace_tiny.planner", "ace_tiny.checkpoint.tokenizer")


def take_orders(folders: "queue.SimpleQueue[Path]") -> None:
  """stdin closes when the server dies, however it dies, and gigabytes of weights must not outlive it."""
  for line in open(0, "rb", buffering=0):  # noqa: SIM115 (sys.stdin's lock would abort the interpreter's exit)
    folders.put(Path(os.fsdecode(line.removesuffix(b"\n"))))
  os.killpg(0, signal.SIGTERM)
  time.sleep(ORPHAN_GRACE_S)
  os.killpg(0, signal.SIGKILL)


def attempt(workshop: JobExecutor, folder: Path, tell: Callable[[JobProgress], None]) -> JobResult:
  """Any other exception ends the process, whose state can then no longer be trusted."""
  logged = logging.handlers.BufferingHandler(sys.maxsize)
  logged.setLevel(logging.WARNING)
  logged.addFilter(lambda record: record.name.startswith(REQUEST_LOGS))
  logging.getLogger().addHandler(logged)
  try:
    files = workshop.do(folder, watched(lambda *step: tell(JobProgress(*step)), (folder / CANCEL_FILE).exists))
    return JobResult(files, warnings=tuple(dict.fromkeys(record.getMessage() for record in logged.buffer)))
  except Failure as error:
    return JobResult(error=str(error))
  except OSError as error:
    return JobResult(error=f"Cannot keep the result: {error.strerror}. Make room, or start the server with another TMPDIR.")
  finally:
    logging.getLogger().removeHandler(logged)


def main() -> None:
  reports = os.fdopen(os.dup(1), "wb")
  os.dup2(2, 1)  # Whatever a library prints goes to the log.
  logging.basicConfig(format="%(message)s")  # The server adds the prefix.
  log_to_stderr()
  folders: queue.SimpleQueue[Path] = queue.SimpleQueue()
  threading.Thread(target=take_orders, args=[folders], daemon=True).start()

  def tell(report: JobProgress | JobResult) -> None:
    reports.write(msgspec.json.encode(report) + b"\n")
    reports.flush()

  workshop = JobExecutor(msgspec.json.decode(sys.argv[1], type=ServerSettings))
  while True:
    tell(attempt(workshop, folders.get(), tell))


if __name__ == "__main__":
  main()
