"""Each variant samples as its publishers say, in `generate` and in `play` alike."""

import json
import shutil

import pytest

from ace_tiny import Model, Request
from ace_tiny.api import engine_of
from ace_tiny.checkpoint.published import MINIATURE_FOLDER
from ace_tiny.prompt import Prompt
from tests.material import rel_rmse


@pytest.mark.parametrize(
  ("dit", "published"),
  [
    ("turbo-shift1", {"inference_steps": 8, "shift": 1, "guidance_scale": 1}),
    ("sft", {"inference_steps": 50, "shift": 1, "guidance_scale": 7}),
  ],
)
def test_the_default_is_the_published_sampling(tmp_path, dit, published):
  root = shutil.copytree(MINIATURE_FOLDER, tmp_path / "model")
  config = (root / "acestep-v15-turbo").rename(root / f"acestep-v15-{dit}") / "config.json"
  config.write_text(json.dumps(json.loads(config.read_text()) | {"is_turbo": "turbo" in dit}))
  model = Model(root, dit=dit, precision="fp32")
  [default] = model.generate(Request("calm", duration=6, seed=3))
  assert {name: getattr(default.request, name) for name in published} == published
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
