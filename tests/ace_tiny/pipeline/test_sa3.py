"""Tracks from Stable Audio 3's miniature, through `generate`, Python and the server."""

import json

import numpy as np
import pytest
import soxr

from ace_tiny import Model, Request
from ace_tiny.cli.main import run
from ace_tiny.errors import BadInput
from ace_tiny.pipeline import sa3
from ace_tiny.pipeline.source_audio import SourceLayout
from ace_tiny.server.executor import JobExecutor
from ace_tiny.server.messages import ServerSettings
from ace_tiny.server.parsing import ModelRegistry
from evidence.gates.cases import SHIPPED, read_cases
from evidence.gates.sa3.oracle import PCM_STEP
from tests.material import rel_rmse

RATE = 48_000
BELL = {"caption": "a bell", "seed": 1, "output_format": "wav32"}
SOURCE = np.random.default_rng(0).normal(0, 0.1, (3 * RATE, 2)).astype(np.float32)


@pytest.fixture(autouse=True)
def one_engine(sa3_engine, monkeypatch):
  monkeypatch.setattr("ace_tiny.engine.sa3.engine.StableAudioEngine", lambda *_: sa3_engine)


@pytest.fixture
def model():
  return Model("miniature", dit="small-music")


@pytest.fixture
def windows(sa3_engine, monkeypatch):
  """The duration and the window of each run of the sampler."""
  seen, compose = [], sa3_engine.compose
  monkeypatch.setattr(sa3_engine, "compose", lambda *a, **k: seen.append((a[0].duration_s, a[1])) or compose(*a, **k))
  return seen


def test_text_to_music_is_the_official_pipelines(model, sa3_engine):
  [case] = [case for case in read_cases(SHIPPED / "sa3/small-music") if case.name == "e2e_text2music"]
  request = Request("warm synthwave, night drive", bpm=110, keyscale="A minor", duration=4, seed=5, output_format="wav32")
  [track] = model.generate(request)
  assert rel_rmse(track.latents, case["latents"]) < 1e-4
  decoded = np.concatenate(list(sa3_engine.codec.decode(track.latents)))
  assert rel_rmse(decoded[::PCM_STEP], case["pcm"]) < 1e-4
  assert rel_rmse(track.pcm(), soxr.resample(decoded, 44_100, RATE)[: 4 * RATE]) < 1e-5
  assert (track.seconds, track.request.synth_model, track.request.solver) == (4, "small-music", "sde")


def test_a_repaint_changes_only_its_region_and_hides_every_latent_that_touches_it(model, windows):
  source = np.concatenate([SOURCE, SOURCE[:RATE]])
  [track] = model.generate(Request(**BELL, repainting_start=1, repainting_end=2), source=source)
  changed = np.flatnonzero((track.pcm() != source).any(axis=1)) / RATE
  assert changed[[0, -1]] == pytest.approx([0.975, 2.025], abs=1e-3)
  [(duration_s, window)] = windows
  assert (duration_s, len(window.kept)) == (4, 108)
  assert np.flatnonzero(window.kept).tolist() == [*range(10), *range(22, 44)]  # A second is 10.77 latents.


def test_an_extension_is_told_the_whole_length(model, windows):
  [track] = model.generate(Request(**BELL, extend=1), source=SOURCE)
  pcm = track.pcm()
  assert len(pcm) == 4 * RATE and np.array_equal(pcm[: 2 * RATE], SOURCE[: 2 * RATE]) and pcm[-RATE:].std() > 0.01
  [(duration_s, window)] = windows
  assert (duration_s, window.kept.sum()) == (4, 32)


def test_a_retake_varies_the_take_that_the_earlier_ones_led_to(model):
  def latents(**seeds):
    return model.generate(Request("a bell", duration=4, inference_steps=2, **seeds))[0].latents

  retake = {"retake_seed": 3, "retake_variance": 0.5}
  of_the_second = latents(seed=1, earlier_retakes="2:1", **retake)  # A whole retake is the take of its own seed.
  assert rel_rmse(of_the_second, latents(seed=2, **retake)) < 1e-4 < rel_rmse(of_the_second, latents(seed=2))


def test_in_a_long_track_the_window_lies_around_the_region(sa3_engine):
  config = sa3_engine.config
  starts = [sa3._window_start(SourceLayout(7500, region=region), config) for region in ((0, 250), (4000, 4200), (7000, 7500))]
  assert starts == [0, 4100 - 1500, 7500 - 3000]
  latents = sa3_engine.noise(0).draw(108)
  whole = np.concatenate(list(sa3.WindowDecoder(sa3_engine, 0).decode(latents, 0, 200)))
  part = np.concatenate(list(sa3.WindowDecoder(sa3_engine, 2600).decode(latents, 2677, 2790)))
  assert rel_rmse(part, whole[77 * 1920 : 190 * 1920]) < 1e-5


def test_what_it_cannot_do_is_refused_and_what_it_ignores_is_said(model, caplog):
  wrong = {
    "120 s or less": (Request("a", duration=121), {}),
    "task cover": (Request("a"), {"source": SOURCE}),
    "no timbre": (Request("a"), {"reference": SOURCE}),
    "as audio": (Request("a", extend=1), {"source": np.zeros((50, 64), np.float32)}),
    "does not sing": (Request("a", lrc=True), {}),
    "needs ACE-Step": (Request("a"), {"plan": True}),
  }
  for words, (request, given) in wrong.items():
    with pytest.raises(BadInput, match=words):
      model.generate(request, **given)
  model.generate(Request("a", "la la", duration=4, shift=3, inference_steps=1))
  assert "does not use `lyrics`, `shift`" in caplog.text


def test_a_saved_request_names_the_model_and_gives_the_same_track(tmp_path, capsys):
  first, second = tmp_path / "a.wav", tmp_path / "b.wav"
  assert run(["generate", "a bell", "--duration", "4", "--model", "miniature", "--dit", "small-music", "--out", str(first)]) == 0
  assert run(["generate", "--request", f"{first}.json", "--model", "miniature", "--out", str(second), "--json"]) == 0
  assert first.read_bytes() == second.read_bytes() and json.loads(capsys.readouterr().out)["seconds"] == 4


def test_the_server_lists_it_and_sends_no_latents(sa3_engine, tmp_path):
  settings = ServerSettings(sa3_engine.choice, str(tmp_path), "", False)
  registry = ModelRegistry(settings)
  registry.open()
  assert registry.props()["models"]["dit"][0] == "small-music" and not registry.has_planner
  files = dict(JobExecutor(settings)._synth([Request(**BELL, duration=4)], None, None, lambda *_: None))
  assert list(files) == ["0.wav", "0.json"]
