"""The command from end to end. All runs have one shape, so its kernels compile once."""

import importlib.util
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from safetensors.numpy import load_file

from ace_tiny import BadInput
from ace_tiny.checkpoint.adapters import read_adapter
from ace_tiny.checkpoint.locate import open_folder
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.cli.main import run
from ace_tiny.engine.engine import Engine
from ace_tiny.progress import no_progress
from ace_tiny.server.training import worker
from ace_tiny.server.training.messages import TaskSpec
from ace_tiny.server.training.runs import Run, RunRequest
from ace_tiny.training import trainer
from ace_tiny.training.lora import Lora, factor_shapes
from ace_tiny.training.loss import LossFunction
from ace_tiny.training.optimizer import AdamW
from ace_tiny.training.run_folder import Paused, RunFolder
from tests.material import MINIATURE, ROOT

MODEL = ["--model", "miniature", "--precision", "fp32"]
SETTINGS = ["--steps", 4, "--rank", 4, "--learning-rate", 3e-3, "--crop", 1, "--checkpoint-every", 2]
ADAPTER = "adapter_model.safetensors"
DIT = open_folder(MINIATURE, "turbo").dit


class Killed(BaseException):
  """Nothing catches it, and so nothing is saved on the way out."""


def train(music, out, *more):
  return run(list(map(str, ["train", music, "--out", out, *MODEL, *SETTINGS, "--preview-seconds", 0, "--batch", 2, *more])))


def steps(folder):
  return RunFolder(folder).steps()


@pytest.fixture(scope="module")
def music(tmp_path_factory):
  folder = tmp_path_factory.mktemp("music")
  for name, hz in {"low": 110, "high": 1760}.items():
    soundfile.write(folder / f"{name}.wav", 0.5 * np.sin(2 * np.pi * hz * np.arange(52_920) / 44_100), 44_100)
    (folder / f"{name}.txt").write_text("a tone")
  (folder / "broken.mp3").write_bytes(b"not audio")
  return folder


@pytest.fixture(scope="module")
def unbroken(music, tmp_path_factory):
  out = tmp_path_factory.mktemp("unbroken")
  assert train(music, out, "--preview-seconds", 1) == 0
  return out


def test_a_run_lowers_the_loss_and_a_second_prepares_nothing(music, unbroken, tmp_path, capsys, caplog, monkeypatch):
  for name in ("encode", "condition"):
    monkeypatch.setattr(Engine, name, lambda *_: pytest.fail("An encoder ran."))
  assert train(music, shutil.copytree(unbroken, tmp_path / "run"), "--json") == 0
  summary = json.loads(capsys.readouterr().out)
  assert summary["loss_after"] < summary["loss_before"]
  assert (summary["prepared"], summary["clips"], list(summary["skipped_clips"])) == (0, 2, ["broken.mp3"])
  assert "Skipping broken.mp3" in caplog.text


def test_a_run_that_is_paused_and_killed_equals_an_unbroken_one_even_with_another_batch(music, unbroken, tmp_path, monkeypatch):
  def die_while_saving(folder, state, temporary):
    if state.step == 4:
      (folder.path / "checkpoints" / ".step-000004.partial").mkdir()
      with (folder.path / "log.jsonl").open("a") as log:
        log.write('{"kind":"st')
      raise Killed
    save(folder, state, temporary)

  def pause_within_step_2(stage, done, total):
    if (stage, done) == ("training", 1) and next(reports) == 5:
      raise Paused

  reports, given = itertools.count(), {"steps": 4, "rank": 4, "learning_rate": 3e-3, "crop_s": 1, "batch": 2, "preview_s": 0}
  shutil.copytree(music, Run(tmp_path).songs)  # The Training tab begins it, and the command resumes it.
  Run(tmp_path).save_request(RunRequest(song_set="tones", trigger="", options=given))
  task = TaskSpec("train", ModelChoice("miniature", precision="fp32"), "", str(tmp_path))
  with pytest.raises(Paused):
    worker.work(task, pause_within_step_2, print)
  assert RunFolder(tmp_path).checkpoints() == [0, 1]

  save = RunFolder.save
  with monkeypatch.context() as patch, pytest.raises(Killed):
    patch.setattr(RunFolder, "save", die_while_saving)
    train(music, tmp_path)
  assert RunFolder(tmp_path).checkpoints() == [0, 2] and not (tmp_path / ADAPTER).exists()
  assert train(music, tmp_path, "--batch", 4) == 0
  for name in (ADAPTER, "checkpoints/step-000004/optimizer.safetensors"):
    assert (tmp_path / name).read_bytes() == (unbroken / name).read_bytes()
  assert [(each.step, each.loss) for each in steps(tmp_path)] == [(each.step, each.loss) for each in steps(unbroken)]
  outcome = worker.work(task, no_progress, print)
  assert (outcome.state, outcome.songs, list(outcome.skipped)) == ("finished", 2, ["broken.mp3"])


def test_gradients_that_are_not_finite_are_skipped_and_20_in_a_row_stop(music, unbroken, tmp_path, monkeypatch, capsys):
  def infinite_gradient(loss_function, *_):
    gradient = loss_function.gradients[1][0]
    gradient.assign(gradient + float("inf")).realize()
    return float("nan")

  monkeypatch.setattr(LossFunction, "differentiate", infinite_gradient)
  monkeypatch.setattr(LossFunction, "loss", lambda *_: 1.0)
  out = shutil.copytree(unbroken, tmp_path / "run")
  assert train(music, out, "--steps", 99, "--checkpoint-every", 99) == 1
  assert [(each.step, each.loss) for each in steps(out) if each.skipped] == [(step, None) for step in range(5, 25)]
  good = RunFolder(out).checkpoint(24)
  assert f"20 steps in a row had gradients that were not finite. The last good checkpoint is {good}" in capsys.readouterr().err
  for name in (ADAPTER, "optimizer.safetensors"):
    assert (good / name).read_bytes() == (RunFolder(unbroken).checkpoint(4) / name).read_bytes()


def test_a_finite_step_starts_the_count_again(music, unbroken, tmp_path, monkeypatch):
  norms = iter([np.nan, 1.0, np.inf, 1.0])
  monkeypatch.setattr(trainer, "MAX_SKIPS", 2)
  monkeypatch.setattr(AdamW, "step", lambda *_: float(next(norms)))
  for name in ("differentiate", "loss"):
    monkeypatch.setattr(LossFunction, name, lambda *_: 1.0)
  out = shutil.copytree(unbroken, tmp_path / "run")
  assert train(music, out, "--steps", 8) == 0
  assert [each.step for each in steps(out) if each.skipped] == [5, 7]


def test_a_preview_is_what_generate_makes_with_that_checkpoint(unbroken, tmp_path):
  arguments = ["generate", "a tone", "--duration", 1, "--seed", 0, "--adapter", unbroken, "--out", tmp_path / "a.flac", *MODEL]
  assert run(list(map(str, arguments))) == 0
  made, first, last = (
    soundfile.read(path)[0].ravel() for path in (tmp_path / "a.flac", *map(RunFolder(unbroken).preview, (0, 4)))
  )
  apart = [1 - np.corrcoef(made, preview)[0, 1] for preview in (first, last)]  # `generate` sets the level in its own way.
  assert apart[1] < apart[0] / 10


def test_both_exports_hold_the_same_change(unbroken, tmp_path):
  file, merged, module = tmp_path / "lora.safetensors", tmp_path / "merged", "layers.3.cross_attn.v_proj"
  assert run(list(map(str, ["export", unbroken, "--comfyui", file, "--merged", merged, "--adapter-scale", 0.5, *MODEL[:2]]))) == 0
  a, b = (load_file(unbroken / ADAPTER)[f"base_model.model.{module}.lora_{factor}.weight"] for factor in "AB")
  name, dit = f"decoder.{module}.weight", open_folder(merged, "turbo").dit
  base = DIT.read(name).astype(np.float32)
  for got in (dit.read(name), read_adapter(file, DIT.shapes).merged(name, base)):
    np.testing.assert_allclose(got - base, 0.5 * 8 / 4 * b @ a, atol=1e-7)
  assert np.abs(b @ a).max() > 1e-4 and load_file(file)[f"diffusion_model.decoder.{module}.alpha"] == 4
  assert np.array_equal(dit.read(other := "decoder.layers.3.mlp.up_proj.weight"), DIT.read(other))


@pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs the reference extra")
@pytest.mark.parametrize("mlp", [False, True])
def test_peft_loads_the_result(unbroken, tmp_path, mlp):
  import peft
  import torch

  if mlp:
    Lora.fresh(DIT.shapes, 4, 8, seed=0, mlp=True).write(tmp_path)
  folder, decoder = tmp_path if mlp else unbroken, torch.nn.Module()
  for name, shape in DIT.shapes.items():
    if name.startswith("decoder.layers.") and name.endswith("_proj.weight"):
      parent, (*path, last) = decoder, name.split(".")[1:-1]
      for part in path:
        parent.add_module(part, child := getattr(parent, part, None) or torch.nn.Module())
        parent = child
      parent.add_module(last, torch.nn.Linear(shape[1], shape[0], bias=False))
  model = peft.PeftModel.from_pretrained(decoder, folder)
  loaded, written = peft.get_peft_model_state_dict(model), load_file(folder / ADAPTER)
  assert loaded.keys() == written.keys() and all(np.array_equal(loaded[key].numpy(), written[key]) for key in written)
  assert model.get_submodule("base_model.model.layers.0.self_attn.q_proj").scaling == {"default": 2}


@pytest.mark.parametrize(
  ("more", "cause"),
  [
    (["--rank", 8], "has --rank 4, not 8"),
    (["--mlp"], "has no --mlp"),
    (["--steps", 3], "is at step 4 already"),
    (["--accumulation", 3], "--batch times --accumulation at 4"),
    (["--dit", "xl-turbo"], "began on another model"),
    (["--precision", "int8"], "floating-point weights"),
    (["--learning-rate", "nan"], "not a finite number"),
  ],
)
def test_what_cannot_continue_a_run_is_refused_and_changes_nothing(music, unbroken, capsys, more, cause):
  before = {path: path.read_bytes() for path in unbroken.rglob("[!.]*") if path.is_file()}
  assert train(music, unbroken, *more) == 2 and cause in capsys.readouterr().err
  assert before == {path: path.read_bytes() for path in before}


def test_other_clips_a_foreign_folder_and_a_damaged_checkpoint_are_refused(music, unbroken, tmp_path, capsys):
  Path(fewer := shutil.copytree(music, tmp_path / "fewer"), "low.wav").unlink()
  assert train(fewer, unbroken) == 2 and "other clips or captions" in capsys.readouterr().err
  assert train(music, fewer) == 2 and "holds other files" in capsys.readouterr().err
  (fewer / "high.wav").write_bytes(b"")
  assert train(fewer, tmp_path / "new") == 2 and not (tmp_path / "new").exists()
  Path(RunFolder(out := shutil.copytree(unbroken, tmp_path / "run")).checkpoint(4), ADAPTER).write_bytes(b"cut")
  assert train(music, out) == 2 and "Delete that folder to resume" in capsys.readouterr().err


@pytest.mark.parametrize(("version", "mlp"), [(1, False), (2, True)])
def test_a_run_of_each_version_can_be_resumed(tmp_path, version, mlp):
  folder = RunFolder(shutil.copytree(ROOT / "tests" / "samples" / f"training-v{version}", tmp_path / "run"))
  settings = folder.record().settings
  state = folder.load(2, settings, factor_shapes(DIT.shapes, 1, settings.mlp))
  assert settings.mlp == mlp == ("down_proj" in state.lora.targets)
  assert (settings.rank, settings.steps, state.updates, [entry.step for entry in folder.entries()]) == (1, 2, 2, [0, 1, 2, 2])
  assert all(square.min() >= 0 and square.any() for square in state.squares.values())
  record = folder.path / "run.json"
  record.write_text(record.read_text().replace(f'"version": {version}', '"version": 3'))
  with pytest.raises(BadInput, match="Upgrade ace-tiny"):
    folder.record()
