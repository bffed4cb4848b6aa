"""Writing checkpoints that are larger than memory, whole or not at all."""

import contextlib
import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from ace_tiny.checkpoint.store import TYPES
from ace_tiny.kernels.rounding import Array

Plan = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's type and shape, in the order of the file


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
  """Yield a scratch folder, which becomes `folder` only if the block succeeds."""
  scratch = folder.with_name(f".{folder.name}.partial")
  shutil.rmtree(scratch, ignore_errors=True)  # left by a run that was killed
  scratch.mkdir()
  try:
    yield scratch
    scratch.rename(folder)
  finally:
    shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def writing_bar(label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
  console = Console(stderr=True)
  with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
    task = progress.add_task(escape(label), total=total_bytes)
    yield lambda count: progress.advance(task, count)


def write_tensors(path: Path, plan: Plan, values: Iterable[Array], metadata: dict[str, str]) -> None:
  """Write safetensors from a stream of values in the order of `plan`. The library's writer wants them all in memory."""
  header: dict[str, object] = {"__metadata__": metadata}
  end = 0
  for name, (dtype, shape) in plan.items():
    start, end = end, end + TYPES[dtype].itemsize * math.prod(shape)
    header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
  encoded = json.dumps(header).encode()
  encoded += b" " * (-len(encoded) % 8)
  with path.open("wb") as file, writing_bar("Writing weights", end) as advance:
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for block in values:
      advance(file.write(block.tobytes()))
