"""`ace-tiny plan` and `understand`: the planner alone. Both write requests that `generate` reads."""

import contextlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.checkpoint.locate import locate_planner
from ace_tiny.cli.options import (
  INPUT_FILE,
  OUTPUT_FILE,
  SEED,
  json_option,
  model_options,
  planner_option,
  print_json,
  require_outputs,
)
from ace_tiny.cli.progress import ProgressMeter, progress_bar
from ace_tiny.cli.request_options import request_options
from ace_tiny.errors import BadInput
from ace_tiny.pipeline.pipeline import Pipeline
from ace_tiny.pipeline.source_audio import is_pcm, read_sound, require_sound
from ace_tiny.planner.planner import Planner, plan_all
from ace_tiny.request import Request
from ace_tiny.request_files import read_requests, request_json
from ace_tiny.system.files import writing
from ace_tiny.units import Floats

log = logging.getLogger(__name__)


@click.command()
@request_options
@click.option(
  "--mode",
  type=click.Choice(["generate", "inspire", "format"], case_sensitive=False),
  help="generate fills the gaps and writes audio codes. inspire expands an idea, and format tidies a caption and lyrics.",
)
@click.option(
  "--out", type=OUTPUT_FILE, help="Several are numbered from 0.  [default: F0.json beside --request F.json, or stdout]"
)
@planner_option
@model_options(adapters=False)
@json_option
def plan(
  requests: list[Request],
  inputs: list[Path],
  mode: str | None,
  out: Path | None,
  planner: str,
  choice: ModelChoice,
  as_json: bool,
) -> None:
  """Fill in a caption or a request: metadata, lyrics and audio codes."""
  requests = [replace(request, lm_mode=mode or request.lm_mode) for request in requests]
  paths = _plan_paths(sum(request.lm_batch_size for request in requests), click.get_current_context().params, out)
  require_outputs(*paths, inputs=inputs)
  with progress_bar() as progress:
    plans = plan_all(requests, choice, planner, progress)
  _write_requests(plans, paths, progress, as_json)


@click.command()
@click.argument("audio", type=INPUT_FILE, required=False)
@click.option("--src-audio", type=INPUT_FILE, help="The same as AUDIO, as acestep.cpp spells it.")
@click.option("--request", "request_file", type=INPUT_FILE, help="For its audio codes, its sampling fields and its models.")
@click.option("--seed", type=SEED, help="The same seed gives the same result.  [default: random]")
@click.option("--out", type=OUTPUT_FILE, help="[default: stdout]")
@planner_option
@model_options(adapters=False)
@json_option
def understand(
  audio: Path | None,
  src_audio: Path | None,
  request_file: Path | None,
  seed: int | None,
  out: Path | None,
  planner: str,
  choice: ModelChoice,
  as_json: bool,
) -> None:
  """Describe AUDIO, latents or a request's audio codes, as a request."""
  if audio and src_audio:
    raise BadInput("AUDIO and --src-audio both give the recording. Keep one.")
  request, *others = read_requests(request_file) if request_file else [Request()]
  if others:
    raise BadInput(f"{request_file} holds {1 + len(others)} requests, and understand reads one. Save that in a file of its own.")
  if not (audio or src_audio or request.codes()):
    raise BadInput("There is nothing to understand. Give a recording, or a --request that has `audio_codes`.")
  require_outputs(out)
  sound = read_sound(audio or src_audio)
  require_sound("recording", sound)

  model = Planner(locate_planner(choice, planner, request.lm_model), choice)
  with progress_bar() as progress:
    codes = request.codes() if sound is None else _codes(sound, request, choice, progress)
    described = model.understand(codes, request if seed is None else replace(request, seed=seed, lm_seed=seed), progress)
  _write_requests([described], [out] if out else [], progress, as_json)


def _codes(sound: Floats, request: Request, choice: ModelChoice, progress: ProgressMeter) -> list[int]:
  """The audio codes of PCM or latents."""
  engine = Pipeline(choice).engine(replace(request, adapter=""))
  latents = engine.encode(sound, progress=progress) if is_pcm(sound) else sound
  return engine.audio_codes.tokenize(latents, progress)


def _plan_paths(count: int, given: dict[str, Any], out: Path | None) -> list[Path]:
  """A file for each plan, named after --out or else the request file. With neither, the plans go to stdout."""
  if out and count == 1:
    return [out]
  if not out and given["files"] and len(given["files"]) + len(given["words"]) > 1:
    raise BadInput("There are several request files, so the results cannot be named after one. Add --out, such as plans.json.")
  first = out or next(iter(given["files"]), None)
  return [first.with_stem(f"{first.stem}{i}") for i in range(count)] if first else []


def _write_requests(requests: Sequence[Request], paths: Sequence[Path], progress: ProgressMeter, as_json: bool) -> None:
  with contextlib.ExitStack() as all_or_none:
    for request, path in zip(requests, paths, strict=False):
      all_or_none.enter_context(writing(path)).write_bytes(request_json(request))
  objects = [json.loads(request_json(request)) for request in requests]
  if paths:
    log.info("Wrote %s.", ", ".join(map(str, paths)))
  if as_json:
    print_json({"passed": True, "requests": objects, "out": list(map(str, paths)), "stages_s": progress.stages_s})
  elif not paths:
    click.echo(json.dumps(objects if len(objects) > 1 else objects[0], indent=2, ensure_ascii=False).encode())
