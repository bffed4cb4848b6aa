"""The worker's own path on the miniature, against the official model's outputs and against one whole decode."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from tinygrad import Context

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.published import MINIATURE_FOLDER
from ace_tiny.engine import auto_precision
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.backends.ace import AceBackend, CachedConditions
from composer.backends.base import GEOMETRY, unguarded
from composer.backends.identity_file import Identity, read_identity
from composer.music.roles import ROLES
from composer.protocol.control import Steer
from composer.protocol.worker import Compose, Hello
from tests.composer.backends.test_identity import SAMPLE
from tests.composer.rig import Simulation, run_config
from tests.material import CASES, case, rel_rmse

REQUEST = json.loads((CASES / "requests.json").read_text(encoding="utf-8"))["e2e_continuation"]["request"]
PROMPT = Prompt(**{name: REQUEST[name] for name in Prompt.__struct_fields__})
SECONDS = 59


def quiet(stage):
  pass


def forbid_encoding(engine, monkeypatch):
  for method in ("text_rows", "lyric_rows", "timbre_rows"):
    monkeypatch.setattr(engine.encoders, method, lambda _: pytest.fail("an encoder ran"))


@pytest.fixture(scope="module")
def engine():
  choice = ModelChoice("miniature", precision="fp32", kernels="tuned")
  return Engine(locate(choice), choice)


@pytest.fixture(scope="module")
def ace(engine, tmp_path_factory):
  with pytest.MonkeyPatch.context() as patch:
    patch.setenv("ACE_TINY_CACHE", str(tmp_path_factory.mktemp("cache")))
    return AceBackend(engine)


@pytest.mark.parametrize("made", ["now", "by version 1"])
def test_a_prepared_identity_reproduces_the_official_continuation(engine, ace, cache, monkeypatch, made):
  conditions = CachedConditions(engine, unguarded(GEOMETRY))  # The official run had a window of 1000 frames.
  identity = conditions.identity(PROMPT, {"plain": ""}, None, quiet) if made == "now" else read_identity(SAMPLE)
  want, timbre = case("e2e_continuation"), ace.prepare(Hello(prompt=identity.prompt, identity=identity.to_bytes()), quiet)
  forbid_encoding(engine, monkeypatch)  # so that only the file can be the source
  request = Compose(
    serial=1, prompt=PROMPT, seed=REQUEST["seed"], window_frames=1000, timbre=timbre, prefix=want["source"][0], final=True
  )
  state, pcm = ace.compose(request, quiet)
  assert rel_rmse(state, want["latents"][0, 276:]) < 3e-4
  excerpts = [(start - 276 * 1920, excerpt.T) for start, excerpt in zip(want["pcm_starts"], want["pcm"], strict=True)]
  excerpts = [(pcm[start : start + len(excerpt)], excerpt) for start, excerpt in excerpts if start >= 0]
  assert rel_rmse(*map(np.concatenate, zip(*excerpts, strict=True))) < 2e-3


def test_an_identity_holds_every_row_that_an_instrumental_needs(engine, ace, cache, monkeypatch):
  prompt = Prompt("calm", bpm=90, keyscale="D major")
  identity = CachedConditions(engine, GEOMETRY).identity(prompt, ROLES, None, quiet)
  forbid_encoding(engine, monkeypatch)
  bench = Simulation(run_config(40, prompt=prompt, role="auto", identity=identity), ace).run()
  assert [request.prompt.lyrics for request in bench.requests] == ["[Instrumental]\n[Intro]", "[Instrumental]\n[Outro]"]


def test_an_identity_of_version_1_plays_in_the_windows_of_today(ace):
  identity = read_identity(SAMPLE)
  bench = Simulation(run_config(8, prompt=identity.prompt, identity=identity), ace).run()
  assert len(bench.pcm) == 8 * 48_000 and {request.window_frames for request in bench.requests} <= {700, 950, 1200}


def test_a_planner_that_is_trained_and_here_chooses_the_tempo_and_key(ace, tmp_path):
  assert ace.plan(Prompt("calm"), 1, quiet) is None  # The miniature's is untrained.
  choice = ModelChoice(str(shutil.copytree(MINIATURE_FOLDER, tmp_path / "model")))  # A copy is taken for a user's own.
  planned = AceBackend(Engine(locate(choice), choice)).plan(Prompt("calm", keyscale="E minor"), 1, quiet)
  assert (planned.caption, planned.keyscale) == ("calm", "E minor") and 30 <= planned.bpm <= 300


def test_an_identity_for_other_weights_is_refused(ace):
  with pytest.raises(BadInput, match="other weights"):
    ace.prepare(Hello(prompt=PROMPT, identity=replace(read_identity(SAMPLE), weights="0" * 32).to_bytes()), quiet)


def test_rows_are_encoded_once_or_again_if_garbled_and_a_reference_changes_only_the_timbre(engine, cache):
  stages, roles = [], {"verse": ROLES["verse"]}
  first = CachedConditions(engine, GEOMETRY).identity(PROMPT, roles, None, stages.append)
  again = CachedConditions(engine, GEOMETRY).identity(PROMPT, roles, None, pytest.fail)
  assert stages and all(np.array_equal(first.rows[name], again.rows[name]) for name in first.rows)
  for path in cache.rglob("conditions/*"):
    path.write_bytes(path.read_bytes()[:-64] + b"\xff" * 64)  # which as floats are not finite
  mended = CachedConditions(engine, GEOMETRY).identity(PROMPT, roles, None, quiet)
  assert all(np.array_equal(first.rows[name], mended.rows[name]) for name in first.rows)
  reference = 0.1 * np.random.default_rng(0).standard_normal((48_000, 2), np.float32)
  with pytest.MonkeyPatch.context() as patch:  # The VAE's encoder has its own gate, and is slow.
    patch.setattr(engine.codec, "encode", lambda pcm, progress: case("e2e_reference")["reference"][0])
    other = Identity.from_bytes(CachedConditions(engine, GEOMETRY).identity(PROMPT, roles, reference, quiet).to_bytes())
  assert [name for name in first.rows if not np.array_equal(first.rows[name], other.rows[name])] == ["timbre"]


@pytest.fixture(scope="module")
def bench(ace):
  """An opening, an append, three cuts ahead (one with a loose prefix) and an outro."""
  bench = Simulation(run_config(seconds=SECONDS, prompt=PROMPT, role="auto"), ace, rtf=0.05)
  for at_s, change in [(5, Steer(role="chorus")), (7, Steer(role="bridge")), (9, Steer(caption="slow piano", role="auto"))]:
    bench.run(at_s).steering.steer(change, latency_s=0.0)
  assert len(bench.run().sections) >= 6 and not bench.status.rejected_sections + bench.status.reanchors
  return bench


def test_six_streamed_sections_equal_one_decode_of_the_final_timeline(engine, bench):
  streamed, whole = bench.spliced("pcm"), np.concatenate(list(engine.decode(bench.spliced("state"))))
  assert streamed.shape == whole.shape and len(whole) >= SECONDS * 48_000
  assert np.abs(streamed - whole).max() < 1e-5


def test_kept_frames_are_bit_exact_outside_the_blend(bench):
  for event, section in bench.sections[1:]:
    kept = bench.requests[event.serial - 1].prefix[-24:]
    assert np.array_equal(section.state[:12], kept[:12]) and (section.state[12:24] != kept[12:]).any(axis=1).all()


def test_a_section_from_the_middle_of_the_chain_is_the_same_without_the_jit(ace, bench):
  event, section = min(bench.sections[1:-1], key=lambda pair: pair[0].samples)
  with Context(JIT=0):
    state, pcm = ace.compose(bench.requests[event.serial - 1], quiet)
  assert rel_rmse(section.state, state) < 1e-5 and rel_rmse(section.pcm, pcm) < 1e-5


def test_a_source_shorter_than_the_prefix_is_kept_and_continued(engine, ace):
  source = case("vae_encode")["pcm"][0].T.copy()
  state, pcm = ace.compose(
    Compose(serial=1, prompt=PROMPT, seed=1, window_frames=700, guard_frames=200, source=source, opening=True), quiet
  )
  kept = len(source) // 1920 - 12
  assert (state.shape, len(pcm)) == ((500, 64), 476 * 1920) and kept > 0
  assert rel_rmse(state[:kept], case("vae_encode")["mean"][0, :kept]) < 1e-4


def test_only_a_paced_run_takes_the_chosen_precision_and_it_is_chosen_once(monkeypatch):
  answers, choice = ["int8-storage"], ModelChoice("miniature", kernels="tuned")
  monkeypatch.setattr(auto_precision, "choose", lambda *_: answers.pop())
  backend = AceBackend(own := Engine(locate(choice), choice))

  def stop(engine):
    raise InterruptedError

  monkeypatch.setattr(Engine, "require_memory", stop)  # before anything is loaded
  for paced, precision in (True, "int8-storage"), (False, own.ops.precision), (True, "int8-storage"):
    with pytest.raises(InterruptedError):
      backend.prepare(Hello(prompt=PROMPT, paced=paced), quiet)
    assert backend.provenance()["precision"] == precision
