"""The choice of a precision for a paced run, and the trial that a precision must pass."""

import dataclasses
import logging
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.engine import auto_precision, speed
from ace_tiny.engine.auto_precision import Trial, best, candidates, choose
from ace_tiny.engine.engine import Engine
from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.sampling.sampler import Sampling
from evidence.outliers import plant_outliers

MINIATURE = ModelChoice("miniature", kernels="tuned")
SECTION = speed.Workload(1200, 700)
ORDER = "fp32", "int16", "bf16", "int8"


@pytest.mark.parametrize(
  ("rtfs", "failing", "chosen", "tried"),
  [
    ((0.5, 0.3, 0.2, 0.1), (), "fp32", ["fp32"]),
    ((1.6, 0.9, 0.7, 0.5), (), "bf16", ["bf16"]),
    ((1.6, 0.7, 0.7, 0.5), ("int16",), "bf16", ["int16", "bf16"]),
    ((6, 3, 3.5, 2), (), "int8", ["int8"]),
    ((1.6, 1.0, 0.9, 0.5), ("int8",), "bf16", ["int8", "int8", "bf16"]),
    ((6, 3, 3.5, 2), ("int8", "int16", "bf16"), "fp32", ["int8", "int16", "bf16", "fp32"]),
  ],
)
def test_the_most_exact_that_keeps_up_or_else_the_fastest_and_never_one_that_fails(rtfs, failing, chosen, tried):
  asked = []
  assert best(ORDER, dict(zip(ORDER, rtfs, strict=True)).get, lambda p: asked.append(p) or p not in failing) == chosen
  assert asked == tried


def test_only_arithmetic_that_the_processor_has_is_considered():
  isa = dataclasses.replace(open_kernels("fp32", "tuned").isa, bf16_dot=False, int8_dot=False, int16_dot=False)
  assert candidates(CpuKernels(isa=isa)) == ["fp32"]
  assert candidates(CpuKernels(isa=dataclasses.replace(isa, int16_dot=True))) == ["fp32", "int16", "int8"]
  assert candidates(CpuKernels(isa=dataclasses.replace(isa, bf16_dot=True)), is_int8=True) == ["int8-storage", "bf16"]
  assert candidates(open_kernels("fp32", "plain")) == ["fp32"]


def test_a_named_precision_stands():
  choice = ModelChoice("miniature", precision="fp16", kernels="tuned")
  assert choose(locate(choice), choice, SECTION, pytest.fail) == "fp16"


def test_a_checkpoint_that_fails_the_trial_never_gets_that_precision(monkeypatch, tmp_path, caplog):
  """Channels 10,000 times louder than the rest leave the others a few levels of INT16, and do not trouble BF16."""
  monkeypatch.setattr(auto_precision, "candidates", lambda *_: ["fp32", "int16", "bf16"])
  monkeypatch.setattr(auto_precision, "predicted_rtf", lambda ops, *_: 2.0 if ops.precision == "fp32" else 0.5)
  choice = ModelChoice(str(plant_outliers(locate(MINIATURE), tmp_path / "loud", 10_000)), kernels="tuned")
  with caplog.at_level(logging.INFO):
    assert choose(locate(choice), choice, SECTION, lambda: None) == "bf16"
  assert "Computing in bf16" in caplog.text and "Not int16: the error of its" in caplog.text

  monkeypatch.setattr(Trial, "_run", pytest.fail)  # The verdicts are cached.
  assert choose(locate(choice), choice, SECTION, lambda: None) == "bf16"


@pytest.mark.parametrize(("fitting", "chosen"), [(("fp16", "bf16"), "fp16"), ((), "auto")])
def test_a_precision_that_does_not_fit_is_not_chosen(monkeypatch, fitting, chosen):
  """Weights that are stored in FP32 may fit only in 16 bits, and FP16 then takes the place of FP32."""
  monkeypatch.setattr(auto_precision, "open_kernels", lambda *_: open_kernels("fp32", "tuned"))
  monkeypatch.setattr(auto_precision, "candidates", lambda *_: ["fp32", "bf16"])
  monkeypatch.setattr(auto_precision, "predicted_rtf", lambda *_: 0.5)
  monkeypatch.setattr("ace_tiny.engine.engine.resident_bytes", lambda _, ops: 0 if ops.precision in fitting else 1 << 60)
  assert choose(locate(MINIATURE), MINIATURE, SECTION, lambda: None) == chosen


def test_the_trial_samples_with_the_models_guidance_and_decodes_its_reference_in_fp32(monkeypatch, tmp_path):
  checkpoint, samplings, decoders = locate(MINIATURE), [], []
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path))
  monkeypatch.setattr(checkpoint.dit, "config", msgspec.structs.replace(checkpoint.dit.config, is_turbo=False))
  denoiser = SimpleNamespace(velocity=lambda x, *_: x, sample=lambda _, x, sampling, **__: samplings.append(sampling) or x)
  monkeypatch.setattr(Engine, "denoiser", denoiser)
  monkeypatch.setattr(Engine, "condition", lambda *_: np.zeros((1, 1)))
  monkeypatch.setattr(Engine, "decode", lambda engine, x: decoders.append(engine.ops.precision) or [x])
  assert Trial(Engine(checkpoint, MINIATURE), "int8-storage", lambda: None).fault("int16") == ""
  assert samplings == [Sampling(steps=8, shift=1, guidance=7)] * 4 and decoders == ["fp32", "int16"]


def test_a_prediction_counts_every_forward_and_only_the_new_frames(monkeypatch, tmp_path):
  ops, checkpoint = open_kernels("fp32", "tuned"), locate(MINIATURE)
  monkeypatch.setenv("ACE_TINY_CACHE", str(tmp_path))
  monkeypatch.setattr(speed, "_decode_s", lambda *_: 0.004)
  model = ops, checkpoint.dit.config, checkpoint.vae.config
  monkeypatch.setattr(speed.machine, "is_busy", lambda: True)
  monkeypatch.setattr(speed, "_forward_s", lambda *_: 7.0)
  speed.predicted_rtf(*model, Sampling(), SECTION)
  monkeypatch.setattr(speed, "_forward_s", lambda *_: 1.4)
  assert speed.predicted_rtf(*model, Sampling(), SECTION) == pytest.approx((8 * 7.0 + 700 * 0.004) / 28)

  monkeypatch.setattr(speed.machine, "is_busy", lambda: False)  # What a busy machine measured no longer counts.
  assert speed.predicted_rtf(*model, Sampling(), SECTION) == pytest.approx((8 * 1.4 + 700 * 0.004) / 28)

  monkeypatch.setattr(speed, "_forward_s", lambda *_: 0.7)
  guided = Sampling(steps=50, guidance=7)
  assert speed.predicted_rtf(*model, guided, SECTION) == pytest.approx((100 * 1.4 + 2.8) / 28)
  assert speed.predicted_rtf(*model, guided, SECTION, fresh=True) == pytest.approx((100 * 0.7 + 2.8) / 28)
