"""Each variant samples as its publishers say, in `generate` and in `play` alike."""

import json
import shutil

import pytest

from ace_tiny import Model, Request
from ace_tiny.api import engine_of
from ace_tiny.checkpoint.locate import open_folder
from ace_tiny.checkpoint.published import MINIATURE_FOLDER
from ace_tiny.pipeline.resolve import resolve
from ace_tiny.prompt import Prompt
from tests.material import rel_rmse


def miniature_named(dit, folder):
  root = shutil.copytree(MINIATURE_FOLDER, folder / "model")
  config = (root / "acestep-v15-turbo").rename(root / f"acestep-v15-{dit}") / "config.json"
  config.write_text(json.dumps(json.loads(config.read_text()) | {"is_turbo": "turbo" in dit}))
  return root


@pytest.mark.parametrize(("dit", "published"), [("turbo-shift1", (8, 1, 1)), ("sft", (50, 1, 7))])
def test_the_default_is_the_published_sampling(tmp_path, dit, published):
  request = resolve(Request("calm"), open_folder(miniature_named(dit, tmp_path), dit))
  assert (request.inference_steps, request.shift, request.guidance_scale) == published


def test_play_samples_as_generate_does(tmp_path):
  model = Model(miniature_named("sft", tmp_path), dit="sft", precision="fp32")
  [default] = model.generate(Request("calm", duration=6, seed=3))
  engine = engine_of(model)
  played = engine.compose(engine.condition(Prompt("calm"), "text2music", 6), 150, seed=3)
  assert rel_rmse(played, default.latents) < 1e-5


def test_a_config_may_name_its_own_sampler_for_repaints(tmp_path):
  config = shutil.copytree(MINIATURE_FOLDER, tmp_path / "model") / "acestep-v15-turbo" / "config.json"
  config.write_text(json.dumps(json.loads(config.read_text()) | {"repaint_sampling": {"solver": "sde", "steps": 5}}))
  model = Model(tmp_path / "model", precision="fp32")
  [new] = model.generate(Request("calm", duration=6, seed=3))
  source = new.latents[:75]
  [extended] = model.generate(Request("calm", seed=3, repainting_start=3, repainting_end=6), source=source)
  assert [(each.request.solver, each.request.inference_steps) for each in (new, extended)] == [("euler", 8), ("sde", 5)]
  engine = engine_of(model)
  played = engine.compose(engine.condition(Prompt("calm"), "repaint", 6), 150, seed=3, source=source)
  assert rel_rmse(played, extended.latents) < 1e-5
