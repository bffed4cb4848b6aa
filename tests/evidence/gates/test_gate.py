import importlib.util
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.material import CASES, MINIATURE, case
from tests.odd_sizes import SIZES, odd_checkpoint

FP32 = ("--precision", "fp32")
needs_diffusers = pytest.mark.skipif(not importlib.util.find_spec("diffusers"), reason="needs the reference extra")


def statuses(result):
  return {entry["name"]: entry["status"] for entry in result.report["cases"]}


def test_every_kind_of_case_passes_on_the_miniature(command):
  names = "tokens", "noise", "condition_reference", "dit_trace", "dit_xl", "sample_text2music", "vae_encode", "e2e_inpaint"
  names += "dit_lora", "sample_dcw", "e2e_base_apg", "e2e_cover_half"
  result = command("gate", *FP32, "--only", ",".join(names), "--only", "FSQ")
  assert (result.code, result.report["passed"], result.report["selfcheck"]) == (0, True, "not run")
  assert statuses(result) == dict.fromkeys((*names, "fsq"), "passed")
  for entry in result.report["cases"]:
    assert entry["rel_rmse"] < 1e-4 and entry["peak_rel"] < 4e-4 and entry["cosine"] > 0.999999


def test_a_back_ends_exception_is_a_failed_case_in_the_record(command, monkeypatch, tmp_path):
  def hang(*_):
    raise RuntimeError("Wait timeout: 30000 ms")

  monkeypatch.setattr("ace_tiny.engine.codec.Codec.stream_moments", hang)
  result = command("gate", *FP32, "--only", "vae_encode,noise", "--record", tmp_path)
  assert (result.code, statuses(result)) == (1, {"noise": "passed", "vae_encode": "failed"})
  assert "Wait timeout" in next(tmp_path.glob("gate-*.json")).read_text()


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_wrong_weight_fails(command, tmp_path, factor):
  path = shutil.copytree(MINIATURE, tmp_path / "model") / "acestep-v15-turbo" / "model.safetensors"
  tensors, name = load_file(path), "decoder.layers.2.cross_attn.v_proj.weight"
  save_file(tensors | {name: (factor * tensors[name].astype(np.float32)).astype(tensors[name].dtype)}, path)
  result = command("gate", *FP32, "--model", tmp_path / "model", "--only", "dit_t_r,noise")
  assert (result.code, result.report["passed"], statuses(result)) == (1, False, {"noise": "passed", "dit_t_r": "failed"})


def test_a_gain_error_in_a_folder_of_one_case_fails(command, tmp_path):
  tensors = case("dit_t_r")
  save_file(tensors | {"velocity": tensors["velocity"] * np.float32(1.001)}, tmp_path / "dit_louder.safetensors")
  result = command("gate", *FP32, "--cases", tmp_path)
  [entry] = result.report["cases"]
  assert (result.code, entry["status"]) == (1, "failed") and entry["rel_rmse"] == pytest.approx(1e-3, rel=0.01)


def test_weights_of_another_size_fail_and_their_missing_variant_is_not_run(command, tmp_path_factory):
  result = command(
    "gate", *FP32, "--model", odd_checkpoint(tmp_path_factory.getbasetemp()), "--only", "dit_375,vae_decode,dit_xl"
  )
  assert (result.code, statuses(result)) == (1, {"dit_375": "failed", "vae_decode": "failed", "dit_xl": "not run"})
  assert "other weights" in result.err


def test_a_run_in_which_nothing_ran_does_not_pass(command, tmp_path):
  result = command("gate", "--precision", "bf16", "--kernels", "plain", "--only", "e2e")
  assert (result.code, result.report["passed"], set(statuses(result).values())) == (1, False, {"not run"})
  assert command("gate", "--cases", tmp_path).code == 2


@pytest.mark.parametrize(
  ("damage", "message"),
  [
    (lambda path: path.write_bytes(b"text"), "as safetensors"),
    (lambda path: save_file({"x": np.zeros((1, 2, 64), np.float32)}, path), "has no tensor `t`"),
    (lambda path: save_file(case("dit_t_r"), path, {"version": "2"}), "Upgrade ace-tiny"),
    (lambda path: path.with_name("requests.json").write_text("[]"), "requests.json"),
  ],
)
def test_a_damaged_folder_of_cases_is_bad_input(command, tmp_path, damage, message):
  damage(tmp_path / "dit_a.safetensors")
  result = command("gate", *FP32, "--cases", tmp_path)
  assert result.code == 2 and message in result.err


@pytest.mark.parametrize(
  ("arguments", "message"),
  [
    (["--only", "dti"], "matches no case"),
    (["--save-cases", "x"], "Add --against"),
    (["--against", "diffusers", "--cases", CASES], "Keep one"),
    (["--against", "diffusers"], '"torch>='),
  ],
)
def test_wrong_options_are_refused(command, monkeypatch, arguments, message):
  monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
  result = command("gate", *arguments)
  assert result.code == 2 and message in result.err


@needs_diffusers
def test_saving_never_overwrites_the_cases_of_other_weights(command, tmp_path):
  shutil.copy(CASES / "dit_t_r.safetensors", tmp_path)
  result = command("gate", "--against", "diffusers", "--save-cases", tmp_path)
  assert result.code == 2 and (tmp_path / "dit_t_r.safetensors").read_bytes() == (CASES / "dit_t_r.safetensors").read_bytes()


@needs_diffusers
@pytest.mark.parametrize("size", SIZES)
def test_odd_sizes_agree_with_diffusers_on_both_paths(command, tmp_path, tmp_path_factory, size):
  model = odd_checkpoint(tmp_path_factory.getbasetemp(), size)
  common = *FP32, "--model", model, "--only", "condition_lyrics,sample_repaint,vae"
  tuned = command("gate", *common, "--kernels", "tuned", "--against", "diffusers", "--save-cases", tmp_path / "cases")
  plain = command("gate", *common, "--kernels", "plain", "--cases", tmp_path / "cases")
  assert list(statuses(tuned).values()) == list(statuses(plain).values()) == ["passed"] * 4
