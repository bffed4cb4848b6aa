"""INT8 arithmetic with outliers as trained models have them, and the INT8 file."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.main import run
from ace_tiny.engine import int8_calibration
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import BadInput
from evidence.outliers import plant_outliers
from tests.material import MINIATURE, ROOT, case, rel_rmse

WEIGHTS = "acestep-v15-turbo/model.safetensors"


def engine_of(model, precision, dit="turbo"):
  choice = ModelChoice(str(model), dit, precision, "tuned")
  return Engine(locate(choice), choice)


def velocity(engine, name="dit_375"):
  official = case(name)
  inputs = (official[key][0] for key in ("x", "context", "condition"))
  return engine.denoiser.velocity(*inputs, official["t"].item(), official["t_r"].item())


def test_int8_arithmetic_needs_its_calibration_for_outliers(tmp_path, monkeypatch):
  planted = plant_outliers(locate(ModelChoice("miniature")), tmp_path / "planted")

  def error(precision="int8"):
    return rel_rmse(velocity(engine_of(planted, precision)), case("dit_375")["velocity"][0])

  assert error("fp32") < 3e-3  # It is the same model, but for rounding the changed weights to BF16.
  assert error() < 3e-2
  monkeypatch.setattr(int8_calibration, "input_rms", lambda *_: {})
  assert error() > 3e-2


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
  out = tmp_path_factory.mktemp("int8") / "model"
  assert run(["quantize", "--model", "miniature", "--out", str(out)]) == 0
  return out


def test_the_file_runs_as_its_rounded_weights_do_in_fp32(quantized, tmp_path):
  rounded = shutil.copytree(MINIATURE, tmp_path / "rounded")
  tensors = load_file(rounded / WEIGHTS)
  for name, weight in tensors.items():
    if name.startswith("decoder.") and weight.ndim == 2:
      scale = np.abs(weight.astype(np.float32)).max(1, keepdims=True) / 127
      tensors[name] = np.rint(weight.astype(np.float32) / scale) * scale
  save_file(tensors, rounded / WEIGHTS)

  engine = engine_of(quantized, "auto")
  assert engine.denoiser.dit.layers[0].mlp.down_proj.data.dtype.itemsize == 1
  got = velocity(engine, "dit_t_r")
  assert rel_rmse(got, velocity(engine_of(rounded, "fp32"), "dit_t_r")) < 1e-4
  assert 1e-3 < rel_rmse(got, case("dit_t_r")["velocity"][0]) < 3e-2


def test_quantize_reports_and_never_overwrites(tmp_path, capsys):
  command = ["quantize", "--model", "miniature", "--out", str(tmp_path / "model"), "--json"]
  assert run(command) == 0
  report = json.loads(capsys.readouterr().out)
  assert report["matrices"] == 4 * 11 + 7  # as 24 layers give 271
  assert 0.004 < report["weight_rel_rmse"] < 0.008  # a step of 2.7 deviations / 127, over the square root of 12
  assert run(command) == 2


def test_a_file_of_version_1_still_opens(tmp_path):
  root = shutil.copytree(MINIATURE, tmp_path / "model", ignore=shutil.ignore_patterns("model-0*", "*.index.json"))
  shutil.copyfile(ROOT / "tests/samples/int8-v1.safetensors", root / "acestep-v15-xl-turbo/model.safetensors")
  got = velocity(engine_of(root, "auto", dit="xl-turbo"), "dit_xl")
  assert rel_rmse(got, case("dit_xl")["velocity"][0]) < 3e-2


def test_a_newer_file_is_refused(quantized, tmp_path):
  root = shutil.copytree(quantized, tmp_path / "model")
  save_file(load_file(root / WEIGHTS), root / WEIGHTS, {"format": "ace-tiny int8", "version": "2"})
  with pytest.raises(BadInput, match="Upgrade ace-tiny"):
    locate(ModelChoice(str(root)))
