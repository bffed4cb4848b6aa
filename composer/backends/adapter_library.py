"""The adapters that a worker's operator offers. A request chooses one by name, so it can make the worker read no other file."""

import dataclasses
import logging
from pathlib import Path

from ace_tiny.checkpoint.adapters import Adapter, adapters_in, read_adapter
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.tensor_shapes import Shapes
from ace_tiny.errors import BadInput
from composer.protocol.worker import NO_ADAPTER

log = logging.getLogger(__name__)


class AdapterLibrary:
  """Checks every offered adapter at the start, and afterwards holds only the one that was last asked for."""

  def __init__(self, choice: ModelChoice, folder: str | None, shapes: Shapes):
    self._choice = choice
    self._shapes = shapes
    self._paths: dict[str, Path] = {}
    self._last: tuple[str, Adapter] | None = None
    self.weight_names: frozenset[str] = frozenset()  # all that any of them changes

    own = Path(choice.adapter).absolute() if choice.adapter else None
    self._own_name = _name(own) if own else NO_ADAPTER
    if own:
      self._own_name += "-adapter" if self._own_name == NO_ADAPTER else ""
      self._add(self._own_name, own)
    for path in require_adapters(Path(folder)) if folder else ():
      try:
        if _name(path) in (NO_ADAPTER, *self._paths):
          raise BadInput("That name is taken. Rename it.")
        self._add(_name(path), path)
      except BadInput as error:
        if not (own and own.resolve() == path.resolve()):
          log.warning("The adapter %r is not offered. %s", _name(path), error)

  @property
  def names(self) -> tuple[str, ...]:
    return tuple(self._paths)

  def resolve(self, name: str | None, scale: float | None) -> tuple[str, float]:
    """The name and scale that a request means. None stands for what the worker started with."""
    name = self._own_name if name is None else name
    if name != NO_ADAPTER and name not in self._paths:
      raise BadInput(f"There is no adapter named {name!r:.80}. Use one of: {', '.join([*self._paths, NO_ADAPTER])}.")
    scale = self._choice.adapter_scale if scale is None else scale
    return (name, scale) if scale and name != NO_ADAPTER else (NO_ADAPTER, 0.0)

  def read(self, name: str, scale: float) -> Adapter | None:
    """The adapter for a resolved name and scale."""
    if name == NO_ADAPTER:
      return None
    if not self._last or self._last[0] != name:
      adapter = read_adapter(self._paths[name], self._shapes)
      if not adapter.deltas.keys() <= self.weight_names:
        raise BadInput("It now changes other layers than it did at the start. Start again to use it.")
      self._last = name, adapter
    return dataclasses.replace(self._last[1], strength=scale)

  def _add(self, name: str, path: Path) -> None:
    self.weight_names |= frozenset(read_adapter(path, self._shapes).deltas)
    self._paths[name] = path


def require_adapters(folder: Path) -> list[Path]:
  if not (found := adapters_in(folder)):
    raise BadInput(f"{folder} holds no adapters that can be read. Put a .safetensors file or a PEFT folder in it for each.")
  return found


def _name(path: Path) -> str:
  return path.name if path.is_dir() else path.stem
