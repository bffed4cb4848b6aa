"""Words the command that adds an extra to this very installation, whether pip, pipx, uv or install.cmd made it."""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path


def install_command(extra: str) -> str:
  """It names the extra's own packages: asked for ace-tiny, an installer may fetch whatever PyPI has under that name.

  Its double quotes suit both a POSIX shell and cmd.exe.
  """
  requirements = (line.partition(";") for line in importlib.metadata.requires("ace-tiny") or ())
  packages = " ".join(f'"{package.strip()}"' for package, _, marker in requirements if extra in marker)
  if importlib.util.find_spec("pip"):
    return f'"{sys.executable}" -m pip install {packages}'
  own_uv = Path(sys.prefix).parent.parent / "uv.exe"  # where install.cmd puts it
  uv = f'"{own_uv}"' if own_uv.is_file() else "uv"
  return f'{uv} pip install --python "{sys.executable}" {packages}'
