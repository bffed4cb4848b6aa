"""The training loop that the three networks share: Muon for the layers' matrices, and AdamW for the rest."""

import logging
import time
from collections.abc import Callable
from typing import Any

import diffusers
import numpy as np
import torch

log = logging.getLogger(__name__)

WARMUP_STEPS = 40
DECAY_SHARE = 0.5  # of the steps, over which the rate falls to zero
MOMENTUM = 0.9
WEIGHT_DECAY = 0.03
UPDATE_RMS = 0.2  # about AdamW's, so that both take one rate
POLYNOMIAL = (3.4445, -4.775, 2.0315)  # Muon's p, from the constant term up


def trained(train: Callable[[np.random.Generator], Any], seed: int) -> dict[str, Any]:
  """Returns the weights that `train` gives. Each network starts from the seed, so a change to one spares the others."""
  logging.basicConfig(level=logging.INFO, format="%(message)s")
  diffusers.logging.set_verbosity_error()  # It would list the fields of the shared config that each class has no use for.
  torch.set_num_threads(1)  # The order of sums, and so the weights, would depend on the number of cores.
  torch.set_flush_denormal(True)
  torch.manual_seed(seed)
  return dict(train(np.random.default_rng(seed)).state_dict())


def fit(name: str, network: Any, loss_at: Callable[[int], Any], steps: int, rate: float) -> None:
  """Minimizes `loss_at(step)`. The rate warms up to `rate`, stays there, and falls to zero."""
  matrices = {p: torch.zeros_like(p) for key, p in network.named_parameters() if p.ndim == 2 and "layers." in key}
  adam = torch.optim.AdamW([p for p in network.parameters() if p not in matrices], betas=(0.9, 0.95), weight_decay=0, fused=True)
  began, losses = time.monotonic(), []
  for step in range(steps):
    loss = loss_at(step)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    adam.param_groups[0]["lr"] = now = rate * min((step + 1) / WARMUP_STEPS, 1, (1 - step / steps) / DECAY_SHARE)
    adam.step()
    with torch.no_grad():
      for matrix, momentum in matrices.items():
        momentum[:] = MOMENTUM * momentum + matrix.grad
        direction = _orthogonalized(matrix.grad + MOMENTUM * momentum)  # Nesterov's
        matrix[:] -= now * (WEIGHT_DECAY * matrix + UPDATE_RMS * max(matrix.shape) ** 0.5 * direction)
    network.zero_grad()
    losses.append(loss.item())
    if len(losses) == 50:
      log.info("%s: step %d of %d, loss %.4f, %.0f s", name, step + 1, steps, sum(losses) / 50, time.monotonic() - began)
      losses.clear()


def _orthogonalized(x: Any) -> Any:
  """Takes each singular value s towards 1, by five rounds of s * p(s²).

  PyTorch's Muon is not used, since it computes in BF16, which takes most of a step on a CPU without BF16 instructions.
  """
  if x.shape[0] > x.shape[1]:
    return _orthogonalized(x.T).T
  x, identity = x / (x.norm() + 1e-9), torch.eye(len(x))
  for _ in range(5):
    squares = x @ x.T
    powers = identity, squares, squares @ squares
    x = sum(factor * power for factor, power in zip(POLYNOMIAL, powers, strict=True)) @ x
  return x
