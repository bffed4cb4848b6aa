"""The ACE-Step 1.5 music model in native tinygrad."""

import pkgutil
from typing import TYPE_CHECKING

from ace_tiny.errors import BadInput, Failure
from ace_tiny.system.tinygrad_settings import rename_tinygrad_settings

if TYPE_CHECKING:
  from ace_tiny.api import Model
  from ace_tiny.checkpoint.quantizer import quantize
  from ace_tiny.pipeline.track import Track
  from ace_tiny.progress import Cancelled
  from ace_tiny.request import Request
  from ace_tiny.storage import clear_caches, download_models, list_models, remove_models

__version__ = "0.1.0"
__all__ = ["BadInput", "Cancelled", "Failure", "Model", "Request", "Track", "__version__"]
__all__ += ["clear_caches", "download_models", "list_models", "quantize", "remove_models"]

rename_tinygrad_settings()

_LAZY_MODULES = {"Cancelled": "progress", "Model": "api", "Request": "request", "Track": "pipeline.track"}
_LAZY_MODULES |= dict.fromkeys(("clear_caches", "download_models", "list_models", "remove_models"), "storage")
_LAZY_MODULES |= {"quantize": "checkpoint.quantizer"}

if not TYPE_CHECKING:  # A checker would take this to mean that any name exists.

  def __getattr__(name: str) -> object:
    """Import the heavy names on first use, because every command and process imports this package."""
    if name not in _LAZY_MODULES:
      raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_LAZY_MODULES[name]}:{name}")
