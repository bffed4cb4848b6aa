"""Stable Audio 3 as a back end, on the miniature. Its numbers are held to the official code by the gates."""

import logging

import numpy as np
import pytest
import soxr
from msgspec.structs import replace

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.engine.engine import Engine
from ace_tiny.engine.sa3 import auto_precision, speed
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.backends import sa3
from composer.backends.ace import AceBackend
from composer.backends.base import BACKENDS, BackendSpec
from composer.protocol.worker import Compose, Hello
from tests.composer.rig import Simulation, run_config
from tests.material import rel_rmse

CHOICE = ModelChoice("miniature", "small-music", "fp32", "tuned")
FRAME = 8916
CALM = Prompt("calm", bpm=90)
PREFIX = np.random.default_rng(0).standard_normal((64, 48), np.float32)
SECTION = Compose(serial=2, prompt=CALM, seed=5, window_frames=160, guard_frames=32, prefix=PREFIX)


def quiet(stage):
  pass


@pytest.fixture(scope="module")
def backend(sa3_engine):
  return sa3.StableAudioBackend(sa3_engine)


@pytest.fixture
def conditions(sa3_engine, monkeypatch):
  """The condition of each run of the sampler."""
  seen, compose = [], sa3_engine.compose
  monkeypatch.setattr(sa3_engine, "compose", lambda condition, *a, **k: seen.append(condition) or compose(condition, *a, **k))
  return seen


def test_either_flag_names_it(tmp_path):
  (tmp_path / "model_config.json").touch()
  named = [ModelChoice(dit="Medium"), ModelChoice("stabilityai/stable-audio-3-small-sfx"), ModelChoice(str(tmp_path))]
  assert [BackendSpec.of(choice) for choice in named] == [BackendSpec(BACKENDS["sa3"], choice) for choice in named]
  assert BackendSpec.of(ModelChoice("seeded"), "sa3") == BackendSpec(BACKENDS["sa3"], ModelChoice("seeded", "small-music"))
  assert BackendSpec.of(ModelChoice("seeded")).module == BACKENDS["ace"]


def test_the_stream_is_one_decode_of_the_timeline_and_only_its_last_section_is_told_to_end(backend, sa3_engine, conditions):
  bench = Simulation(run_config(75), backend).run()
  assert (bench.status.seconds, bench.status.sections, bench.status.rejected_sections) == (75, 3, 0)
  decoded = np.concatenate(list(sa3_engine.codec.decode(bench.spliced("state").reshape(-1, 24))))
  whole, streamed = soxr.resample(decoded, 8192, FRAME), bench.spliced("pcm")
  assert np.abs(streamed - whole).max() < 1e-3 * np.abs(whole).max()  # Over a minute, the resampler drifts by a tenth of that.
  assert [condition.duration_s for condition in conditions if condition.duration_s] == [180, 180, 29]


def test_a_continuation_keeps_its_prefix_and_follows_it_the_caption_and_the_blend(backend):
  state, pcm = backend.compose(SECTION, quiet)
  assert (state.shape, pcm.shape) == ((66, 48), (64 * FRAME, 2))
  assert np.array_equal(state[:2], PREFIX[-2:])

  def new_rows(**changes):
    return backend.compose(replace(SECTION, **changes), quiet)[0][2:]

  storm = Prompt("a storm of drums and brass " * 4)
  other = new_rows(prompt=storm)
  assert rel_rmse(new_rows(prefix=-PREFIX), state[2:]) > 0.01
  assert np.array_equal(new_rows(blend=storm, weight=1.0), other)
  assert rel_rmse(new_rows(blend=storm, weight=0.25), 0.75 * state[2:] + 0.25 * other) < 0.1 * rel_rmse(other, state[2:])


def test_a_revision_starts_from_its_draft_and_its_preview_is_its_own_start(backend):
  draft = 3 * np.random.default_rng(1).standard_normal((84, 48), np.float32)
  request = replace(SECTION, window_frames=96, guard_frames=16, prefix=PREFIX[:12], draft=draft, noise=0.75, preview_frames=12)
  preview = backend.preview(request, quiet)
  state, pcm = backend.compose(request, quiet)
  assert rel_rmse(preview, pcm[2 * FRAME :][: 12 * FRAME]) < 1e-4
  freer, _ = backend.compose(replace(request, noise=0.89), quiet)
  near, far = (np.corrcoef(rows[2:].ravel(), draft[:68].ravel())[0, 1] for rows in (state, freer))
  assert near > 2 * far > 0.05


def test_it_goes_on_from_a_recording(backend, sa3_engine):
  def tone(samples, frame_samples):
    return np.sin(np.arange(samples)[:, None] * [300, 450] / frame_samples).astype(np.float32) * np.hanning(samples)[:, None]

  source = tone(54 * FRAME, FRAME).astype(np.float32)
  state, _ = backend.compose(replace(SECTION, prefix=None, source=source, opening=True), quiet)
  assert rel_rmse(state[:54].reshape(108, 24), sa3_engine.codec.encode(tone(54 * 8192, 8192))) < 1e-3


def test_an_identity_spares_the_text_encoder_and_must_be_of_these_weights(backend, sa3_engine, monkeypatch, tmp_path):
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path))
  identity = sa3.identity(CALM, {"verse": "steady"}, CHOICE)
  want = sa3_engine.conditioner.text_rows("calm, steady, 90 BPM")
  monkeypatch.setattr(sa3_engine.conditioner, "text_rows", pytest.fail)
  texts = sa3.CachedTexts(sa3_engine)
  texts.use(type(identity).from_bytes(identity.to_bytes()))
  assert np.array_equal(texts.rows("calm, steady, 90 BPM", quiet), want)
  with pytest.raises(BadInput, match="other weights"):
    texts.use(type(identity)(CALM, identity.roles, "other", identity.rows))


def test_what_the_model_lacks_is_said(backend, caplog):
  with pytest.raises(BadInput, match="no timbre"):
    backend.prepare(Hello(prompt=CALM, reference=np.zeros((FRAME, 2), np.float32)), quiet)
  with pytest.raises(BadInput, match="--adapters is for ACE-Step"):
    BackendSpec.of(CHOICE, adapters="folder").fetch()
  backend.prepare(Hello(prompt=Prompt("calm", "[Instrumental]\n[Intro]")), quiet)
  assert "does not sing" not in caplog.text
  backend.prepare(Hello(prompt=Prompt("calm", "[Verse]\nla la")), quiet)
  assert "does not sing" in caplog.text


def test_a_paced_run_takes_the_most_exact_precision_with_half_its_time_to_spare(sa3_engine, monkeypatch, caplog):
  monkeypatch.setattr(auto_precision, "candidates", lambda ops: ["fp32", "int16"])
  monkeypatch.setattr(auto_precision, "predicted_rtf", lambda ops, *_: 0.6 if ops.precision == "fp32" else 0.4)
  with caplog.at_level(logging.INFO):
    choice = replace(CHOICE, precision="auto")
    assert auto_precision.choose(sa3_engine.checkpoint, choice, sa3.usual_workload(sa3_engine.config), lambda: None) == "int16"
  assert "the most exact precision that keeps up" in caplog.text


@pytest.mark.parametrize(("ace_rtf", "is_told"), [(1.6, True), (0.7, False)])
def test_ace_step_names_it_on_a_machine_that_is_too_slow(monkeypatch, caplog, ace_rtf, is_told):
  monkeypatch.setattr("ace_tiny.engine.auto_precision.choose", lambda *_: "fp32")
  monkeypatch.setattr("ace_tiny.engine.speed.predicted_rtf", lambda *_: ace_rtf)
  monkeypatch.setattr(speed, "predicted_rtf", lambda *_: 0.4)
  choice = ModelChoice("miniature", kernels="tuned")
  AceBackend(Engine(locate(choice), choice))._choose_precision(True, quiet)
  assert ("--composer sa3" in caplog.text) == is_told
