"""The shipped weights, through the same code as any other model."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ace_tiny import Model, Request
from ace_tiny.analysis.beats import track_beats
from ace_tiny.analysis.key import estimate_key
from ace_tiny.api import engine_of
from ace_tiny.audio.files import read_audio
from ace_tiny.checkpoint.locate import POCKET_FOLDER
from ace_tiny.prompt import Prompt
from composer.backends.ace import REVISION, AceBackend
from composer.music.roles import ROLES, with_role
from composer.protocol.worker import Compose
from pocket.captions import PromptControls
from pocket.music import Arrangement, Song, render, sketch
from pocket.styles import STYLES
from pocket.vae import CHANNEL, CHORD_PITCHES, CLOCKS, DRUM_OFFSETS, PITCHES
from tests.composer.rig import RATE, levels_db
from tests.material import rel_rmse

BEATS_F = np.arange(400) * 100 / 1500
SONG = Song(np.random.default_rng(0), 3)
LATENTS = render(SONG, BEATS_F, lambda _: Arrangement(STYLES["rock"], "chorus", "D major"))


@pytest.fixture(scope="module")
def model():
  return Model("pocket")


def is_tempo(pcm, bpm):
  heard_bpm = track_beats(pcm).bpm
  return any(abs(heard_bpm * factor / bpm - 1) < 0.03 for factor in (0.5, 1, 2))


def test_it_is_at_most_20_mb():
  assert 1e6 < sum(path.stat().st_size for path in POCKET_FOLDER.rglob("*") if path.is_file()) <= 20e6


def test_the_encoder_inverts_the_decoder(model):
  pcm = np.concatenate(list(engine_of(model).decode(LATENTS[:40])))
  assert rel_rmse(engine_of(model).encode(pcm)[1:-1], LATENTS[1:39]) < 0.02


@pytest.mark.parametrize(
  ("prompt", "controls"),
  [
    (Prompt("warm synthwave, night drive", bpm=97, keyscale="F# minor"), ("synthwave", "plain", "D minor", 97, True)),
    (
      with_role(Prompt("slow jazz trio", keyscale="B minor"), ROLES["bridge"]),
      ("jazz", "bridge", "B minor", STYLES["jazz"].bpm, True),
    ),
    (Prompt("Calm ambient, no drums", bpm=174, keyscale="C major"), ("ambient", "plain", "D major", 87, False)),
    (with_role(Prompt("zxqv wibble"), ROLES["prechorus"]), ("lofi", "prechorus", None, STYLES["lofi"].bpm, True)),
  ],
)
def test_the_text_encoder_reads_the_style_role_key_and_tempo(model, prompt, controls):
  condition = engine_of(model).condition(prompt, "repaint", 48)
  assert (
    np.abs(condition[-5:] - PromptControls(*controls, duration_s=48).row()).max() < 0.3 and np.abs(condition[:-5]).max() < 0.3
  )


@pytest.mark.parametrize(("caption", "bpm", "key"), [("lo-fi beat", 72, "B minor"), ("techno", 148, "D major")])
def test_a_track_has_the_tempo_and_key_that_were_asked_for(model, caption, bpm, key):
  [track] = model.generate(Request(caption, bpm=bpm, keyscale=key, duration=36, seed=1))
  pcm = np.concatenate(list(engine_of(model).decode(track.latents, 0, 14 * 25)))
  assert is_tempo(pcm, bpm) and estimate_key(pcm).name == key


def test_it_often_closes_a_window_with_silence_and_not_before(model):
  tracks = model.generate(Request("rock", duration=36, seed=1, synth_batch_size=6))
  levels = np.array(
    [levels_db(np.abs(track.latents[:, : CLOCKS.start]).sum(1).repeat(3840).reshape(-1, 2), 1) for track in tracks]
  )
  below = np.median(levels) - levels
  assert (below[:, -1] > 10).sum() >= 3 and below[:, :28].max() < 10


def test_a_repaint_goes_on_in_time_with_its_source(model):
  request = Request("rock", task_type="repaint", repainting_start=10, repainting_end=16, bpm=100, seed=1)
  [track] = model.generate(request, source=LATENTS[:250])
  bar_clock = [CHANNEL["cosine", 4], CHANNEL["sine", 4]]
  assert np.corrcoef(track.latents[250:300, bar_clock].ravel(), LATENTS[250:300, bar_clock].ravel())[0, 1] > 0.9


def test_a_cover_keeps_the_chords_in_another_style(model):
  [track] = model.generate(Request("lo-fi beat", task_type="cover", seed=1), source=LATENTS)
  keys, strings = ([CHANNEL[name, pitch] for pitch in CHORD_PITCHES] for name in ("keys", "strings"))
  chords = sketch(SONG, BEATS_F, "D major")[:, keys] > 0
  energy = np.square(track.latents[:, keys])
  assert energy[chords].sum() > 0.8 * energy.sum() and energy.sum() > 5 * np.square(track.latents[:, strings]).sum()


def test_a_revision_changes_the_style_at_once_by_its_weight_and_keeps_the_beat(model):
  backend, start = AceBackend(engine_of(model)), REVISION.prefix_frames
  ambient = render(SONG, BEATS_F, lambda _: Arrangement(STYLES["ambient"], "plain", "D major"))
  rock = render(SONG, BEATS_F, lambda _: Arrangement(STYLES["rock"], "plain", "D major"))
  groups = [[channel for (name, _), channel in CHANNEL.items() if name == group] for group in (*PITCHES, *DRUM_OFFSETS)]

  def share_of_ambient(latents, frames):
    old, new, got = (
      np.array([np.linalg.norm(x[:frames, at]) for at in groups]) for x in (rock[start:], ambient[start:], latents)
    )
    return (got - old) @ (new - old) / np.square(new - old).sum()

  shares = []
  for weight in (0, 0.45, 1):
    request = Compose(
      serial=1,
      prompt=Prompt("rock", bpm=100),
      blend=Prompt("ambient", bpm=100),
      weight=weight,
      seed=1,
      window_frames=REVISION.window_frames,
      guard_frames=REVISION.guard_frames,
      prefix=rock[:start],
      draft=rock[start:320],
      noise=REVISION.noise_large,
      preview_frames=REVISION.preview_frames,
    )
    preview = backend.preview(request, lambda _: None)
    state, pcm = backend.compose(request, lambda _: None)
    kept, new = np.split(state, [backend.geometry.lag_frames])
    assert np.array_equal(kept, rock[start - len(kept) : start])
    assert rel_rmse(preview, pcm[len(kept) * 1920 :][: REVISION.preview_frames * 1920]) < 0.03
    assert np.corrcoef(new[:, -2:].ravel(), rock[start:][: len(new), -2:].ravel())[0, 1] > 0.95  # the clock of the beat
    shares.append(share_of_ambient(new, len(new)))
  assert shares[0] < 0.1 < np.diff(shares).min() and min(shares[-1], share_of_ambient(new, 12)) > 0.75


def test_the_readmes_first_command_writes_music(tmp_path):
  readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
  _, *arguments = shlex.split(readme.split("```sh\n")[1].splitlines()[0], comments=True)
  done = subprocess.run(
    [sys.executable, "-m", "ace_tiny", *arguments, "--seconds", "40", "--seed", "1", "--json"], cwd=tmp_path, capture_output=True
  )
  report, [path] = json.loads(done.stdout), tmp_path.glob("*.flac")
  assert report["passed"] and b"untrained" not in done.stderr and not report["rejected_sections"]
  assert is_tempo(pcm := read_audio(path), STYLES["synthwave"].bpm) and np.ptp(levels_db(pcm[: -10 * RATE], 1)) < 12
