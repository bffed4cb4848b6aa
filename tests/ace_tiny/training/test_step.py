"""What a step draws, how it moves the adapters, and how much of it fits."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from ace_tiny.checkpoint.locate import open_folder
from ace_tiny.cli.main import run
from ace_tiny.errors import Failure
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.training import trainer
from ace_tiny.training.objective import ExampleSampler
from ace_tiny.training.optimizer import AdamW, learning_rate
from ace_tiny.training.run_folder import TrainingOptions
from tests.material import MINIATURE


def test_examples_follow_the_official_objective():
  latents = SimpleNamespace(rows=9, read=lambda start, stop: np.arange(9, dtype=np.float32)[start:stop, None])
  condition = SimpleNamespace(read=lambda: np.ones((3, 1)))
  clips = [SimpleNamespace(name=name, sung=name == "song", latents=latents, condition=condition) for name in ("song", "tune")]
  drawn = list(map(ExampleSampler(clips, 4, np.zeros((1, 1)), seed=1).draw, range(2000)))
  assert all({a.name, b.name} == {"song", "tune"} for a, b in zip(drawn[::2], drawn[1::2], strict=True))
  assert [{each.clean[0, 0] for each in drawn if each.name == clip.name} for clip in clips] == [{0}, {0, 1, 2, 3, 4, 5}]
  assert np.mean([not each.condition.any() for each in drawn]) == pytest.approx(0.15, abs=0.025)
  # The larger of two standard normals has mean 1 / sqrt(pi) and variance 1 - 1 / pi.
  logits = [np.log(each.t / (1 - each.t)) for each in drawn]
  assert (np.mean(logits), np.var(logits)) == pytest.approx((np.pi**-0.5 - 0.4, 1 - 1 / np.pi), abs=0.06)


def test_the_rate_warms_up_from_a_tenth_and_falls_to_a_hundredth():
  rates = [learning_rate(step, 2100, 1) for step in (1, 51, 101, 1101, 2100)]
  assert rates == pytest.approx([0.1, 0.55, 1, 0.505, 0.01], abs=1e-5)


def test_adamw_with_clipping_is_pytorchs():
  torch = pytest.importorskip("torch", reason="needs the reference extra")
  ops, (start, *gradients) = open_kernels("fp32", "auto"), np.random.default_rng(0).normal(size=(5, 4, 96)).astype(np.float32)
  got, mean, square = (ops.floats(x) for x in (start, 0 * start, 0 * start))
  optimizer, want = AdamW(ops, [[got]], [[mean]], [[square]]), torch.nn.Parameter(torch.tensor(start))
  reference = torch.optim.AdamW([want], lr=0.1, weight_decay=0.01)
  for gradient, size in zip(gradients, (1, 0.01, 3, 0.02), strict=True):
    want.grad = torch.tensor(gradient * size)
    norm = torch.nn.utils.clip_grad_norm_([want], 1.0).item()
    reference.step()
    assert optimizer.step([[ops.floats(gradient * size)]], 0.1) == pytest.approx(norm, rel=1e-5)
  np.testing.assert_allclose(got.numpy(), want.detach().numpy(), atol=1e-5)


def test_less_memory_lowers_the_batch_and_then_the_crop():
  model = open_folder(MINIATURE, "turbo"), open_kernels("fp32", "auto")
  free, chosen = 10**9, []
  with pytest.raises(Failure, match="lower --crop, --batch or --rank"):
    for _ in range(50):
      sizes = trainer.choose_settings(*model, TrainingOptions(rank=16), free)
      needed = trainer.needed_bytes(*model, 16, sizes.crop_s, sizes.batch)
      assert needed < free and sizes.batch * sizes.accumulation == 4
      chosen.append((sizes.crop_s, sizes.batch))
      free = needed / trainer.USABLE_SHARE - 1
  assert chosen[:3] == [(40, 4), (40, 2), (40, 1)] and chosen[-1] == (10, 1)


def test_the_loss_and_every_gradient_are_those_of_peft(capsys):
  assert run(["gate", "--only", "train*", "--precision", "fp32", "--json"]) == 0
  attention, with_mlp = (case["outputs"] for case in json.loads(capsys.readouterr().out)["cases"])
  assert (len(attention), len(with_mlp)) == (1 + 4 * 8 * 2, 1 + 4 * 11 * 2)
  assert max(output["rel_rmse"] for output in attention + with_mlp) < 1e-4
