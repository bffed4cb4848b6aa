"""The trained weights are not at hand, so the miniature stands in, with the official model's values on it as the log."""

import functools
import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from ace_tiny.checkpoint import published
from ace_tiny.checkpoint.config import DitConfig
from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.tensor_shapes import dit_shapes
from ace_tiny.engine import selfcheck
from ace_tiny.engine.engine import Engine
from ace_tiny.kernels.quantization import FORMATS
from tests.material import case

CHOICE = ModelChoice("miniature", precision="fp32")


@pytest.fixture
def engine(monkeypatch, tmp_path):
  monkeypatch.setattr(selfcheck, "claims_to_be_published", lambda checkpoint: True)
  monkeypatch.setattr(selfcheck, "cache_folder", lambda name: tmp_path)
  return Engine(locate(CHOICE), CHOICE)


def test_other_weights_miss_every_value_with_a_warning_and_are_checked_once(engine, caplog, monkeypatch):
  assert engine.denoiser
  assert all(f"{logged.name} begins" in caplog.text for logged in selfcheck.LOGGED[published.TURBO])
  monkeypatch.setattr(selfcheck, "_miss", lambda *_: pytest.fail("checked again"))
  assert len(engine.selfcheck_misses()) == 5


def test_matching_weights_pass_in_silence(engine, caplog, monkeypatch):
  trace = case("dit_trace")
  assert trace["t"] == trace["t_r"]
  [logged] = [logged for logged in selfcheck.LOGGED[published.TURBO] if logged.name == "time_embed_r"]
  monkeypatch.setitem(selfcheck.LOGGED, published.TURBO, [logged._replace(values=(np.nan, *trace["time_embed_r"][0, 1:4]))])
  assert engine.denoiser and selfcheck.summary(engine.selfcheck_misses()) == "passed" and "differ" not in caplog.text


@pytest.mark.parametrize(("kind", "levels"), [("Q4_K", 16), ("Q5_K", 32), ("Q6_K", 64), ("Q8_0", 255)])
def test_quantised_weights_pass_and_other_weights_still_miss(kind, levels):
  def rounded(weight):
    blocks = weight.reshape(-1, 32)
    low, step = blocks.min(1, keepdims=True), np.ptp(blocks, axis=1, keepdims=True) / (levels - 1)
    return (low + step * np.rint((blocks - low) / step)).reshape(weight.shape)

  def row(seed, through=lambda weight: weight):
    x, *weights = np.random.default_rng(seed).normal(size=(4, 256, 256)) / 16
    return functools.reduce(lambda x, weight: through(weight) @ x, weights, x[0])

  def misses(got, want):
    part = SimpleNamespace(is_int8=False, block_formats={FORMATS[kind], FORMATS["Q8_0"]})
    return bool(selfcheck._miss(selfcheck.Logged("row", tuple(want[:4]), 0), got, SimpleNamespace(dit=part), "fp32"))

  assert not any(misses(row(seed, rounded), row(seed)) for seed in range(20))
  assert all(misses(row(seed, rounded), row(seed + 20)) for seed in range(20))


def test_only_the_published_name_and_sizes_are_a_claim(tmp_path):
  def claims(name, shapes):
    dit = SimpleNamespace(name=name, folder=Path(tmp_path, name), shapes=shapes)
    dit.is_seeded = type(locate(CHOICE).dit).is_seeded.fget(dit)  # The real rule, on this folder.
    return selfcheck.claims_to_be_published(SimpleNamespace(dit=dit))

  full = dit_shapes(msgspec.convert(published.TURBO_CONFIG, DitConfig))
  assert claims(published.TURBO, full) and not claims("my-tune", full) and not claims(published.TURBO, locate(CHOICE).dit.shapes)
  (tmp_path / published.TURBO).mkdir()
  (tmp_path / published.TURBO / "UNTRAINED").touch()
  assert not claims(published.TURBO, full)


def test_the_values_are_those_of_the_logs(shared):
  logs = json.loads((shared / "model" / "selfcheck.json").read_text())["first_four"]
  keys = {
    "embedding": "lyric_embed",
    "text encoder": "text_hidden",
    "time_embed": "temb_t",
    "time_embed_r": "temb_r",
    "modulation": "tproj",
  }
  for name, checks in selfcheck.LOGGED.items():
    for logged in checks:
      assert np.nanmax(np.abs(np.array(logged.values) - logs[name][keys[logged.name]]["cpu"])) == 0
