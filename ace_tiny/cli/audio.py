"""`ace-tiny encode`, `decode`, `convert` and `analyze`: the commands that work on one audio or latent file."""

import contextlib
import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

from ace_tiny.analysis.beats import track_beats
from ace_tiny.analysis.grid import MIN_CONFIDENCE
from ace_tiny.analysis.key import TONICS, estimate_key
from ace_tiny.audio.files import MAX_SECONDS, AudioReader, AudioWriter, read_blocks
from ace_tiny.audio.formats import FILE_TYPES, AudioFormat, FormatName, format_name_of
from ace_tiny.audio.latent_files import read_latents, require_latent_output, write_latents
from ace_tiny.audio.levels import limited
from ace_tiny.audio.transforms import resampled
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.options import (
  INPUT_FILE,
  OUTPUT_FILE,
  Seconds,
  format_options,
  json_option,
  model_options,
  print_json,
  require_outputs,
)
from ace_tiny.cli.progress import progress_bar
from ace_tiny.errors import BadInput, Failure
from ace_tiny.pipeline.pipeline import Pipeline
from ace_tiny.request import Request
from ace_tiny.units import CHANNELS, FRAME_RATE, FRAME_SAMPLES, LATENT_CHANNELS, SAMPLE_RATE, Floats

MAX_LIMIT_S = 6 * 3600  # Only the latents are held whole, and these take 138 MB.
MONO_OR_STEREO = click.IntRange(1, 2)

out_option = click.option("--out", type=OUTPUT_FILE, required=True, help="The extension picks the format.")
limit_option = click.option("--max-seconds", type=Seconds(MAX_LIMIT_S), default=MAX_SECONDS, help="Refuse a longer piece.")

MAX_ANALYZED_S = 1200.0  # 230 MB in mono

log = logging.getLogger(__name__)


@click.command()
@click.argument("audio", type=INPUT_FILE)
@out_option
@limit_option
@model_options(adapters=False)
@json_option
def encode(audio: Path, out: Path, max_seconds: float, choice: ModelChoice, as_json: bool) -> None:
  """Turn audio into latents: .vae, .nac8, .nac4 or .safetensors."""
  require_outputs(out)
  require_latent_output(out)
  if not audio.is_file():
    raise BadInput(f"{audio} is a pipe or a device, and encode reads its input twice. Save it to a file.")
  # The first reading finds any fault in the file before the model is loaded.
  if not (frames := sum(map(len, read_blocks(audio, max_s=max_seconds))) // FRAME_SAMPLES):
    raise BadInput(f"{audio} is shorter than one latent frame, {1 / FRAME_RATE:g} s. Use a longer file.")

  moments = Pipeline(choice).engine(Request()).codec.stream_moments(read_blocks(audio), frames)
  with _with_progress("encoding", moments, FRAME_RATE, frames / FRAME_RATE) as parts:
    write_latents(np.concatenate([part[:, :LATENT_CHANNELS].copy() for part in parts]), out)
  _report(out, frames / FRAME_RATE, as_json, frames=frames)


@click.command()
@click.argument("latents_file", metavar="LATENTS", type=INPUT_FILE)
@out_option
@format_options
@click.option("--rate", type=int, default=SAMPLE_RATE, help="Samples a second.")
@click.option("--channels", type=MONO_OR_STEREO, default=CHANNELS)
@limit_option
@model_options(adapters=False)
@json_option
def decode(
  latents_file: Path,
  out: Path,
  format_name: FormatName | None,
  bitrate_kbps: int | None,
  rate: int,
  channels: int,
  max_seconds: float,
  choice: ModelChoice,
  as_json: bool,
) -> None:
  """Turn latents into audio."""
  require_outputs(out)
  format = AudioFormat(format_name_of(out, format_name), bitrate_kbps, rate, channels)
  writer = AudioWriter(out, format, keep_earlier=True)
  latents = read_latents(latents_file, max_frames=int(max_seconds * FRAME_RATE))

  decoded = map(_finite, Pipeline(choice).engine(Request()).decode(latents))
  with writer, _with_progress("decoding", decoded, SAMPLE_RATE, len(latents) / FRAME_RATE) as blocks:
    for block in resampled(blocks if format.name == "wav32" else limited(blocks), SAMPLE_RATE, rate, channels):
      writer.write(block)
  _report(out, len(latents) / FRAME_RATE, as_json, frames=len(latents))


@click.command()
@click.argument("audio", type=INPUT_FILE)
@out_option
@format_options
@click.option("--rate", type=int, help="Samples a second.  [default: the input's, if the format can hold it, or else 48000]")
@click.option("--channels", type=MONO_OR_STEREO, help="[default: the input's, if the format can hold them, or else 2]")
@json_option
def convert(
  audio: Path,
  out: Path,
  format_name: FormatName | None,
  bitrate_kbps: int | None,
  rate: int | None,
  channels: int | None,
  as_json: bool,
) -> None:
  """Copy audio into another format, rate or channel count."""
  require_outputs(out)
  name = format_name_of(out, format_name)
  samples = 0
  with AudioReader(audio) as reader:
    channels = channels or (reader.channels if reader.channels <= FILE_TYPES[name].max_channels else CHANNELS)
    if rate is None:
      try:
        rate = AudioFormat(name, bitrate_kbps, reader.rate, channels).rate
      except BadInput:  # such as 96 kHz in an MP3, or 320 kbit/s at 22.05 kHz
        rate = SAMPLE_RATE

    writer = AudioWriter(out, AudioFormat(name, bitrate_kbps, rate, channels), keep_earlier=True)
    full_scale = math.inf if name == "wav32" else 1.0
    peak = _peak(audio, rate, channels) if name != "wav32" and audio.is_file() else 0.0
    with writer, _with_progress("converting", reader.blocks(rate, channels), rate, reader.stated_s) as blocks:
      for stored in blocks:
        block = stored / np.float32(peak) if peak > 1 else stored
        if np.abs(block).max() > full_scale:
          raise BadInput(f"{audio} goes over full scale, and a pipe cannot be measured first. Use a file, or --format wav32.")
        writer.write(block)
        samples += len(block)

  if peak > 1:
    log.warning("It is turned down by %.2f dB, so that it does not clip. --format wav32 keeps its level.", 20 * math.log10(peak))
  _report(out, samples / rate, as_json, rate=rate, channels=channels)


def _peak(audio: Path, rate: int, channels: int) -> float:
  with AudioReader(audio) as reader, _with_progress("measuring", reader.blocks(rate, channels), rate, reader.stated_s) as blocks:
    return max(float(np.abs(block).max()) for block in blocks)


def _finite(pcm: Floats) -> Floats:
  if not np.isfinite(pcm).all():
    raise Failure("The decoder gave audio that is not finite. Check that the file holds latents, or try --precision fp32.")
  return pcm


@contextlib.contextmanager
def _with_progress(stage: str, blocks: Iterable[Floats], rate: int, seconds: float | None) -> Iterator[Iterator[Floats]]:
  """Yield the blocks again, under a progress bar that counts their seconds. `rate` is their rows a second."""
  with progress_bar() as progress:

    def counted() -> Iterator[Floats]:
      done = 0
      for block in blocks:
        yield block
        done += len(block)
        progress(stage, done // rate, round(seconds or 0))

    yield counted()


def _report(out: Path, seconds: float, as_json: bool, **more: Any) -> None:
  size = out.stat().st_size
  log.info("Wrote %s: %g s in %s bytes, or %.1f kbit/s.", out, round(seconds, 2), f"{size:,}", size / 125 / seconds)
  if as_json:
    print_json({"passed": True, "out": str(out), "seconds": seconds, "bytes": size, **more})


@click.command()
@click.argument("audio", type=INPUT_FILE)
@click.option("--bpm", type=click.IntRange(30, 300), help="The tempo that you expect. It settles half or double time.")
@click.option("--time-signature", "beats_per_bar", type=click.IntRange(1, 16), help="Beats in a bar.  [default: 3 or 4]")
@json_option
def analyze(audio: Path, bpm: int | None, beats_per_bar: int | None, as_json: bool) -> None:
  """Find the tempo, beats, bars and key of an audio file."""
  with AudioReader(audio) as reader:
    pcm = np.concatenate(list(reader.blocks(channels=1, max_s=MAX_ANALYZED_S)))
  grid = track_beats(pcm, bpm=bpm, beats_per_bar=beats_per_bar)
  key = estimate_key(pcm)

  if as_json:
    print_json(
      {
        "seconds": len(pcm) / SAMPLE_RATE,
        "bpm": grid.bpm,
        "beats_s": grid.beats_s,
        "beat_confidence": grid.confidence,
        "beats_per_bar": grid.beats_per_bar,
        "downbeats_s": grid.downbeats_s,
        "bar_confidence": grid.bar_confidence,
        "key": key.name,
        "key_confidence": key.confidence,
        "tonic_confidence": key.tonic_confidence,
        "tuning_cents": key.tuning_cents,
      }
    )
    return

  if grid.sure:
    _print_row("tempo", f"{grid.bpm:.1f} BPM, {len(grid.beats_s)} beats from {grid.beats_s[0]:.2f} s", grid.confidence)
    _print_row("bars", f"{grid.beats_per_bar} beats, from {grid.next_bar(0):.2f} s", grid.bar_confidence)
  else:
    _print_row("tempo", f"perhaps {grid.bpm:.0f} BPM" if grid.bpm else "none", grid.confidence)
  _print_row("key", key.name or "none", key.confidence)
  if key.tonic is not None and not key.sure and key.tonic_confidence >= MIN_CONFIDENCE:
    _print_row("tonic", TONICS[key.tonic], key.tonic_confidence)


def _print_row(what: str, answer: str, confidence: float) -> None:
  click.echo(f"{what:<6} {answer:<36} {'sure' if confidence >= MIN_CONFIDENCE else 'unsure'} ({confidence:.2f})")
