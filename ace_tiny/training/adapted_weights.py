"""A LoRA's factors on the device, each beside the frozen matrix that it adapts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from tinygrad import Tensor

from ace_tiny.kernels.gradients.autograd import AdaptedMatrix, LoraFactors
from ace_tiny.kernels.matrix import Matrix
from ace_tiny.kernels.plain import Kernels
from ace_tiny.models.weights import Weights
from ace_tiny.training.lora import Factors, Lora, keys

Layered = list[list[Tensor]]  # for each layer of the DiT, a tensor for each of its adapters' factors


class Adapters:
  """Also moves whatever has the factors' shapes, such as gradients, between their form on the device and PEFT's."""

  def __init__(self, ops: Kernels, rank: int, alpha: int):
    self._ops, self.rank, self.alpha = ops, rank, alpha
    self._layers: dict[str, list[tuple[Sequence[str], LoraFactors]]] = {}

  def add(self, names: Sequence[str], factors: Factors) -> LoraFactors:
    """For the weights that one matrix joins."""
    widths = tuple(len(factors[keys(name)[1]]) for name in names)
    down_PK, up_RN = self._joined(names, factors)
    adapter = LoraFactors(down_PK, up_RN, widths, self.alpha / self.rank)
    self._layers.setdefault(names[0].split(".")[2], []).append((names, adapter))
    return adapter

  def _joined(self, names: Sequence[str], factors: Factors) -> list[Tensor]:
    downs, ups = zip(*([factors[key] for key in keys(name)] for name in names), strict=True)
    return [self._ops.floats(np.concatenate(downs)), self._ops.floats(np.concatenate(ups).T)]

  @property
  def tensors(self) -> Layered:
    return [[x for _, adapter in layer for x in (adapter.down_PK, adapter.up_RN)] for layer in self._layers.values()]

  def zeros(self) -> Layered:
    return [[self._ops.floats(np.zeros(x.shape, np.float32)) for x in layer] for layer in self.tensors]

  def to_device(self, factors: Factors) -> Layered:
    return [[x for names, _ in layer for x in self._joined(names, factors)] for layer in self._layers.values()]

  def to_host(self, layered: Layered) -> Factors:
    factors: Factors = {}
    arrays: Iterator[np.ndarray] = (x.numpy() for layer in layered for x in layer)
    for names, adapter in (entry for layer in self._layers.values() for entry in layer):
      down, up = next(arrays), next(arrays)
      for name, (rows, columns) in zip(names, adapter.spans(), strict=True):
        factors |= zip(keys(name), [down[rows], np.ascontiguousarray(up[:, columns].T)], strict=True)
    return factors

  def lora(self) -> Lora:
    return Lora(self.to_host(self.tensors), self.rank, self.alpha)


@dataclass(frozen=True, kw_only=True)
class AdaptedWeights(Weights):
  """Gives an adapter to each matrix that `factors` has some for."""

  adapters: Adapters
  factors: Factors = field(repr=False)

  def linear(self, name: str) -> Matrix:
    return self._adapted(super().linear(name), [name])

  def joined(self, *names: str, swiglu: bool = False) -> Matrix:
    return self._adapted(super().joined(*names, swiglu=swiglu), names)

  def _adapted(self, matrix: Matrix, names: Sequence[str]) -> Matrix:
    names = [self.prefix + name for name in names]
    if keys(names[0])[0] not in self.factors:
      return matrix
    return AdaptedMatrix(**vars(matrix), adapter=self.adapters.add(names, self.factors))
