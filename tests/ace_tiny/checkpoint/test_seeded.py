"""Untrained checkpoints: their statistics, and writing them whole or not at all."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from ace_tiny.checkpoint import published, seeded
from ace_tiny.checkpoint.locate import locate, open_folder
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.seeded import seed_planner
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import Failure
from tests.odd_sizes import odd_checkpoint

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
  return open_folder(odd_checkpoint(tmp_path_factory.getbasetemp()), "turbo")


@pytest.mark.parametrize(
  ("name", "mean", "deviation"),
  [
    ("decoder.layers.0.mlp.down_proj.weight", 0, 77**-0.5),
    ("decoder.time_embed.time_proj.weight", 0, 0.6 * 50**-0.5),
    ("decoder.proj_out.1.weight", 0, 0.9 * 50**-0.5),
    ("decoder.time_embed.time_proj.bias", 0, 0.15),
    ("decoder.layers.0.scale_shift_table", 0, 0.35),
    ("decoder.norm_out.weight", 1, 0.25),
    ("decoder.layers.1.self_attn.q_norm.weight", 1.3, 0.25),
  ],
)
def test_each_tensor_has_its_spread(checkpoint, name, mean, deviation):
  values = checkpoint.dit.read(name).astype(np.float64)
  four_sigma = 4 * deviation / np.sqrt(values.size)
  assert values.mean() == pytest.approx(mean, abs=four_sigma) and values.std() == pytest.approx(deviation, abs=four_sigma)


def test_the_vae_decodes_to_centred_audio_in_range(checkpoint, monkeypatch):
  monkeypatch.undo()  # Compiled kernels belong in the lasting cache.
  latents = 1.45 * np.random.default_rng(0).standard_normal((25, 64), np.float32)
  pcm = np.concatenate(list(Engine(checkpoint, ModelChoice(precision="fp32")).decode(latents)))
  assert 0.3 < np.abs(pcm).max() < 0.9 and np.abs(pcm.mean(axis=0)).max() < 0.2 * pcm.std()
  assert checkpoint.dit.is_seeded


def test_an_interrupted_run_leaves_nothing_half_made_and_the_next_gives_the_same_weights(checkpoint, tmp_path, monkeypatch):
  def interrupted(shapes, seed):
    yield np.zeros(8, np.uint16)
    raise KeyboardInterrupt

  shutil.copytree(checkpoint.vae.folder, tmp_path / "narrow" / "vae")
  with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
    patch.setattr(seeded, "draw_transformer", interrupted)
    odd_checkpoint(tmp_path)
  assert [path.name for path in (tmp_path / "narrow").iterdir()] == ["vae"]
  assert open_folder(odd_checkpoint(tmp_path), "turbo").fingerprint == checkpoint.fingerprint


def test_a_full_disk_is_told_before_anything_is_written(cache, monkeypatch):
  monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**9))
  with pytest.raises(Failure, match=r"need 4\.8 GB .* 1\.0 GB free"):
    locate(ModelChoice("seeded"))
  assert not list(cache.rglob("*.safetensors"))


def test_a_damaged_network_is_seeded_again(tmp_path):
  config = published.TEXT_CONFIG | {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 832}
  path = seed_planner(tmp_path / "planner", config, 800) / "model.safetensors"
  path.write_bytes((whole := path.read_bytes())[:-1])
  seed_planner(path.parent, config, 800)
  assert path.read_bytes() == whole
  path.unlink()
  seed_planner(path.parent, config, 800)
  assert path.read_bytes() == whole
