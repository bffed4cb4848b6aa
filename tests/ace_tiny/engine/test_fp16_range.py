"""Trained weights have activations far past FP16's range, and seeded ones do not.

So they are planted here, by powers of two that cancel. The official outputs on the miniature then still apply.
"""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.engine.engine import Engine
from ace_tiny.kernels.plain import HALF_MAX
from tests.material import MINIATURE, case, rel_rmse

FACTORS = {
  # All that writes to the DiT's residual stream. Only norms read it, so the model is the same.
  r"decoder\.(proj_in\.1\.\w+|layers\.\d+\.\w+\.(o|down)_proj\.weight)": 2.0**15,
  # The inside of the lyric encoder's MLPs.
  r"encoder\.lyric_encoder\.layers\.\d+\.mlp\.up_proj\.weight": 2.0**17,
  r"encoder\.lyric_encoder\.layers\.\d+\.mlp\.down_proj\.weight": 2.0**-17,
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
  root = shutil.copytree(MINIATURE, tmp_path_factory.mktemp("large") / "model")
  path = root / "acestep-v15-turbo" / "model.safetensors"
  tensors = load_file(path)
  for pattern, factor in FACTORS.items():
    names = [name for name in tensors if re.fullmatch(pattern, name)]
    assert names
    tensors |= {name: (tensors[name].astype(np.float32) * factor).astype(tensors[name].dtype) for name in names}
  save_file(tensors, path)
  return root


@pytest.fixture(params=["tuned", "plain"])
def engine(request, large):
  """The plain kernels narrow their operands here exactly as they do for a GPU's tensor cores."""
  choice = ModelChoice(str(large), precision="fp16", kernels=request.param)
  return Engine(locate(choice), choice)


def test_the_dit_survives_a_residual_stream_past_fp16(engine):
  official, ops = case("dit_t_r"), engine.ops
  x, context = official["x"][0], official["context"][0]
  assert np.abs(engine.denoiser.dit.patches(ops.floats(x[:40]), ops.floats(context[:40])).numpy()).max() > HALF_MAX
  got = engine.denoiser.velocity(x, context, official["condition"][0], official["t"].item(), official["t_r"].item())
  narrowed = 2**-11 / 4 if ops.name == "plain" else 0  # FP16 holds 11 bits, and the weights lose none of theirs.
  assert narrowed < rel_rmse(got, official["velocity"][0]) < 3e-3


@pytest.mark.parametrize("engine", ["plain"], indirect=True)
def test_the_lyric_encoder_stays_in_fp32(engine):
  official = case("condition_lyrics")
  ids = official["lyric_ids"][0]
  assert rel_rmse(engine.encoders.lyric_rows(ids), official["condition"][0, : len(ids)]) < 1e-4


@pytest.mark.parametrize("engine", ["plain"], indirect=True)
def test_an_operand_past_fp16_saturates(engine):
  ops = engine.ops
  got = ops.linear(ops.floats(np.array([[1e6, -1e6]])), ops.matrix(np.array([[0.5, 0.25]], np.float32))).numpy()
  assert got.item() == HALF_MAX / 4
