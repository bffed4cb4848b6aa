"""The PyTorch reference: diffusers and PEFT on the same checkpoint, as the oracle of the gates and the base of the baselines."""

import importlib.util

from ace_tiny.errors import BadInput


def require_pytorch() -> None:
  """Raises unless the reference's packages are installed. It does not import them."""
  if missing := [name for name in ("torch", "diffusers", "transformers") if importlib.util.find_spec(name) is None]:
    raise BadInput(f"--against diffusers needs {', '.join(missing)}. Run: pip install torch diffusers transformers")
