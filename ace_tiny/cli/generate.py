"""`ace-tiny generate`, `plan` and `understand`, and how a caption, request files and flags become their requests.

`generate` makes tracks. The other two run the planner alone, and write requests that `generate` reads.
"""

import contextlib
import functools
import json
import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource
from msgspec.structs import replace

from ace_tiny.audio.files import require_audio_output
from ace_tiny.audio.formats import AudioFormat, FormatName
from ace_tiny.audio.latent_files import write_latents
from ace_tiny.checkpoint.locate import locate_planner
from ace_tiny.checkpoint.model_choice import ModelChoice, is_stable_audio
from ace_tiny.cli.options import (
  INPUT_FILE,
  OUTPUT_FILE,
  PROMPT_FLAGS,
  SEED,
  Command,
  Seconds,
  format_options,
  json_option,
  model_options,
  planner_option,
  print_json,
  prompt_fields,
  require_outputs,
  with_options,
)
from ace_tiny.cli.progress import ProgressMeter, progress_bar
from ace_tiny.errors import BadInput
from ace_tiny.pipeline.pipeline import Pipeline
from ace_tiny.pipeline.source_audio import is_pcm, names_region, read_sound, require_sound
from ace_tiny.pipeline.track import Track, lrc_path
from ace_tiny.planner.planner import Planner, plan_all
from ace_tiny.prompt import StemPrompt
from ace_tiny.request import CODE_RATE, FLAG_NAMES, MAX_DURATION_S, STEM_TASKS, Request, TaskType
from ace_tiny.request_files import fields_of, read_requests, request_json
from ace_tiny.system.files import sidecar_path, writing
from ace_tiny.system.machine import peak_host_bytes
from ace_tiny.units import Floats

MAX_TRACKS = 1000
FIELD_FLAGS = ("duration", "seed", "task_type", "retake_variance", "retake_seed", "extend")

log = logging.getLogger(__name__)


def request_options(command: Command) -> Command:
  """Give the command its `requests: list[Request]`, and `inputs: list[Path]`, the files that they came from."""

  @functools.wraps(command)
  def with_requests(
    *args: Any, words: tuple[str, ...], files: tuple[Path, ...], assignments: tuple[str, ...], **options: Any
  ) -> Any:
    lyrics_file = options["lyrics_file"]
    flags = prompt_fields(options)
    StemPrompt("", **flags)  # To a request a tempo of 0 means none. As a flag it is a mistake.
    flags |= {name: value for name in FIELD_FLAGS if (value := options.pop(name)) is not None}
    flags = {FLAG_NAMES.get(name, name): value for name, value in flags.items()}
    overrides = fields_of([*flags.items(), *map(_parse_assignment, assignments)])

    paths = [*files, *map(_request_file, words)] if files else []
    requests = [request for path in paths for request in read_requests(path)] or [_request_from_caption(words, overrides)]
    inputs = [*paths, lyrics_file] if lyrics_file else paths
    return command(*args, requests=[_overridden(request, overrides) for request in requests], inputs=inputs, **options)

  tasks = click.Choice([task for task in get_args(TaskType) if task], case_sensitive=False)
  return with_options(
    with_requests,
    click.argument("words", metavar="[CAPTION]", nargs=-1),
    click.option("--request", "files", type=INPUT_FILE, multiple=True, help="JSON files, of acestep.cpp or the official app."),
    *PROMPT_FLAGS,
    click.option("--duration", type=Seconds(MAX_DURATION_S), help="The track's length.  [default: 30, or the planner's choice]"),
    click.option("--seed", type=SEED, help="The same seed gives the same result.  [default: random]"),
    click.option("--retake-variance", type=float, help="Vary the take of that seed, from 0 (not at all) to 1 (wholly)."),
    click.option("--retake-seed", type=SEED, help="Which variation.  [default: random]"),
    click.option("--extend", type=float, metavar="SECONDS", help="Add this much after the source, or if negative before it."),
    click.option("--task", "task_type", type=tasks, help="[default: text2music, or cover with a source]"),
    click.option("--set", "assignments", multiple=True, metavar="FIELD=VALUE", help="Any field of a request. May be repeated."),
  )


def _overridden(saved: Request, overrides: dict[str, Any]) -> Request:
  """The request with the flags applied. A flag also wins over those fields of the file that would leave it without effect."""
  request = replace(saved, **overrides)
  sets_region = not overrides.keys().isdisjoint({"repainting_start", "repainting_end"}) and names_region(request)
  if sets_region and "task_type" not in overrides and saved.task_type != "lego":
    request = replace(request, task_type="repaint")
  if overrides.get("extend") and (sets_region or overrides.get("duration") or overrides.get("task_type", "repaint") != "repaint"):
    raise BadInput("--extend sets the task, the region and the duration, and one of those is given too. Keep one of the two.")
  if sets_region:
    request = replace(request, extend=0)
  if "retake_variance" in overrides and "retake_seed" not in overrides and not request.retake_variance:
    request = replace(request, retake_seed=-1)
  if overrides.get("duration") and "audio_codes" not in overrides:
    codes = saved.codes()[: max(1, int(request.duration * CODE_RATE))]
    request = replace(request, audio_codes=",".join(map(str, codes)))
  return request


def _parse_assignment(text: str) -> tuple[str, str]:
  name, equals, value = text.partition("=")
  if not equals:
    raise BadInput(f"--set {text:.40} has no value. Write it as FIELD=VALUE, such as --set solver=sde.")
  return name, value


def _request_file(word: str) -> Path:
  if not os.path.isfile(word):  # noqa: PTH113 (pathlib raises for a name as long as a caption)
    raise BadInput(f'"{word:.60}" is not a request file. With --request, a caption goes in the file or in --set caption=….')
  return Path(word)


def _request_from_caption(words: tuple[str, ...], overrides: dict[str, Any]) -> Request:
  if len(words) > 1:
    raise BadInput(f'There are {len(words)} captions, from "{words[0]:.30}" on. Put the whole caption in one pair of quotes.')
  if not (words or "caption" in overrides or overrides.get("task_type") in STEM_TASKS):
    raise BadInput('There is no caption. Describe the music, as in "warm synthwave", or give --request.')
  if words and words[0].lower().endswith(".json"):
    raise BadInput(f"{words[0]:.200} looks like a request file, not a caption. Put --request before it.")
  return Request("".join(words))


@click.command()
@request_options
@click.option("--src-audio", type=INPUT_FILE, help="Audio or latents to cover, repaint or take apart.")
@click.option("--ref-audio", type=INPUT_FILE, help="Audio or latents whose timbre to take.")
@click.option(
  "--out", type=OUTPUT_FILE, required=True, help="The extension picks the format. Several tracks are numbered from 0."
)
@format_options
@click.option("--save-latents", type=OUTPUT_FILE, help="Also write the latents, as safetensors.")
@click.option("--lrc", is_flag=True, help="Also write the lyrics with their times, as song.lrc beside song.flac.")
@click.option("--plan", is_flag=True, help="Have the planner write what is missing first, lyrics included, and audio codes.")
@planner_option
@model_options()
@click.option(
  "--adapters", type=click.Path(file_okay=False, path_type=Path), default="adapters", help="Where a request's `adapter` is found."
)
@json_option
def generate(
  requests: list[Request],
  inputs: list[Path],
  src_audio: Path | None,
  ref_audio: Path | None,
  out: Path,
  format_name: FormatName | None,
  bitrate_kbps: int | None,
  save_latents: Path | None,
  lrc: bool,
  plan: bool,
  planner: str,
  choice: ModelChoice,
  adapters: Path,
  as_json: bool,
) -> None:
  """Make a track from a caption, or tracks from requests."""
  overrides = _model_fields(choice) | _format_fields(AudioFormat.of(out, format_name, bitrate_kbps), format_name)
  requests = [replace(request, lrc=lrc or request.lrc, **overrides) for request in requests]
  if "adapter_scale" in overrides and not (choice.adapter or any(request.adapter for request in requests)):
    raise BadInput("--adapter-scale is given, and there is no adapter. Add --adapter, or leave it out.")
  if planner and not plan:
    raise BadInput("--planner picks the model for --plan. Add --plan, or leave it out.")

  count = sum(request.synth_batch_size * (request.lm_batch_size if plan else 1) for request in requests)
  if count > MAX_TRACKS:
    raise BadInput(f"These requests make {count:,} tracks, and the limit is {MAX_TRACKS:,}. Run them in parts.")
  require_audio_output(out)
  tracks_out = [_numbered(out, i, count) for i in range(count)]
  latents_out = [save_latents and _numbered(save_latents, i, count) for i in range(count)]
  lrc_out = map(lrc_path, tracks_out) if any(request.lrc for request in requests) else ()
  require_outputs(*tracks_out, *map(sidecar_path, tracks_out), *latents_out, *lrc_out, inputs=inputs)

  source, reference = read_sound(src_audio), read_sound(ref_audio)
  pipeline = Pipeline(choice, adapters)
  if (plan or save_latents) and any(is_stable_audio(pipeline.choose_model(request)) for request in requests):
    raise BadInput("Stable Audio 3 has no planner and no latent files. Leave out --plan and --save-latents, or use ACE-Step.")
  requests = pipeline.checked(requests, source, reference)
  started_s = time.monotonic()
  with progress_bar() as progress:
    requests = pipeline.planned(requests, planner, progress) if plan else requests
    tracks = pipeline.tracks(requests, source, reference, progress)
    written = [_write_track(next(tracks), *paths, bitrate_kbps) for paths in zip(tracks_out, latents_out, strict=True)]

  if as_json:
    costs = {"wall_s": time.monotonic() - started_s, "stages_s": progress.stages_s, "peak_host_bytes": peak_host_bytes()}
    print_json({"passed": True, **written[0], "tracks": written, **costs, **pipeline.any_engine(requests[-1]).provenance()})


def _model_fields(choice: ModelChoice) -> dict[str, Any]:
  """The request fields to override, so that a model flag that was typed wins over the request."""
  fields: dict[str, dict[str, Any]] = {
    "dit": {"synth_model": ""},
    "adapter": {"adapter": ""},
    "adapter_scale": {"adapter_scale": choice.adapter_scale},
  }
  source = click.get_current_context().get_parameter_source
  return {name: value for flag in fields if source(flag) != ParameterSource.DEFAULT for name, value in fields[flag].items()}


def _format_fields(format: AudioFormat, typed: FormatName | None) -> dict[str, Any]:
  """The request fields that record the output's format."""
  if format.name == "mp3":
    return {"output_format": "mp3"} | ({"mp3_bitrate": format.bitrate_kbps} if format.bitrate_kbps else {})
  return {"output_format": typed} if typed and format.suffix == ".wav" else {}


def _numbered(path: Path, index: int, count: int) -> Path:
  return path.with_stem(f"{path.stem}{index}") if count > 1 else path


def _write_track(track: Track, out: Path, latents_path: Path | None, bitrate_kbps: int | None) -> dict[str, Any]:
  with contextlib.ExitStack() as outputs:
    if latents_path:
      write_latents(track.latents, outputs.enter_context(writing(latents_path)))
    track.save(out, bitrate_kbps=bitrate_kbps)
  seconds = track.seconds
  seeds = {"seed": track.request.seed} | ({"retake_seed": track.request.retake_seed} if track.request.retake_variance else {})
  log.info("Wrote %s: %g s from %s.", out, seconds, " and ".join(f"{name.replace('_', ' ')} {n}" for name, n in seeds.items()))
  lyrics = {"lrc": str(lrc_path(out))} if track.request.lrc else {}
  return {"out": str(out), "request": str(sidecar_path(out)), "seconds": seconds, **seeds, **lyrics}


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
