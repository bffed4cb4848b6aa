"""Runs the training benchmark in PyTorch with PEFT."""

import functools
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import torch

from ace_tiny.system.machine import peak_host_bytes
from ace_tiny.training.objective import Example
from evidence.benchmarks.harness import TimedRun, timed
from evidence.reference.peft_model import PeftModel


class PeftBaseline(PeftModel):
  """The reference model with PyTorch's fused AdamW."""

  @functools.cached_property
  def _optimizer(self) -> Any:
    return torch.optim.AdamW(self.factors.values(), weight_decay=0.01, fused=True)

  def step(self, examples: Sequence[Example], rate: float) -> TimedRun:
    """Times the forward pass, the backward pass and the update."""
    self._optimizer.param_groups[0]["lr"] = rate

    def step() -> dict[str, float]:
      loss = self.differentiate(examples)
      norm = torch.nn.utils.clip_grad_norm_(self.factors.values(), 1.0)
      self._optimizer.step()
      return {"loss": loss, "grad_norm": norm.item()}  # On a GPU this waits for the update too.

    return timed(step)

  def describe(self) -> dict[str, Any]:
    device_bytes = torch.cuda.max_memory_allocated() if self.device == "cuda" else None
    versions = {name: version(name) for name in ("diffusers", "peft", "torch")}
    return versions | {"peak_host_bytes": peak_host_bytes(), "device_bytes": device_bytes}
