"""GGUF, against the files that acestep.cpp wrote of the miniature, the gguf package, and the official model's outputs."""

import gc
import json
import shutil
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from ace_tiny import BadInput, Model, Request, quantize
from ace_tiny.checkpoint import published
from ace_tiny.checkpoint.checkpoint import open_planner
from ace_tiny.checkpoint.locate import locate, locate_planner, open_folder
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.seeded import seed_checkpoint, seed_planner
from ace_tiny.checkpoint.vocabulary import QWEN_BASE_TOKENS, Vocabulary
from ace_tiny.cli.main import run
from ace_tiny.engine.engine import Engine
from ace_tiny.kernels import memory
from ace_tiny.kernels.devices import open_device
from ace_tiny.planner.planner import Planner
from ace_tiny.progress import cancellable
from tests.ace_tiny.kernels.reference import random_blocks
from tests.material import CASES, MINIATURE, case, rel_rmse

DIT = "acestep-v15-turbo-Q8_0.gguf"


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
  root = tmp_path_factory.mktemp("gguf")
  for kind in ("BF16", "Q8_0"):
    assert run(["quantize", "--model", "miniature", "--type", kind, "--out", str(root / kind)]) == 0
    shutil.copytree(root / kind, root / "both", dirs_exist_ok=True)
  return root / "both"


@pytest.fixture(params=["ours", "acestep.cpp's"])
def folder(request, ours):
  return ours if request.param == "ours" else request.getfixturevalue("shared") / "gguf"


def contents(path):
  reader = gguf.GGUFReader(path)
  keys = {name: (field.types, field.contents()) for name, field in reader.fields.items()}
  return keys, {tensor.name: (tensor.tensor_type, tensor.shape.tolist(), tensor.data.tobytes()) for tensor in reader.tensors}


def test_we_write_the_keys_and_tensors_that_acestep_cpp_does(ours, shared):
  names = sorted(path.name for path in (shared / "gguf").glob("*.gguf"))
  assert names == sorted(path.name for path in ours.glob("*.gguf"))
  for name in names:
    (keys, tensors), (their_keys, their_tensors) = contents(ours / name), contents(shared / "gguf" / name)
    assert keys == their_keys
    assert not [key for key in tensors | their_tensors if tensors.get(key) != their_tensors.get(key)]


def test_bf16_files_make_the_official_track(folder):
  request = json.loads((CASES / "requests.json").read_text(encoding="utf-8"))["e2e_multilingual"]["request"]
  model = Model(folder, precision="fp32")
  [track] = model.generate(Request(request["caption"], request["lyrics"], vocal_language="fr", duration=10.7, seed=7))
  official, pcm = case("e2e_multilingual"), track.pcm()
  assert track.request.synth_model == "acestep-v15-turbo-BF16.gguf" and rel_rmse(track.latents, official["latents"][0]) < 3e-4
  assert rel_rmse(np.stack([pcm[start : start + 3840].T for start in official["pcm_starts"]]), official["pcm"]) < 2e-3


@pytest.mark.parametrize(("name", "adapter"), [("dit_375", None), ("dit_lora", str(CASES / "lora"))])
def test_a_q8_0_dit_is_within_its_limit(folder, name, adapter):
  choice, dit = ModelChoice(str(folder), "turbo-q8_0", "fp32", adapter=adapter), case(name)
  got = Engine(locate(choice), choice).denoiser.velocity(dit["x"][0], dit["context"][0], dit["condition"][0], dit["t"].item())
  assert 1e-3 < rel_rmse(got, dit["velocity"][0]) < 3e-2


def last_logits(part, prompt):
  """And the bytes that the layers take on the device."""
  open_device()
  gc.collect()  # Or an earlier network could be freed between the two readings.
  memory.release_spare()
  before = memory.resident_bytes()
  network = Planner(part, ModelChoice(precision="fp32")).network(cancellable(None, None))
  memory.release_spare()
  resident = memory.resident_bytes() - before
  network.start([len(prompt)])
  return network.extend({0: prompt}, range(part.config.vocab_size), lambda: None)[0], resident


@pytest.mark.parametrize(("kind", "limit"), [("BF16", 1e-4), ("Q8_0", 0.039)])  # The second is acestep.cpp's own error.
def test_a_planner_gives_the_official_logits(folder, kind, limit):
  part, lm = locate_planner(ModelChoice(str(folder)), f"0.6B-{kind}"), case("lm")
  assert rel_rmse(last_logits(part, lm["prompt_ids"].ravel().tolist())[0], lm["logits"].reshape(-1, 1805)[0]) < limit
  original = Planner(open_planner(MINIATURE / part.name), ModelChoice())
  assert Planner(part, ModelChoice()).prompts.codes(Request("été 東京")) == original.prompts.codes(Request("été 東京"))


def test_the_added_tokens_of_the_published_planner_are_implied():
  added = Vocabulary.implied([""] * QWEN_BASE_TOKENS, [], codes=True).added
  marks = "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "<|audio_code_0|>"
  assert [added[mark] for mark in marks] == [151_643, 151_644, 151_645, 151_667, 151_668, 151_669]


def k_quant(source, path, most, widened):
  """Random blocks in the mix of a _K_M file, or the floats that the gguf package makes of them."""
  writer, vocabulary = gguf.GGUFWriter(path, "acestep-lm"), open_planner(source).store.vocabulary()
  writer.add_string("acestep.config_json", (source / "config.json").read_text())
  writer.add_token_list(vocabulary.tokens)
  writer.add_token_merges(vocabulary.merges)
  for name, weight in load_file(source / "model.safetensors").items():
    if weight.ndim == 2:
      kind = "Q6_K" if name.split(".")[-2] in ("embed_tokens", "v_proj", "down_proj") else most
      blocks, weight = random_blocks(kind, *weight.shape)
    if weight.ndim == 2 and not widened:
      writer.add_tensor(name, blocks.data, raw_dtype=gguf.GGMLQuantizationType[kind])
    else:
      writer.add_tensor(name, weight.astype(np.float32))
  writer.write_header_to_file()
  writer.write_kv_data_to_file()
  writer.write_tensors_to_file()
  writer.close()
  return open_planner(path)


@pytest.mark.parametrize("most", ["Q4_K", "Q5_K", "Q6_K"])
def test_k_quants_run_as_their_dequantised_weights_and_stay_small(tmp_path, most):
  sizes = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
  source = seed_planner(tmp_path / "seeded", published.TEXT_CONFIG | sizes | {"vocab_size": 832}, 800)
  small, wide = (k_quant(source, tmp_path / f"{widened}.gguf", most, widened) for widened in (False, True))
  (got, small_bytes), (want, wide_bytes) = last_logits(small, [5, 700, 811]), last_logits(wide, [5, 700, 811])
  assert rel_rmse(got, want) < 1e-4 and 0.14 < small_bytes / wide_bytes < 0.25  # 4.5 to 6.6 bits of 32


def test_q4_k_m_has_the_mix_of_acestep_cpp_and_spares_the_small_networks(tmp_path):
  source = shutil.copytree(MINIATURE, tmp_path / "source", ignore=shutil.ignore_patterns("acestep-v15-*"))
  config = json.loads((MINIATURE / published.TURBO / "config.json").read_bytes())
  config |= {"num_hidden_layers": 14, "intermediate_size": 256}
  others = (json.loads((source / name / "config.json").read_bytes()) for name in (published.VAE_FOLDER, published.TEXT_FOLDER))
  seed_checkpoint(source, {published.TURBO: config}, *others)
  quantize(out := tmp_path / "out", type="q4_k_m", model=source)
  assert sorted(published.split_name(path.name)[1] for path in out.glob("*.gguf")) == ["BF16", "Q4_K_M", "Q8_0", "Q8_0"]
  types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(open_folder(out, "turbo").dit.store.path).tensors}
  assert "".join(types[f"decoder.layers.{i}.mlp.down_proj.weight"][1] for i in range(14)) == "64464464464466"
  assert types["decoder.layers.0.mlp.up_proj.weight"] == "BF16"  # Its rows are no whole blocks.


def test_a_name_finds_the_nearest_file(ours, tmp_path, caplog):
  assert open_folder(ours, DIT).dit.store.path.name == DIT
  assert open_folder(ours, "turbo-Q4_K_M").dit.store.path.name == "acestep-v15-turbo-BF16.gguf" and "no Q4_K_M" in caplog.text
  folder = shutil.copytree(ours, tmp_path / "models")
  (folder / DIT).rename(folder / "my tune.GGUF")
  (folder / "other.gguf").write_text("another program's")
  assert open_folder(folder, "my tune").dit.has_blocks


def with_another_type(data):
  at = data.index(name := b"decoder.layers.0.mlp.up_proj.weight") + len(name) + 4 + 2 * 8
  return data[:at] + struct.pack("<I", gguf.GGMLQuantizationType.Q3_K) + data[at + 4 :]


@pytest.mark.parametrize(
  ("damage", "cause"),
  [
    (lambda data: b"", "Cannot read"),
    (lambda data: b"<html>Not found</html>", "does not begin as GGUF"),
    (lambda data: data[:500], "header is cut off"),
    (lambda data: data[:-100], "cut off at"),
    (lambda data: data[:8] + b"\xff" * 8 + data[16:], "claims a list"),
    (lambda data: data.replace(b"acestep.config_json", b"another.config_json"), "acestep.cpp did not write it"),
    (lambda data: data.replace(b"silence_latent", b"silence_latenz"), "silence_latenz is unexpected"),
    (with_another_type, "type 11.*Use BF16, Q8_0"),
  ],
)
def test_a_damaged_file_is_refused(ours, tmp_path, damage, cause):
  folder = shutil.copytree(ours, tmp_path / "models")
  (folder / DIT).write_bytes(damage((ours / DIT).read_bytes()))
  with pytest.raises(BadInput, match=cause):
    open_folder(folder, DIT)


@pytest.mark.parametrize(
  ("arguments", "cause"), [(["--dit", DIT, "--type", "Q8_0"], "rounded twice"), ([], "is GGUF"), (["--type", "Q3_K_M"], "Q8_0")]
)
def test_what_cannot_be_quantised_is_refused(ours, tmp_path, capsys, arguments, cause):
  assert run(["quantize", "--model", str(ours), "--out", str(tmp_path / "out"), *arguments]) == 2
  assert cause.lower() in capsys.readouterr().err.lower() and not list(tmp_path.iterdir())
