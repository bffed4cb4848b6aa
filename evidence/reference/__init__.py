"""diffusers on the same checkpoint: the oracle of the gates and the rival of the benchmark. Only this package imports torch."""

import importlib.util

from ace_tiny.errors import BadInput


def require_peer() -> None:
  if missing := [name for name in ("torch", "diffusers", "transformers") if importlib.util.find_spec(name) is None]:
    raise BadInput(f"--against diffusers needs {', '.join(missing)}. Run: pip install torch diffusers transformers")
