"""Stable Audio 3's miniatures against the stored outputs of the official code, and mistakes that those must catch."""

import copy

import numpy as np
import pytest
from msgspec.structs import replace

from ace_tiny.checkpoint.sa3.locate import locate
from ace_tiny.engine.sa3 import codec, engine
from ace_tiny.engine.sa3.engine import StableAudioEngine
from ace_tiny.kernels.plain import Kernels
from ace_tiny.models.sa3 import autoencoder
from evidence.gates.cases import SHIPPED, read_cases, select
from evidence.gates.sa3.checks import run_cases


def results(model, *patterns):
  cases = read_cases(SHIPPED / "sa3" / model.choice.dit)
  return {result.name: result for result in run_cases(model, cases, select((case.name for case in cases), patterns))}


def other(model, **choice):
  choice = replace(model.choice, **choice)
  return StableAudioEngine(locate(choice), choice)


def test_every_stage_matches_the_official_code_whose_autoencoder_has_no_windows(sa3_engine):
  found = results(sa3_engine)
  assert len(found) == 8 and {name: result.reason for name, result in found.items() if result.status != "passed"} == {}


@pytest.mark.parametrize(
  ("choice", "patterns"),
  [({"dit": "medium"}, ("dit", "vae_decode")), ({"dit": "small-music-base"}, ()), ({"precision": "int8"}, ("dit",))],
)
def test_other_variants_and_precisions(sa3_engine, choice, patterns):
  assert {result.status for result in results(other(sa3_engine, **choice), *patterns).values()} == {"passed"}


def reversed_mask(patch, model):
  build = engine.build_context
  patch(engine, "build_context", lambda source, kept: np.hstack([~kept[:, None], build(source, kept)[:, 1:]]))


def euler_steps(patch, model):
  patch(engine, "SOLVERS", {"sde": engine.SOLVERS["euler"]})


def told_the_windows_length(patch, model):
  condition = model.conditioner.condition
  patch(model.conditioner, "condition", lambda rows, duration_s: condition(rows, 10))


def no_context_in_windows(patch, model):
  windows = codec.windows
  patch(codec, "windows", lambda *sizes: windows(*sizes[:-1], 0))


def one_attention(patch, model):
  patch(autoencoder, "difference", lambda mixed: mixed[0])
  patch(model, "codec", other(model).codec)


def no_cap_on_scores(patch, model):
  patch(Kernels, "capped_attention", lambda ops, q, k, v, length, cap: ops.attention(q, k, v, length))
  patch(model, "conditioner", other(model).conditioner)


def whole_heads_rotated(patch, model):
  rope = copy.copy(model.denoiser.dit.rope)
  rope._frequencies = 1e4 ** -np.linspace(0, 1, 32, endpoint=False, dtype=np.float32)
  patch(model.denoiser.dit, "rope", rope)
  patch(model.denoiser, "_positions", model.denoiser._positions_of)


@pytest.mark.parametrize(
  ("mistake", "case"),
  [
    (reversed_mask, "e2e_continuation"),
    (euler_steps, "e2e_text2music"),
    (told_the_windows_length, "e2e_text2music"),
    (no_context_in_windows, "vae_decode"),
    (one_attention, "vae_decode"),
    (no_cap_on_scores, "condition_short"),
    (whole_heads_rotated, "dit_inpaint"),
  ],
)
def test_a_planted_mistake_fails(sa3_engine, monkeypatch, mistake, case):
  mistake(monkeypatch.setattr, sa3_engine)
  assert results(sa3_engine, case)[case].reason.endswith("is past its limit")
