"""Adapters that are switched while the worker runs, against PEFT's outputs."""

import itertools
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from ace_tiny.checkpoint.locate import locate, open_folder
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.engine.engine import Engine
from ace_tiny.errors import BadInput
from ace_tiny.prompt import Prompt
from composer.backends.ace import AceBackend
from composer.backends.adapter_library import AdapterLibrary
from composer.protocol.worker import Compose
from tests.material import CASES, MINIATURE, case, rel_rmse

SHAPES = open_folder(MINIATURE, "turbo").dit.shapes


class Stopped(Exception):
  pass


@pytest.fixture
def folder(tmp_path):
  return shutil.copytree(CASES / "lora", tmp_path / "offered" / "warm.v2").parent


def test_only_adapters_that_fit_are_offered_and_no_path_is_taken(folder, caplog):
  save_file({"layers.99.mlp.up_proj.lora_A.weight": np.ones((2, 2), np.float32)}, folder / "other.safetensors")
  (folder / "cut.safetensors").write_bytes(b"\0" * 3)
  (folder / "notes.txt").write_text("mine")
  shutil.copytree(CASES / "lora", folder / "none")
  library = AdapterLibrary(ModelChoice(adapter=str(CASES / "lora"), adapter_scale=0.5), str(folder), SHAPES)
  assert library.names == ("lora", "warm.v2") and [record.args[0] for record in caplog.records] == ["cut", "none", "other"]
  assert [library.resolve(None, None), library.resolve("warm.v2", 2)] == [("lora", 0.5), ("warm.v2", 2)]
  for path in (str(folder / "warm.v2"), "../offered/warm.v2", "other"):
    with pytest.raises(BadInput, match=r"lora, warm\.v2, none"):
      library.resolve(path, None)


def test_a_folder_with_no_adapters_is_refused(tmp_path):
  with pytest.raises(BadInput, match="holds no adapters"):
    AdapterLibrary(ModelChoice(), str(tmp_path), SHAPES)


def test_requests_switch_the_adapter_even_after_one_is_cancelled_or_its_file_is_gone(folder, caplog):
  choice, official = ModelChoice("miniature", precision="fp32", kernels="tuned"), case("dit_lora")
  shutil.copytree(CASES / "lora", folder / "gone")
  library = AdapterLibrary(choice, str(folder), SHAPES)
  shutil.rmtree(folder / "gone")
  engine = Engine(locate(choice), choice, library.weight_names)
  backend = AceBackend(engine, library)

  def request(stop_at=None, **adapter):
    """Ask for a section, and cancel it at that step, or else once the adapter is merged."""
    steps = itertools.count()

    def progress(stage):
      if stage != "preparing" or next(steps) == stop_at:
        raise Stopped

    with pytest.raises(Stopped):
      backend.compose(Compose(serial=1, prompt=Prompt("calm"), seed=1, window_frames=700, **adapter), progress)

  def error(name):
    inputs = (official[key][0] for key in ("x", "context", "condition"))
    return rel_rmse(engine.denoiser.velocity(*inputs, official["t"].item()), official[name][0])

  assert error("velocity_without") < 1e-4 < 1e-3 < error("velocity")
  request(adapter="warm.v2")
  assert error("velocity") < 1e-4
  request(stop_at=3, adapter="none")
  assert min(error("velocity"), error("velocity_without")) > 1e-4
  request(adapter="warm.v2")
  assert error("velocity") < 1e-4
  request(adapter="warm.v2", adapter_scale=0.5)
  assert error("velocity_half") < 1e-4
  request(adapter="gone")
  assert error("velocity_without") < 1e-4 and "without the adapter 'gone'" in caplog.text
