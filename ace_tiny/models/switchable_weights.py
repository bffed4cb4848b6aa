"""Changes the adapter of a loaded network, by writing newly merged matrices over the old ones.

The device's buffers stay where they are, so captured graphs go on working, and only one matrix is held twice at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from ace_tiny.checkpoint.adapters import Adapter
from ace_tiny.kernels.plain import Matrix
from ace_tiny.kernels.quantization import Array
from ace_tiny.models.weights import Weights


@dataclass
class LoadedMatrix:
  """A matrix on the device, and how to load it again with another adapter."""

  matrix: Matrix
  names: frozenset[str]  # of its weights in the checkpoint
  load: Callable[[Adapter | None], Matrix]
  adapter: Adapter | None  # the one that is merged into it


@dataclass(frozen=True)
class SwitchableWeights(Weights):
  """Weights of which the `adaptable` ones are always laid out as merged ones are, so that any adapter fits their buffers."""

  adaptable: frozenset[str] = frozenset()
  loaded: list[LoadedMatrix] = field(default_factory=list)

  def switch(self, adapter: Adapter | None, before_each: Callable[[], None]) -> None:
    """Merge this adapter in place of the last. If `before_each` raises, the next call finishes or undoes the work."""
    assert not adapter or adapter.deltas.keys() <= self.adaptable
    for each in self.loaded:
      changes = [one for one in (each.adapter, adapter) if one and not each.names.isdisjoint(one.deltas)]
      if changes and each.adapter is not adapter:
        before_each()
        _overwrite(each.matrix, each.load(adapter))
      each.adapter = adapter

  def array(self, name: str) -> Array:
    array = super().array(name)
    return array.astype(np.float32, copy=False) if self._is_adapted(name) else array

  def linear(self, name: str) -> Matrix:
    return self._recorded([name], lambda adapter: Weights.linear(replace(self, adapter=adapter), name))

  def joined(self, *names: str, swiglu: bool = False) -> Matrix:
    return self._recorded(list(names), lambda adapter: Weights.joined(replace(self, adapter=adapter), *names, swiglu=swiglu))

  def _is_adapted(self, name: str) -> bool:
    return self.prefix + name in self.adaptable

  def _recorded(self, layers: list[str], load: Callable[[Adapter | None], Matrix]) -> Matrix:
    matrix = load(self.adapter)
    if names := self.adaptable & {f"{self.prefix}{layer}.weight" for layer in layers}:
      self.loaded.append(LoadedMatrix(matrix, names, load, self.adapter))
    return matrix


def _overwrite(old: Matrix, new: Matrix) -> None:
  for target, source in (old.data, new.data), (old.scales, new.scales), (old.smoothing, new.smoothing):
    if target is not None and source is not None:
      target.assign(source).realize()
  if old.beside and new.beside:
    _overwrite(old.beside, new.beside)
