"""The model process, which runs the server's jobs.

Each line of stdin is a job's folder. Each line of stdout is a JobProgress or, last for each job, a JobResult.
"""

import json
import os
import queue
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ace_tiny import pipeline, planner
from ace_tiny.audio.files import read_audio
from ace_tiny.audio.latent_files import latent_bytes, read_latents
from ace_tiny.checkpoint import tokenizer
from ace_tiny.checkpoint.locate import locate_planner
from ace_tiny.checkpoint.model_choice import sa3_variant
from ace_tiny.checkpoint.sa3 import tokenizer as sa3_tokenizer
from ace_tiny.errors import Failure
from ace_tiny.pipeline.pipeline import Pipeline
from ace_tiny.pipeline.source_audio import SourceLayout, is_pcm
from ace_tiny.pipeline.track import Track, file_format
from ace_tiny.planner.planner import Planner
from ace_tiny.progress import Progress, cancellable
from ace_tiny.request import Request
from ace_tiny.request_files import request_json
from ace_tiny.server.messages import (
  CANCEL_FILE,
  INPUTS,
  RESULTS,
  JobProgress,
  JobResult,
  JobSpec,
  ServerSettings,
  as_client_term,
  holds_latents,
)
from ace_tiny.system.child_process import end_with_parent, read_spec
from ace_tiny.system.logs import collect_warnings
from ace_tiny.units import Floats

REQUEST_LOGS = (
  pipeline.__name__,
  planner.__name__,
  tokenizer.__name__,
  sa3_tokenizer.__name__,
)  # Their warnings go to the client.

Files = Iterator[tuple[str, bytes]]  # names and contents


class JobExecutor:
  """Runs the four kinds of job. With `keep_loaded` it holds the last DiT and the last planner, and without only one of them."""

  def __init__(self, settings: ServerSettings):
    self._settings = settings
    self._pipeline = Pipeline(settings.choice, Path(settings.adapters))
    self._planner: tuple[Path, Planner] | None = None

  def run(self, folder: Path, progress: Progress) -> JobResult:
    """Any exception but a Failure or an OSError ends the process, whose state can then no longer be trusted."""
    names = []
    with collect_warnings(*REQUEST_LOGS, also_log=True) as warnings:
      try:
        (folder / RESULTS).mkdir()
        for name, content in self._files(folder, progress):
          (folder / RESULTS / name).write_bytes(content)
          names.append(name)
      except Failure as error:
        return JobResult(error=error.parts)
      except OSError as error:
        return JobResult(
          error=(f"Cannot keep the result: {error.strerror}. Make room, or start the server with another TMPDIR.",)
        )
    return JobResult(tuple(names), warnings=warnings.take(as_client_term))

  def _files(self, folder: Path, progress: Progress) -> Files:
    spec = JobSpec.load(folder)
    progress("loading", 0, 0)
    source, reference = (_read_input(folder / INPUTS / part) if part else None for part in (spec.source, spec.reference))
    if spec.kind != "lm" and not self._settings.keep_loaded:
      self._unload_planner()

    match spec.kind:
      case "lm":
        return self._plan(spec.requests, progress)
      case "synth":
        return self._synth(spec.requests, source, reference, progress)
      case "understand":
        return self._understand(spec.requests[0], source, progress)
      case "vae":
        assert source is not None
        return self._convert(spec.requests[0], source, progress)

  def _plan(self, requests: list[Request], progress: Progress) -> Files:
    plans = [plan for request in requests for plan in self._planner_for(request).plan(request, progress)]
    yield "requests.json", _json_array(plans)

  def _synth(self, requests: list[Request], source: Floats | None, reference: Floats | None, progress: Progress) -> Files:
    tracks = self._pipeline.tracks(requests, source, reference, progress)
    per_track = [request for request in requests for _ in range(request.synth_batch_size)]
    for number, request in enumerate(per_track):
      yield from _track_files(number, next(tracks), request)

  def _understand(self, request: Request, sound: Floats | None, progress: Progress) -> Files:
    codes = request.codes()
    if sound is not None:
      latents = self._pipeline.engine(request).encode(sound, progress=progress) if is_pcm(sound) else sound
      codes = self._pipeline.engine(request).audio_codes.tokenize(latents, progress)
    yield "requests.json", _json_array([self._planner_for(request).understand(codes, request, progress)])
    if sound is not None and is_pcm(sound):
      yield "0.vae", latent_bytes(latents, "vae")

  def _convert(self, request: Request, sound: Floats, progress: Progress) -> Files:
    engine = self._pipeline.engine(request)
    if is_pcm(sound):
      yield "0.vae", latent_bytes(engine.encode(sound, progress=progress), "vae")
    else:
      track = Track(request, sound, engine, SourceLayout(len(sound)), None, progress)
      yield f"0{file_format(request).suffix}", track.encoded()

  def _planner_for(self, request: Request) -> Planner:
    if not self._settings.keep_loaded:
      self._pipeline.unload()
    part = locate_planner(self._settings.choice, "" if request.lm_model else self._settings.planner, request.lm_model)
    if self._planner is None or self._planner[0] != part.store.path:
      self._unload_planner()
      self._planner = part.store.path, Planner(part, self._settings.choice)
    return self._planner[1]

  def _unload_planner(self) -> None:
    if self._planner:
      self._planner[1].close()
    self._planner = None


def _read_input(path: Path) -> Floats:
  return read_latents(path) if holds_latents(path.name) else read_audio(path)


def _json_array(requests: list[Request]) -> bytes:
  return b"[" + b",".join(request_json(request).strip() for request in requests) + b"]"


def _track_files(number: int, track: Track, request: Request) -> Files:
  yield f"{number}{file_format(track.request).suffix}", track.encoded()
  if not sa3_variant(track.request.synth_model):  # The format holds only ACE-Step's latents.
    yield f"{number}.vae", latent_bytes(track.latents, "vae")
  if track.request.lrc:
    yield f"{number}.lrc", track.lrc().encode()
  # So that it can be sent again: the adapter goes by its name and not its path, and a null `peak_clip` is spelt out.
  fields = json.loads(request_json(track.request)) | {"adapter": request.adapter, "peak_clip": request.peak_clip}
  yield f"{number}.json", json.dumps({k: v for k, v in fields.items() if v != ""}, indent=2, ensure_ascii=False).encode()


def main() -> None:
  reports = os.fdopen(os.dup(1), "wb")
  os.dup2(2, 1)  # Whatever a library prints goes to the log.

  def send(report: JobProgress | JobResult) -> None:
    reports.write(msgspec.json.encode(report) + b"\n")
    reports.flush()

  lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
  end_with_parent(lines.put)  # Gigabytes of weights must not outlive the server.
  executor = JobExecutor(read_spec(ServerSettings, log_prefix=""))  # The server adds the prefix.
  while True:
    folder = Path(os.fsdecode(lines.get()))
    progress = cancellable(lambda *step: send(JobProgress(*step)), (folder / CANCEL_FILE).exists)
    send(executor.run(folder, progress))


if __name__ == "__main__":
  main()
