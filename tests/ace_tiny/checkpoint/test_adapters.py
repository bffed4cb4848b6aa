"""The stored PEFT case is gated. Other forms are held to it, or to their formulas."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ace_tiny import BadInput
from ace_tiny.checkpoint.adapters import read_adapter
from ace_tiny.checkpoint.locate import open_folder
from tests.material import CASES, MINIATURE

PEFT = CASES / "lora"
SHAPES = open_folder(MINIATURE, "turbo").dit.shapes
MODULE = "layers.1.self_attn.k_proj"  # [64, 96]
NAME, LYCORIS = f"decoder.{MODULE}.weight", "lycoris_layers_1_self_attn_k_proj"


def normal(*shape):
  return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def number(value):
  return np.array(value, np.float32)


WEIGHT, DOWN, UP = normal(64, 96), normal(4, 96), normal(64, 4)
LORA = {f"{MODULE}.lora_A.weight": DOWN, f"{MODULE}.lora_B.weight": UP}
W1, W2_A, W2_B = normal(8, 6), normal(8, 2), normal(2, 16)
KRONECKER = np.einsum("ij,kl->ikjl", W1, W2_A @ W2_B).reshape(64, 96)
FACTORED = {f"{LYCORIS}.lokr_w1": W1, f"{LYCORIS}.lokr_w2_a": W2_A, f"{LYCORIS}.lokr_w2_b": W2_B, f"{LYCORIS}.alpha": number(3)}


@pytest.fixture
def merged(tmp_path):
  def merge(tensors, metadata=None):
    save_file(tensors, tmp_path / "adapter.safetensors", metadata)
    return read_adapter(tmp_path / "adapter.safetensors", SHAPES, 0.5).merged(NAME, WEIGHT)

  return merge


def peft_with(tmp_path, **settings):
  config = shutil.copytree(PEFT, tmp_path / "peft") / "adapter_config.json"
  config.write_text(json.dumps(json.loads(config.read_bytes()) | settings), encoding="utf-8-sig")
  return config.parent


@pytest.mark.parametrize(
  ("prefix", "down", "up"),
  [
    ("", "lora_A", "lora_B"),
    ("diffusion_model.decoder.", "lora_down", "lora_up"),
    ("base_model.model.", "lora_A.default", "lora_B.default"),
  ],
)
def test_a_comfyui_file_is_the_same_as_its_peft_folder(merged, prefix, down, up):
  tensors, module = load_file(PEFT / "adapter_model.safetensors"), prefix + MODULE
  a, b = (tensors[f"base_model.model.{MODULE}.lora_{side}.weight"] for side in "AB")
  got = merged({f"{module}.{down}.weight": a, f"{module}.{up}.weight": b, f"{module}.alpha": number(6)})
  assert np.array_equal(got, read_adapter(PEFT, SHAPES, 0.5).merged(NAME, WEIGHT)) and not np.array_equal(got, WEIGHT)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_without_an_alpha_the_gain_is_one(merged, dtype):
  down, up = (factor.astype(dtype).astype(np.float64) for factor in (DOWN, UP))
  np.testing.assert_allclose(
    merged({key: value.astype(dtype) for key, value in LORA.items()}), WEIGHT + 0.5 * up @ down, atol=1e-5
  )


def test_rslora_divides_by_the_root_of_the_rank(tmp_path):
  got = read_adapter(peft_with(tmp_path, use_rslora=True), SHAPES).merged(NAME, WEIGHT)
  np.testing.assert_allclose(got, read_adapter(PEFT, SHAPES, 2).merged(NAME, WEIGHT), atol=1e-6)


@pytest.mark.parametrize(
  ("module", "down", "up"),
  [
    ("lora_unet_decoder_layers_1_self_attn_k_proj", "lora_down", "lora_up"),
    ("lora_unet_layers_1_self_attn_k_proj", "lora_down", "lora_up"),
    ("lora_transformer_layers_1_self_attn_to_k", "lora_down", "lora_up"),
    ("transformer.layers.1.self_attn.to_k", "lora_A", "lora_B"),
    ("layers.1.self_attn.to_k", "lora.down", "lora.up"),
  ],
)
def test_kohyas_and_diffusers_names(merged, module, down, up):
  factors = {f"{module}.{down}.weight": DOWN, f"{module}.{up}.weight": UP}
  np.testing.assert_allclose(merged(factors), WEIGHT + 0.5 * UP @ DOWN, atol=1e-5)
  np.testing.assert_allclose(merged(factors | {f"{module}.alpha": number(6)}), WEIGHT + 0.5 * 6 / 4 * UP @ DOWN, atol=1e-5)


def test_a_diffusers_file_has_its_gains_in_its_metadata(tmp_path):
  tensors, gains = {}, {"q_proj": 8 / 4, "k_proj": 8 / 4, "v_proj": 8 / 4, "o_proj": 2 / 4}
  for theirs, ours in zip(("to_q", "to_k", "to_v", "to_out.0"), gains, strict=True):
    outputs, inputs = SHAPES[f"decoder.layers.0.cross_attn.{ours}.weight"]
    module = f"transformer.layers.0.cross_attn.{theirs}"
    tensors |= {f"{module}.lora_A.weight": normal(4, inputs), f"{module}.lora_B.weight": normal(outputs, 4)}
  config = {"transformer.r": 4, "transformer.lora_alpha": 8, "transformer.alpha_pattern": {"to_out.0": 2}}
  save_file(tensors, tmp_path / "pytorch_lora_weights.safetensors", {"lora_adapter_metadata": json.dumps(config)})
  adapter = read_adapter(tmp_path, SHAPES)
  for ours, gain in gains.items():
    outputs, inputs = SHAPES[name := f"decoder.layers.0.cross_attn.{ours}.weight"]
    want = gain * normal(outputs, 4) @ normal(4, inputs)
    np.testing.assert_allclose(adapter.merged(name, np.zeros((outputs, inputs))), want, atol=1e-5)


@pytest.mark.parametrize(
  ("pattern", "alpha"),
  [
    ({"k_proj": 12}, 12),
    ({r"^layers\.[12]\..*": 12, "k_proj": 24}, 12),  # The first that matches wins.
    ({"proj": 12, "self_attn": 12, "^self_attn.k_proj": 12}, 6),  # None is the end of the name, from a dot.
  ],
)
def test_alpha_pattern(tmp_path, pattern, alpha):
  tensors, adapter = (
    load_file(PEFT / "adapter_model.safetensors"),
    read_adapter(peft_with(tmp_path, alpha_pattern=pattern), SHAPES),
  )
  down, up = (tensors[f"base_model.model.{MODULE}.lora_{side}.weight"] for side in "AB")
  np.testing.assert_allclose(adapter.merged(NAME, WEIGHT), WEIGHT + alpha / 4 * up @ down, atol=1e-5)
  assert adapter.fingerprint != read_adapter(PEFT, SHAPES).fingerprint


def test_the_fingerprint_is_the_one_that_archives_of_version_1_hold():
  assert read_adapter(PEFT, SHAPES).fingerprint == "27c8e4da8ab7ae7e1f96623c9c14760f"


@pytest.mark.parametrize(("part", "shape"), [("lora_magnitude_vector", (64,)), ("dora_scale", (64, 1))])
def test_dora(merged, part, shape):
  magnitudes = np.abs(normal(*shape))
  whole = np.array([row * m / np.sqrt(row @ row) for row, m in zip(WEIGHT + UP @ DOWN, magnitudes, strict=True)])
  np.testing.assert_allclose(merged(LORA | {f"{MODULE}.{part}": magnitudes}), (WEIGHT + whole) / 2, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "use_rslora": True}])
def test_the_merge_is_pefts(tmp_path, options):
  torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
  torch.manual_seed(0)
  shapes = {name: shape for name, shape in SHAPES.items() if re.fullmatch(r"decoder.layers.[012].cross.*proj.weight", name)}
  decoder = torch.nn.Module()
  for name, (outputs, inputs) in shapes.items():
    parent, (*path, leaf) = decoder, name.split(".")[1:-1]
    for step in path:
      parent.add_module(step, getattr(parent, step, torch.nn.Module()))
      parent = getattr(parent, step)
    parent.add_module(leaf, torch.nn.Linear(inputs, outputs, bias=False))
  base = {f"decoder.{name}": weight.numpy().copy() for name, weight in decoder.state_dict().items()}
  patterns = {
    "rank_pattern": {"v_proj": 2, r"layers\.1\..*": 7},
    "alpha_pattern": {"cross_attn.q_proj": 16, r"^layers\.2\..*": 1},
  }
  model = peft.get_peft_model(decoder, peft.LoraConfig(r=4, lora_alpha=6, target_modules=r".*_proj", **patterns, **options))
  for name, values in model.named_parameters():
    if "lora_" in name:
      values.data += 0.1 * torch.randn_like(values)
  model.save_pretrained(tmp_path)
  adapter = read_adapter(tmp_path, SHAPES)
  for name, want in model.merge_and_unload().state_dict().items():
    np.testing.assert_allclose(adapter.merged(f"decoder.{name}", base[f"decoder.{name}"]), want.numpy(), atol=1e-6)


def test_lokr(merged):
  np.testing.assert_allclose(merged(FACTORED), WEIGHT + 0.5 * 3 / 2 * KRONECKER, atol=1e-5)
  whole = {f"{LYCORIS}.lokr_w1": W1, f"{LYCORIS}.lokr_w2": W2_A @ W2_B, f"{LYCORIS}.alpha": number(3)}
  np.testing.assert_allclose(merged(whole, {"lokr_config": '{"linear_dim": 12}'}), WEIGHT + 0.5 * 3 / 12 * KRONECKER, atol=1e-5)


def test_lokr_with_dora(merged):
  magnitudes, moved = np.abs(normal(64, 1)), WEIGHT + 3 / 2 * KRONECKER
  want = [row * (0.5 * m / (np.sqrt(row @ row) + 1 / 128) + 0.5) for row, m in zip(moved, magnitudes, strict=True)]
  np.testing.assert_allclose(merged(FACTORED | {f"{LYCORIS}.dora_scale": magnitudes}), want, atol=1e-5)


@pytest.mark.parametrize(
  ("tensors", "cause"),
  [
    (LORA | {"layers.4.self_attn.k_proj.lora_A.weight": DOWN}, "layers.4.*matches no linear layer"),
    (LORA | {"encoder.text_projector.lora_A.weight": DOWN}, "matches no linear layer"),
    (LORA | {f"{MODULE}.lora_magnitude_vector": normal(96)}, "one for each output"),
    (LORA | {f"{MODULE}.lora_B.bias": normal(64)}, "no part of a LoRA"),
    (LORA | {"lora_te_layers_1_self_attn_k_proj.lora_down.weight": DOWN}, "matches no linear layer"),
    (LORA | {f"{MODULE}.lora_down.weight": DOWN}, "twice"),
    (LORA | {f"{MODULE}.lora_B.weight": normal(64, 5)}, "no whole LoRA"),
    (LORA | {f"{MODULE}.lora_B.weight": normal(128, 4)}, r"\[128, 96\], but in this model it is \[64, 96\]"),
    (LORA | {f"{MODULE}.lora_B.weight": UP * np.float32(np.inf)}, "not finite"),
    (LORA | {f"{MODULE}.lora_B.weight": UP.astype(np.int8)}, "is I8"),
    ({f"{MODULE}.lora_A.weight": DOWN}, "no whole LoRA"),
    ({f"{LYCORIS}.lokr_w1_a": W1}, "lokr_w1_a"),
    ({f"{LYCORIS}.hada_w1_a": W1}, "hada_w1_a"),
    (FACTORED | {f"{LYCORIS}.dora_scale": normal(1, 96)}, "one for each output"),
    ({}, "no tensors"),
  ],
)
def test_what_cannot_be_merged_is_refused(merged, tensors, cause):
  with pytest.raises(BadInput, match=cause):
    merged(tensors)


@pytest.mark.parametrize("setting", [{"use_dora": True}, {"init_lora_weights": "pissa_niter_4"}, {"peft_type": "LOHA"}])
def test_a_peft_option_that_changes_the_arithmetic_is_refused(tmp_path, setting):
  with pytest.raises(BadInput, match=next(iter(setting))):
    read_adapter(peft_with(tmp_path, **setting), SHAPES)


@pytest.mark.parametrize("pattern", [{"q_proj(": 2}, {"q_proj": "strong"}, ["q_proj"]])
def test_a_bad_alpha_pattern_is_refused(tmp_path, pattern):
  with pytest.raises(BadInput, match="Cannot read the settings"):
    read_adapter(peft_with(tmp_path, alpha_pattern=pattern), SHAPES)


def test_a_pickle_is_never_opened(tmp_path):
  (tmp_path / "adapter.bin").write_bytes(b"\x80\x04K\x01.")
  with pytest.raises(BadInput, match="as safetensors"):
    read_adapter(tmp_path / "adapter.bin", SHAPES)
