"""`ace-tiny analyze`: the tempo, beats, bars and key of a recording."""

from pathlib import Path

import click
import numpy as np

from ace_tiny.analysis.beats import track_beats
from ace_tiny.analysis.grid import MIN_CONFIDENCE
from ace_tiny.analysis.key import TONICS, estimate_key
from ace_tiny.audio.files import AudioReader
from ace_tiny.cli.options import INPUT_FILE, json_option, print_json
from ace_tiny.units import SAMPLE_RATE

MAX_SECONDS = 1200.0  # 230 MB in mono


@click.command()
@click.argument("audio", type=INPUT_FILE)
@click.option("--bpm", type=click.IntRange(30, 300), help="The tempo that you expect. It settles half or double time.")
@click.option("--time-signature", "beats_per_bar", type=click.IntRange(1, 16), help="Beats in a bar.  [default: 3 or 4]")
@json_option
def analyze(audio: Path, bpm: int | None, beats_per_bar: int | None, as_json: bool) -> None:
  """Find the tempo, beats, bars and key of an audio file."""
  with AudioReader(audio) as reader:
    pcm = np.concatenate(list(reader.blocks(channels=1, max_s=MAX_SECONDS)))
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
