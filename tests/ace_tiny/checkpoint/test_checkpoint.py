"""Tensor shapes against the published ones, and refusing damaged checkpoints."""

import json

import msgspec
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ace_tiny.checkpoint import published
from ace_tiny.checkpoint.config import DitConfig, TextConfig, VaeConfig
from ace_tiny.checkpoint.locate import open_folder
from ace_tiny.checkpoint.tensor_shapes import dit_shapes, text_shapes, vae_shapes
from ace_tiny.errors import BadInput
from tests.material import MINIATURE

WEIGHTS = "acestep-v15-turbo/model.safetensors"
NAME = "decoder.layers.1.mlp.up_proj.weight"
LAYOUTS = {
  "dit-2b": (dit_shapes, published.TURBO_CONFIG, DitConfig, 677, 2_393_872_518),
  "dit-xl": (dit_shapes, published.XL_TURBO_CONFIG, DitConfig, 829, 4_987_310_726),
  "vae": (vae_shapes, published.VAE_CONFIG, VaeConfig, 365, 168_695_426),
  "text-encoder": (text_shapes, published.TEXT_CONFIG, TextConfig, 310, 595_776_512),
}


@pytest.mark.parametrize("network", LAYOUTS)
def test_layout_has_the_published_counts(network):
  layout, config, kind, tensors, parameters = LAYOUTS[network]
  shapes = layout(msgspec.convert(config, kind))
  assert (len(shapes), sum(np.prod(shape) for shape in shapes.values())) == (tensors, parameters)


@pytest.mark.parametrize("network", LAYOUTS)
def test_layout_equals_the_manifest(network, shared):
  layout, config, kind, *_ = LAYOUTS[network]
  manifest = json.loads((shared / "model" / "configs" / f"tensors-{network}.json").read_text())
  assert layout(msgspec.convert(config, kind)) == {name: tuple(entry["shape"]) for name, entry in manifest.items()}


def test_our_configs_agree_with_the_published_ones(shared):
  ours = published.DIT_CONFIGS | {published.VAE_FOLDER: published.VAE_CONFIG, published.TEXT_FOLDER: published.TEXT_CONFIG}
  for name, config in ours.items():
    assert config.items() <= json.loads((shared / "model" / "configs" / f"{name}.json").read_text()).items()


@pytest.mark.parametrize(
  ("damage", "message"),
  [
    (lambda tensors: tensors.pop(NAME), f"{NAME} is missing"),
    (lambda tensors: tensors.update(stray=np.zeros(3, np.float32)), "stray is unexpected"),
    (lambda tensors: tensors.update({NAME: tensors[NAME].T.copy()}), rf"{NAME} has shape \[96, 160\], not \[160, 96\]"),
    (lambda tensors: tensors.update({NAME: np.zeros((160, 96), np.int8)}), f"{NAME} is I8"),
  ],
)
def test_a_wrong_tensor_is_refused_by_name(folder, damage, message):
  tensors = load_file(MINIATURE / WEIGHTS)
  damage(tensors)
  save_file(tensors, folder / WEIGHTS)
  with pytest.raises(BadInput, match=message):
    open_folder(folder, "turbo")


@pytest.mark.parametrize("name", [WEIGHTS, "acestep-v15-turbo/silence_latent.pt", "vae/config.json"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_off_file_is_refused_by_name(folder, name, kept):
  data = (folder / name).read_bytes()
  (folder / name).write_bytes(data[: int(kept * len(data))])
  with pytest.raises(BadInput, match=name):
    open_folder(folder, "turbo")


def test_shards_read_as_one_file():
  dit = open_folder(MINIATURE, "xl-turbo").dit
  stored = {name: tensor for path in dit.folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
  assert len(dit.files) == 2 and stored.keys() == dit.shapes.keys()
  assert all(np.array_equal(dit.read(name), tensor) for name, tensor in stored.items())


def test_a_missing_shard_is_named(folder):
  (folder / "acestep-v15-xl-turbo" / "model-00002-of-00002.safetensors").unlink()
  with pytest.raises(BadInput, match="model-00002-of-00002"):
    open_folder(folder, "xl-turbo")


def test_the_fingerprint_follows_the_weights_and_not_the_place(folder):
  original = open_folder(MINIATURE, "turbo").fingerprint
  assert open_folder(folder, "turbo").fingerprint == original
  tensors = load_file(MINIATURE / WEIGHTS)
  save_file(tensors | {NAME: -tensors[NAME]}, folder / WEIGHTS)
  assert open_folder(folder, "turbo").fingerprint != original
