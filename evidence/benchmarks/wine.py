"""Times the tuned CPU kernels in Windows' Python under Wine against this one, in turns. `tools/wine speed` runs it.

Each side is a process that answers a line with one timing. The work is a DiT layer and a block of the decoder, at full size.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec
import numpy as np

from ace_tiny.checkpoint import published
from ace_tiny.checkpoint.config import DitConfig, VaeConfig
from ace_tiny.engine import speed
from ace_tiny.errors import Failure
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.kernels.precision import PRECISIONS, Precision
from evidence.results import REPOSITORY, Report, measuring_command

ROWS: tuple[tuple[str, Precision], ...] = (("dit", "fp32"), ("dit", "bf16"), ("dit", "int8"), ("vae", "fp32"), ("vae", "bf16"))
MAX_SLOWDOWN = 1.1
FRAMES = 1200  # a window of `play`
SERVE = "from evidence.benchmarks.wine import serve; serve()"


@functools.cache
def _work(network: str, precision: Precision) -> Callable[[], Any]:
  ops = open_kernels(precision, "tuned")
  if network == "dit":
    layer, x = speed.dit_layer(ops, msgspec.convert(published.TURBO_CONFIG, DitConfig), FRAMES)
  else:
    layer, x = speed.decoder_block(ops, msgspec.convert(published.VAE_CONFIG, VaeConfig))
  captured = ops.capture(lambda x: layer(x).contiguous().realize())
  return lambda: captured(x)


def serve() -> None:
  for line in sys.stdin:
    run = _work(*line.split())
    began_s = time.perf_counter()
    result = run()
    seconds = time.perf_counter() - began_s
    print(json.dumps([seconds, result[-1].numpy().tolist()]), flush=True)


def _ask(side: "subprocess.Popen[bytes]", row: tuple[str, str]) -> tuple[float, list[float]]:
  """The seconds of one run, and the last row of its result."""
  assert side.stdin and side.stdout
  side.stdin.write(f"{' '.join(row)}\n".encode())
  if not (line := side.stdout.readline()):
    raise Failure(f"One side ended: {side.stderr and side.stderr.read().decode(errors='replace')[-2000:]}")
  return msgspec.json.decode(line, type=tuple[float, list[float]])


@click.option("--repeats", type=click.IntRange(1), default=20, help="Turns of each side, of which the fastest counts.")
@click.argument("windows_python", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@measuring_command("evidence.benchmarks.wine")
def main(windows_python: Path, repeats: int) -> tuple[str, Report]:
  """Time the tuned kernels under Wine against Linux."""
  rows, passed = [], True
  with contextlib.ExitStack() as stack:
    sides = [
      stack.enter_context(
        subprocess.Popen(
          [*python, "-c", SERVE],
          cwd=REPOSITORY,
          env=os.environ | {"DEV": "CPU"},
          bufsize=0,
          stdin=subprocess.PIPE,
          stdout=subprocess.PIPE,
          stderr=subprocess.PIPE,
        )
      )
      for python in ([sys.executable], ["wine", str(windows_python)])
    ]
    for row in ROWS:
      linux, wine = zip(*([_ask(side, row) for side in sides] for _ in range(2 + repeats)), strict=True)  # Two capture.
      (linux_s, want), (wine_s, got) = min(linux), min(wine)
      error = float(np.linalg.norm(np.subtract(got, want)) / np.linalg.norm(want))
      passed &= wine_s <= MAX_SLOWDOWN * linux_s and error <= PRECISIONS[row[1]].max_error
      times = {"linux_s": linux_s, "wine_s": wine_s, "slowdown": wine_s / linux_s}
      rows.append({"network": row[0], "precision": row[1], **times, "rel_rmse": error})
  wine_version = subprocess.run(["wine", "--version"], capture_output=True, text=True, check=True).stdout.split()[0]
  return "wine-speed", {"passed": passed, "wine": wine_version, "repeats": repeats, "rows": rows}


if __name__ == "__main__":
  main()
