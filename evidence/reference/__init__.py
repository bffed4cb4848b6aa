"""The PyTorch reference: diffusers, PEFT and stable-audio-3 on the same checkpoint, as the gates' oracles and the baselines."""

import importlib.util

from ace_tiny.errors import BadInput
from ace_tiny.system.packages import install_command


def require_pytorch() -> None:
  """Raises unless the reference's packages are installed. It does not import them."""
  if missing := [name for name in ("torch", "diffusers", "transformers") if importlib.util.find_spec(name) is None]:
    raise BadInput(f"--against diffusers needs {', '.join(missing)}. Run: {install_command('reference')}")


def require_stable_audio() -> None:
  """Raises unless Stability's own package is installed. It does not import it."""
  if importlib.util.find_spec("stable_audio_3") is None:
    raise BadInput("The reference for Stable Audio 3 is Stability's package stable-audio-3. Install it as its README says.")
