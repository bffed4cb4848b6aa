"""Keeps other programs' environment variables away from tinygrad.

tinygrad takes everyday names for its own settings: `DEBUG=true` or `PROFILE=dev` stops its import, and `DEBUG=1` prints into the
audio on stdout. Here it reads those as TINYGRAD_DEBUG and so on. The environment is the host program's, and stays as it is.
"""

import builtins
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

RENAMED = ("DEBUG", "IMAGE", "JIT", "NO_COLOR", "PARALLEL", "PROFILE", "REMOTE", "RING", "SPEC", "THREADS", "TRACE", "TRAINING")
# All of tinygrad's settings pass through this module's `os.getenv`, most of them as it is imported.
SETTINGS_MODULE = "tinygrad.helpers"


def _getenv(key: str, default: Any = None) -> Any:
  return os.environ.get(f"TINYGRAD_{key}" if key in RENAMED else key, default)


class _RenamingLoader(SourceFileLoader):
  """Runs a module with its own copy of `os`, whose `getenv` renames the settings."""

  def exec_module(self, module: ModuleType) -> None:
    own_os = ModuleType("os")
    vars(own_os).update(vars(os), getenv=_getenv)

    def import_(name: str, *rest: Any) -> Any:
      return own_os if name == "os" else builtins.__import__(name, *rest)

    vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_}
    super().exec_module(module)


class _SettingsFinder:
  """An import hook that gives SETTINGS_MODULE, and no other, the renaming loader."""

  def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
    if name != SETTINGS_MODULE or not (spec := PathFinder.find_spec(name, path)):
      return None
    spec.loader = _RenamingLoader(name, str(spec.origin))
    return spec


def rename_tinygrad_settings() -> None:
  """Call before tinygrad is imported. It does not import it."""
  sys.meta_path.insert(0, _SettingsFinder())
