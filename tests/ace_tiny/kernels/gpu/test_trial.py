"""Which of the matmul's variants a card is given, from its timings."""

import pytest

from ace_tiny.kernels import internals
from ace_tiny.kernels.gpu import trial
from ace_tiny.kernels.gpu.kernels import GpuKernels
from ace_tiny.kernels.gpu.tiling import VARIANTS
from tests.ace_tiny.kernels.gpu.emulator import emulating
from tests.ace_tiny.kernels.reference import normal


@pytest.mark.parametrize(
  ("times", "winners"),
  [
    ({"small light": 99, "large tall": 101}, {}),
    ({"small light": 97, "small tall": 90, "large tall": 95}, {"small": "tall", "large": "tall"}),
    ({"small light": 90, "small split": 87}, {"small": "light"}),
    ({"small light": 90, "small split": 87, "small split-async": 80}, {"small": "split-async"}),
    ({"small split": 96}, {}),
  ],
)
def test_a_variant_must_win_clearly_and_a_split_more_so(times, winners):
  assert trial.chosen({trial.DEFAULT: 100} | {tuple(choice.split()): time for choice, time in times.items()}) == winners


@pytest.mark.parametrize(
  ("architecture", "names"),
  [("sm_89", set(VARIANTS)), ("gfx1200", {"tall", "light", "split"}), ("METAL", {"tall", "split"})],
)
def test_a_card_is_offered_what_it_can_run(architecture, names):
  with emulating(architecture):
    offered = trial.candidates(GpuKernels("fp16"), trial.DIT_MLP)
  assert {name for _, name in offered} == names
  assert ("large", "split") not in offered


def test_a_split_shows_in_the_name():
  with emulating("sm_89"):
    ops = GpuKernels("fp16")
  for variants, name in ({"small": "split"}, "tuned-split"), ({"small": "tall"}, "tuned"):
    ops.use_variants(variants)
    assert ops.name == name


def test_a_variant_that_is_wrong_or_fails_is_not_timed(monkeypatch, caplog):
  def run(ops):
    return x * {"light": 1, "tall": 1.01, None: 1}[ops.variants.get("small")]

  monkeypatch.setattr(trial, "TIMING_S", 0)
  monkeypatch.setattr(trial, "_mlp", lambda *_: run)
  monkeypatch.setattr(trial, "chosen", set)
  with emulating("gfx1200"):
    ops = GpuKernels("fp16", graphs=False)
    x = ops.floats(normal(4))
    timed = trial.fastest_variants(ops)
  assert {name for size, name in timed if size != "large"} == {"", "light"}
  assert "tall variant is not used, because it differs" in caplog.text
  assert "split variant is not used, because it failed" in caplog.text


def test_what_is_timed_runs_the_variant_in_both_its_matmuls():
  with emulating("gfx1200"):
    ops = GpuKernels("fp16", graphs=False)
    run = trial._mlp(ops, trial.Mlp(rows=128, width=128, hidden=128, layers=1))
    with internals.watch_launches(execute=False) as submissions:
      for variants in {}, {"small": "tall"}:
        trial._captured(ops, run, variants)()
  matmuls = [kernel.source for kernels in submissions for kernel in kernels if kernel.tensor_cores]
  assert len(matmuls) == len(set(matmuls)) == 4
