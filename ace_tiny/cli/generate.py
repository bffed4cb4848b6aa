"""`ace-tiny generate`: tracks from a caption or from requests."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from msgspec.structs import replace

from ace_tiny.audio.files import require_audio_output
from ace_tiny.audio.formats import AudioFormat, FormatName
from ace_tiny.audio.latent_files import write_latents
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.cli.options import (
  INPUT_FILE,
  OUTPUT_FILE,
  format_options,
  json_option,
  model_options,
  planner_option,
  print_json,
  require_outputs,
)
from ace_tiny.cli.progress import progress_bar
from ace_tiny.cli.request_options import request_options
from ace_tiny.errors import BadInput
from ace_tiny.pipeline.pipeline import Pipeline
from ace_tiny.pipeline.source_audio import read_sound
from ace_tiny.pipeline.track import Track
from ace_tiny.request import Request
from ace_tiny.system.files import sidecar_path, writing
from ace_tiny.units import FRAME_RATE

MAX_TRACKS = 1000

log = logging.getLogger(__name__)


@click.command()
@request_options
@click.option("--src-audio", type=INPUT_FILE, help="Audio or latents to cover, repaint or take apart.")
@click.option("--ref-audio", type=INPUT_FILE, help="Audio or latents whose timbre to take.")
@click.option(
  "--out", type=OUTPUT_FILE, required=True, help="The extension picks the format. Several tracks are numbered from 0."
)
@format_options
@click.option("--save-latents", type=OUTPUT_FILE, help="Also write the latents, as safetensors.")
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
  plan: bool,
  planner: str,
  choice: ModelChoice,
  adapters: Path,
  as_json: bool,
) -> None:
  """Make a track from a caption, or tracks from requests."""
  overrides = _model_fields(choice) | _format_fields(AudioFormat.of(out, format_name, bitrate_kbps), format_name)
  requests = [replace(request, **overrides) for request in requests]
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
  require_outputs(*tracks_out, *map(sidecar_path, tracks_out), *latents_out, inputs=inputs)

  source, reference = read_sound(src_audio), read_sound(ref_audio)
  pipeline = Pipeline(choice, adapters)
  requests = pipeline.checked(requests, source, reference)
  started_s = time.monotonic()
  with progress_bar() as progress:
    requests = pipeline.planned(requests, planner, progress) if plan else requests
    tracks = pipeline.tracks(requests, source, reference, progress)
    written = [_write_track(next(tracks), *paths, bitrate_kbps) for paths in zip(tracks_out, latents_out, strict=True)]

  if as_json:
    from ace_tiny.kernels.memory import peak_host_bytes  # It imports tinygrad.

    costs = {"wall_s": time.monotonic() - started_s, "stages_s": progress.stages_s, "peak_host_bytes": peak_host_bytes()}
    print_json({"passed": True, **written[0], "tracks": written, **costs, **pipeline.engine(requests[-1]).provenance()})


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
  seconds = len(track.latents) / FRAME_RATE
  log.info("Wrote %s: %g s from seed %d.", out, seconds, track.request.seed)
  return {"out": str(out), "request": str(sidecar_path(out)), "seconds": seconds, "seed": track.request.seed}
