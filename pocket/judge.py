"""`python -m pocket.judge NAME`: plays the pocket model through the command line, and measures the result with librosa."""

import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
import librosa
import numpy as np
import soundfile

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import POCKET, ModelChoice
from ace_tiny.engine.engine import Engine
from ace_tiny.units import FRAME_RATE, SAMPLE_RATE, Floats
from evidence.results import Report, measuring_command
from pocket.music import Arrangement, Song, render
from pocket.styles import STYLES, UNSEEN_STYLE

RATE, HOP = 22_050, 128  # At librosa's usual hop, the tempos that it can name lie 5% apart.
PIECES = {80: "lo-fi beat", 100: "warm synthwave", 128: "dark techno"}
PIECE_S, ENDS_S, REPEAT_S = 600, 10, 8
CLIPS, CLIP_S, UNSEEN_CAPTION = 9, 20, "marimba and hand drums"
ADAPTER_STEPS = 350
ADAPTER_OPTIONS = (
  "--steps",
  ADAPTER_STEPS,
  "--batch",
  2,
  "--learning-rate",
  0.004,
  "--crop",
  16,
  "--checkpoint-every",
  ADAPTER_STEPS,
)


def run_ace_tiny(*arguments: object) -> dict[str, Any]:
  """Runs a command on the pocket model, and returns its report."""
  line = [sys.executable, "-m", "ace_tiny", *map(str, arguments), "--model", POCKET, "--json"]
  report: dict[str, Any] = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)
  return report


def load(path: Path) -> Floats:
  return np.asarray(librosa.load(path, sr=RATE)[0])


def tempo(sound: Floats) -> float:
  return float(librosa.feature.tempo(y=sound, sr=RATE, hop_length=HOP)[0])


def is_near(heard_bpm: float, bpm: int) -> bool:
  """Within 3% of the tempo, its half or its double."""
  return any(abs(heard_bpm * factor / bpm - 1) <= 0.03 for factor in (0.5, 1, 2))


def spectrum_db(sound: Floats) -> Floats:
  """The shape of the mean mel spectrum, whatever the level."""
  power = librosa.feature.melspectrogram(y=sound, sr=RATE, n_mels=40).mean(axis=1)
  return np.asarray(librosa.power_to_db(power / power.sum(), top_db=60))


def distance_db(a: Floats, b: Floats) -> float:
  return round(float(np.sqrt(np.mean(np.square(a - b)))), 2)


def repeats(path: Path) -> int:
  """Counts the evenly spaced excerpts that come twice. Any stretch of `REPEAT_S` that comes twice holds a whole one."""
  samples = soundfile.read(path, dtype="int32")[0].tobytes()
  step = REPEAT_S // 2 * SAMPLE_RATE * 8
  return sum(samples.count(samples[at : at + 4096]) > 1 for at in range(step, len(samples) - step, step))


def pieces(folder: Path) -> dict[str, Any]:
  """Long pieces must keep their tempo and their level, and never repeat."""
  rows = []
  for bpm, caption in PIECES.items():
    path = folder / f"{bpm}.flac"
    report = run_ace_tiny("play", caption, "--bpm", bpm, "--seconds", PIECE_S, "--seed", 1, "--out", path)
    sound = load(path)
    tempos = [round(tempo(part), 1) for part in np.split(sound, PIECE_S // 30)]
    levels_db = librosa.power_to_db(np.square(sound).reshape(PIECE_S, -1).mean(axis=1), top_db=None)
    rows.append(
      {
        "caption": caption,
        "bpm": bpm,
        "tempos": tempos,
        "share_on_tempo": float(np.mean([is_near(each, bpm) for each in tempos])),
        "deepest_second_db": round(float(np.median(levels_db) - levels_db[ENDS_S:-ENDS_S].min()), 1),
        "repeats": repeats(path),
        **{name: report[name] for name in ("sections", "trimmed_sections", "rejected_sections", "fallback_loops", "provenance")},
      }
    )
  passed = all(row["share_on_tempo"] >= 0.9 and row["deepest_second_db"] < 15 and not row["repeats"] for row in rows)
  return {"passed": passed, "pieces": rows}


def takes(folder: Path, name: str, caption: str, count: int, *options: object) -> list[Floats]:
  """The spectra of tracks from consecutive seeds, without their endings."""
  paths = [folder / f"{name}-{seed}.flac" for seed in range(count)]
  for seed, path in enumerate(paths):
    run_ace_tiny("generate", caption, "--duration", 26, "--seed", seed, "--out", path, *options)
  return [spectrum_db(load(path)[: 20 * RATE]) for path in paths]


def styles(folder: Path) -> dict[str, Any]:
  """All at one tempo and in one key. A second take of each style must lie nearest to the first take of that style."""
  spectra = {name: takes(folder, name, name, 2, "--bpm", 100, "--key", "D major") for name in STYLES}
  nearest = {name: min(STYLES, key=lambda other: distance_db(spectra[name][1], spectra[other][0])) for name in STYLES}
  return {
    "passed": all(name == other for name, other in nearest.items()),
    "nearest": nearest,
    "within_a_style_db": {name: distance_db(*pair) for name, pair in spectra.items()},
    "between_styles_db": {f"{a}, {b}": distance_db(spectra[a][0], spectra[b][0]) for a, b in itertools.combinations(STYLES, 2)},
  }


def adapter(folder: Path) -> dict[str, Any]:
  """A LoRA on a style that the model never saw. Its takes are compared with a clip that the LoRA never saw either."""
  engine, arrangement = Engine(locate(ModelChoice(POCKET)), ModelChoice(POCKET)), Arrangement(UNSEEN_STYLE, "plain", "D minor")
  clips = folder / "clips"
  clips.mkdir()
  for seed, path in enumerate([folder / "held-out.flac", *(clips / f"{number}.flac" for number in range(CLIPS))]):
    beats_F = np.arange(CLIP_S * FRAME_RATE) * UNSEEN_STYLE.bpm / (60 * FRAME_RATE)
    latents = render(Song(np.random.default_rng(seed), 4), beats_F, lambda _: arrangement)
    soundfile.write(path, np.concatenate(list(engine.decode(latents))), SAMPLE_RATE, "PCM_24")
  training = run_ace_tiny("train", clips, "--caption", UNSEEN_CAPTION, "--out", folder / "lora", *ADAPTER_OPTIONS)
  target = spectrum_db(load(folder / "held-out.flac"))
  before = [distance_db(take, target) for take in takes(folder, "before", UNSEEN_CAPTION, 3)]
  after = [distance_db(take, target) for take in takes(folder, "after", UNSEEN_CAPTION, 3, "--adapter", folder / "lora")]
  losses = {name: training[name] for name in ("loss_before", "loss_after")}
  return {
    "passed": max(after) < 0.7 * min(before),
    "from_the_style_before_db": before,
    "from_the_style_after_db": after,
    **losses,
  }


CHECKS: dict[str, Callable[[Path], dict[str, Any]]] = {"pieces": pieces, "styles": styles, "adapter": adapter}


@measuring_command("pocket.judge")
@click.argument("name", type=click.Choice(list(CHECKS)))
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="Leave the sound in this new folder.")
def main(name: str, keep: Path | None) -> tuple[str, Report]:
  """Run one check of the pocket model. Exits with 1 if it fails."""
  with tempfile.TemporaryDirectory() as scratch:
    folder = keep or Path(scratch)
    folder.mkdir(parents=True, exist_ok=True)
    return f"pocket {name}", CHECKS[name](folder) | {"judge": f"librosa {version('librosa')}"}


if __name__ == "__main__":
  main()
