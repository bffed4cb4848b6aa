"""`python -m evidence.steering NAME`: steers the pocket model on the real clock, and judges the samples that come out."""

import random
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

from ace_tiny.checkpoint.model_choice import POCKET
from ace_tiny.errors import BadInput
from ace_tiny.units import SAMPLE_RATE, Floats
from composer.archive.reader import RunHistory, read_takes
from evidence.music import checks as musical
from evidence.music.features import ENDS_S, FeatureExtractor, Features, Piece, PlayedSection
from evidence.results import Report, measuring_command
from evidence.steering import checks
from evidence.steering.listener import playing
from evidence.verdict import Verdict, at_most, underruns, with_verdicts

BPM, KEY = 120, "D major"
OPTIONS = ("--model", POCKET, "--bpm", str(BPM), "--key", KEY, "--role", "verse", "--seed", "1")
PHRASE_S = 16 * 60 / BPM  # Every stretch this long holds the same parts of a bar and a phrase.

# Some styles are too alike for the `new_sound` check even in the pocket's training music, so those are not neighbours.
STYLES = ("techno", "folk", "rock", "ambient", "synthwave", "folk", "lo-fi", "ambient", "techno", "jazz", "folk", "orchestral")
ROUNDS = 3  # of the styles. The beat is judged at the 75th percentile of the joins, which is 10 ms uncertain with one round.
HOLD_S = 15.5  # A hold outlasts a revision, so the join to the section after it is judged too.
MOODS, MOOD_WORDS = ("warm", "dark", "soft", "deep", "bright", "wide", "happy", "sad", "rain", "window", "room", "sea"), 6
SWEEP_STEPS, SETTLE_S = 8, 0.6

Measured = tuple[RunHistory, dict[str, Verdict]]


def unseen(style: str) -> str:
  """A caption of this style that no cache or bank can hold. It has no digits, which the pocket may read as a tempo or "80s"."""
  return f"{style}, {' '.join(secrets.choice(MOODS) for _ in range(MOOD_WORDS))}"


def captions(folder: Path) -> Measured:
  """Change to a new caption at any place in the bar."""
  rng = random.Random(1)
  places_s, times_s, promises_s = [], [], []
  with playing([unseen(STYLES[0]), *OPTIONS], folder) as (listener, client):
    listener.wait_until(HOLD_S)
    for style in (STYLES * ROUNDS)[1:]:
      time.sleep(rng.random())
      places_s.append(listener.heard_s)
      times_s.append(time.monotonic())
      promises_s.append(client.steer(caption=unseen(style)).heard_in_s)
      listener.wait_until(places_s[-1] + HOLD_S)
    end_s = listener.heard_s

  loudness, changes = checks.band_loudness(listener.pcm()), checks.changes_at(places_s, end_s)
  heard_s = [checks.change_place_s(loudness, change) for change in changes]
  latencies_s = [listener.time_of(place_s) - sent_s for place_s, sent_s in zip(heard_s, times_s, strict=True)]
  verdicts = checks.latency_verdicts(latencies_s, promises_s, [checks.locating_error_s(loudness, change) for change in changes])

  # A run's own verdicts skip the joins at which the caption changes, so those are judged here as if it had not.
  [run], features = read_takes(folder / "archive"), features_of(listener.pcm())
  piece = Piece(features, [PlayedSection(start_s, "", BPM, KEY) for start_s in (0.0, *heard_s)])
  verdicts |= {f"{check.__name__}_at_changes": check(piece) for check in (musical.beat, musical.level, musical.key)}
  return run, verdicts | musical.verdicts(run, features)


def sweep(folder: Path, first: str, last: str, *, timed: bool) -> Measured:
  """Play one style alone, move the weight of another from 0 to 1, by steps or in one timed move, and then play that alone."""
  caption = unseen(last)
  steps: list[tuple[float, checks.Span]] = []
  with playing([unseen(first), *OPTIONS], folder) as (listener, client):

    def next_phrase(settle_s: float = SETTLE_S) -> checks.Span:
      start_s = listener.heard_s + settle_s
      listener.wait_until(start_s + PHRASE_S)
      return start_s, start_s + PHRASE_S

    before = next_phrase(ENDS_S - PHRASE_S)
    client.steer(caption=caption, weight=0)
    if timed:
      client.steer(weight=1, over_s=SWEEP_STEPS * PHRASE_S)
      steps = [((step + 0.5) / SWEEP_STEPS, next_phrase(0)) for step in range(SWEEP_STEPS)]
    else:
      for weight in np.linspace(0, 1, SWEEP_STEPS + 1)[1:].tolist():
        client.steer(weight=weight)
        steps.append((weight, next_phrase()))
    client.steer(caption=unseen(last))
    after = next_phrase()

  [run], features = read_takes(folder / "archive"), features_of(listener.pcm())
  piece = Piece(features, [PlayedSection(start_s, "", BPM, KEY) for start_s in np.arange(0, after[0], 2 * PHRASE_S).tolist()])
  verdicts = checks.sweep_verdicts(checks.band_loudness(listener.pcm()), before, after, steps)
  return run, verdicts | {
    check.__name__: check(piece) for check in (musical.dips, musical.tempo, musical.key, musical.repetition)
  }


def features_of(pcm: Floats) -> Features:
  extractor = FeatureExtractor()
  for start in range(0, len(pcm), SAMPLE_RATE):
    extractor.add(pcm[start : start + SAMPLE_RATE])
  return extractor.finish()


TRIALS: dict[str, Callable[[Path], Measured]] = {
  "captions": captions,
  "weights": lambda folder: sweep(folder, "techno", "orchestral", timed=False),
  "timed": lambda folder: sweep(folder, "lo-fi", "synthwave", timed=True),
}


@measuring_command("evidence.steering")
@click.argument("name", type=click.Choice(list(TRIALS)))
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="Leave the run's archive in this new folder.")
def main(name: str, keep: Path | None) -> tuple[str, Report]:
  """Run one trial of steering, in 2 to 10 minutes. Exits with 1 if it fails."""
  if keep and keep.exists():
    raise BadInput(f"{keep} exists. Name a new folder.")
  with tempfile.TemporaryDirectory() as scratch:
    run, verdicts = TRIALS[name](Path(scratch))
    if keep:
      shutil.copytree(Path(scratch, "archive"), keep)
  loops = at_most(0, run.status.fallback_loops, "times that a loop played for want of music")
  return f"steering {name}", with_verdicts(run.status, verdicts | {"underruns": underruns(run), "loops": loops})


if __name__ == "__main__":
  main()
