"""diffusers' DiT under PEFT: the oracle of the training gate, and the rival of the training benchmark."""

import functools
import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import peft
import torch

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.kernels.memory import peak_host_bytes
from ace_tiny.training.lora import Factors, Lora
from ace_tiny.training.objective import Example
from evidence.reference.diffusers_model import RENAMES, DiffusersModel


class PeftModel(DiffusersModel):
  """The base weights are frozen in `dtype`. PEFT keeps the factors in FP32, and autocast narrows their products."""

  def __init__(
    self,
    checkpoint: Checkpoint,
    lora: Lora,
    dtype: str = "float32",
    device: str = "cpu",
    recompute: bool = False,
    threads: int = 1,
  ):
    super().__init__(checkpoint, getattr(torch, dtype), device)
    torch.set_grad_enabled(True)
    torch.set_num_threads(threads)
    if recompute:
      self.dit.enable_gradient_checkpointing()
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=["to_q", "to_k", "to_v", "to_out.0"])
    self._model = peft.get_peft_model(self.dit, config).train()
    self._factors = {key: self._model.get_parameter(_renamed(key)) for key in lora.factors}
    for key, factor in self._factors.items():
      factor.data.copy_(torch.from_numpy(lora.factors[key]))
    self._optimizer = torch.optim.AdamW(self._factors.values(), weight_decay=0.01, fused=True)

  def differentiate(self, examples: Sequence[Example]) -> float:
    self._optimizer.zero_grad()
    total = 0.0
    for example in examples:
      given = example.clean, example.noise, example.t
      clean, noise, t = (torch.tensor(np.asarray(x, np.float32)[None], device=self.device) for x in given)
      silence = self.tensor(self.checkpoint.silence[: len(example.clean)])
      context, x = torch.cat([silence, torch.ones_like(silence)], dim=2), t * noise + (1 - t) * clean
      with torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32):
        [output] = self._model(x.to(self.dtype), t, t, self.tensor(example.condition), context, return_dict=False)
      loss = torch.nn.functional.mse_loss(output.float(), noise - clean) / len(examples)
      loss.backward()
      total += loss.item()
    return total

  def gradients(self) -> Factors:
    return {key: factor.grad.cpu().numpy() for key, factor in self._factors.items()}

  def factors(self) -> Factors:
    return {key: factor.detach().cpu().numpy() for key, factor in self._factors.items()}

  def step(self, examples: Sequence[Example], rate: float) -> tuple[float, float, float]:
    """Its seconds, its loss and the norm of its gradients."""
    start, loss = time.perf_counter(), self.differentiate(examples)
    norm = torch.nn.utils.clip_grad_norm_(self._factors.values(), 1.0)
    self._optimizer.param_groups[0]["lr"] = rate
    self._optimizer.step()
    norm = norm.item()  # On a GPU this waits for the update too.
    return time.perf_counter() - start, loss, norm

  def describe(self) -> dict[str, Any]:
    device_bytes = torch.cuda.max_memory_allocated() if self.device == "cuda" else None
    versions = {name: version(name) for name in ("diffusers", "peft", "torch")}
    return versions | {"peak_host_bytes": peak_host_bytes(), "device_bytes": device_bytes}


def _renamed(key: str) -> str:
  """diffusers has its own names for the projections, and PEFT adds the adapter's."""
  return functools.reduce(lambda name, rename: name.replace(*rename), RENAMES.items(), key).replace(".weight", ".default.weight")
