"""diffusers' DiT with a PEFT LoRA, which is the oracle of the training gate."""

from collections.abc import Sequence

import numpy as np
import peft
import torch

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.training.lora import MLP, Factors, Lora
from ace_tiny.training.objective import Example
from evidence.reference.diffusers_model import DiffusersModel, diffusers_key


class PeftModel(DiffusersModel):
  """Computes the training loss and its gradients. The base weights are in `dtype`, and the factors in FP32 under autocast."""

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
    targets = ["to_q", "to_k", "to_v", "to_out.0", *(name for name in lora.targets if name in MLP)]
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets)
    self._model = peft.get_peft_model(self.dit, config).train()
    # PEFT adds the adapter's name to each key.
    self.factors = {
      key: self._model.get_parameter(diffusers_key(key).replace(".weight", ".default.weight")) for key in lora.factors
    }
    for key, factor in self.factors.items():
      factor.data.copy_(torch.from_numpy(lora.factors[key]))

  def differentiate(self, examples: Sequence[Example]) -> float:
    """Returns the mean loss, and leaves its gradients on the factors."""
    for factor in self.factors.values():
      factor.grad = None
    total = 0.0
    for example in examples:
      given = example.clean, example.noise, example.t
      clean, noise, t = (torch.tensor(np.asarray(x, np.float32)[None], device=self.device) for x in given)
      silence = self.tensor(self.checkpoint.silence[: len(example.clean)])
      context = torch.cat([silence, torch.ones_like(silence)], dim=2)
      x = t * noise + (1 - t) * clean
      with torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32):
        [output] = self._model(x.to(self.dtype), t, t, self.tensor(example.condition), context, return_dict=False)
      loss = torch.nn.functional.mse_loss(output.float(), noise - clean) / len(examples)
      loss.backward()
      total += loss.item()
    return total

  def gradients(self) -> Factors:
    return {key: factor.grad.cpu().numpy() for key, factor in self.factors.items()}
