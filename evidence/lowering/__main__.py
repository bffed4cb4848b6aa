"""Counts the kernels, FLOP and traffic of a continuation on a GPU that is not here, by compiling for tinygrad's NULL device.

With the tuned kernels on AMD's RDNA or NVIDIA it counts their instructions too, and exits with 1 if a count is past its limit.

Usage: DEV=NULL:CUDA:sm_90 python -m evidence.lowering [--kernels tuned] [--record results]
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
from tinygrad import Context

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import SEEDED, ModelChoice
from ace_tiny.cli.options import model_options, print_json
from ace_tiny.engine.engine import Engine
from ace_tiny.kernels import internals, memory
from ace_tiny.kernels.plain import Kernels
from ace_tiny.prompt import Prompt
from ace_tiny.system.machine import peak_host_bytes
from composer.backends.ace import AceBackend
from composer.backends.base import GEOMETRY
from composer.protocol.worker import Compose
from evidence import results
from evidence.lowering import (
  MAX_ATTENTION_REGISTERS,
  MAX_CONTINUATION_KERNELS,
  MAX_INT8_INSTRUCTIONS,
  MAX_STEP_KERNELS,
  instruction_counts,
)


def count(engine: Engine) -> dict[str, Any]:
  """The first continuation compiles and captures. The second is the one that is counted."""
  backend = AceBackend(engine)
  started = time.process_time()
  request = Compose(
    serial=1,
    prompt=Prompt("warm synthwave"),
    seed=1,
    window_frames=GEOMETRY.window_frames[-1],
    guard_frames=GEOMETRY.guard_frames,
    prefix=np.zeros((GEOMETRY.prefix_frames, GEOMETRY.state_width), np.float32),
  )
  backend.compose(request, lambda _: None)
  ready_s = time.process_time() - started

  with internals.watch_launches() as submissions:
    backend.compose(request, lambda _: None)
  kernels = [kernel for submission in submissions for kernel in submission]
  flop = sum(kernel.flop for kernel in kernels)
  step = max(submissions, key=len)
  return {
    "provenance": engine.provenance(),
    "submissions": len(submissions),
    "kernels": len(kernels),
    "distinct_kernels": len({kernel.source for kernel in kernels}),
    "kernels_in_a_step": len(step),
    "buffer_bytes": _buffer_bytes(kernels),
    "buffer_bytes_in_a_step": _buffer_bytes(step),
    "tensor_core_kernels": sum(kernel.tensor_cores for kernel in kernels),
    "tflop": flop / 1e12,
    "tensor_core_share": sum(kernel.flop for kernel in kernels if kernel.tensor_cores) / flop,
    "resident_bytes": memory.resident_bytes(),
    "host_bytes": memory.host_bytes(),
    "peak_host_bytes": peak_host_bytes(),
    "first_continuation_cpu_s": ready_s,
  }


def _buffer_bytes(kernels: list[internals.KernelLaunch]) -> dict[str, int]:
  """The traffic of kernels that read or write each of their arguments once."""
  return {
    "tensor_core_kernels": sum(kernel.buffer_bytes for kernel in kernels if kernel.tensor_cores),
    "other_kernels": sum(kernel.buffer_bytes for kernel in kernels if not kernel.tensor_cores),
  }


def with_instructions(report: dict[str, Any], ops: Kernels) -> dict[str, Any]:
  """The report, with the counts of each kernel's machine code and whether all counts are within their limits."""
  sources = {name: internals.launches_of(run())[-1].source for name, run in instruction_counts.workloads(ops).items()}
  counts = {name: instruction_counts.counts_of(source) for name, source in sources.items()}
  int8 = counts["swiglu int8"]
  within = {
    "kernels_in_a_step": report["kernels_in_a_step"] <= MAX_STEP_KERNELS,
    "kernels": report["kernels"] <= MAX_CONTINUATION_KERNELS,
    "no_spills": not any(each.spills for each in counts.values()),
    "attention_registers": all(each.registers <= MAX_ATTENTION_REGISTERS for name, each in counts.items() if "attention" in name),
    "int8_instructions": 64 * int8.other_vector < MAX_INT8_INSTRUCTIONS * int8.tensor_core,
  }
  code = {name: vars(each) for name, each in counts.items()}
  return report | {"code": code, "within_limits": within, "passed": all(within.values())}


@click.command()
@model_options(SEEDED)
@click.option("--record", type=click.Path(file_okay=False, path_type=Path), help="Keep the report in this folder.")
def main(choice: ModelChoice, record: Path | None) -> None:
  engine = Engine(locate(choice), choice)
  if engine.ops.device != "NULL":
    raise click.UsageError("Name a GPU to simulate, as in DEV=NULL:CUDA:sm_90 or DEV=NULL:AMDLLVM:gfx1200.")
  # The NULL device computes only zeros, which must not reach the user's cache of conditions.
  with tempfile.TemporaryDirectory() as scratch, Context(NULL_ALLOW_COPYOUT=1):
    os.environ["ACE_TINY_CACHE"] = scratch
    report = count(engine)
  if engine.ops.name == "tuned" and instruction_counts.can_count():
    report = with_instructions(report, engine.ops)
  if record:
    command = ["env", f"DEV={os.environ['DEV']}", "python", "-m", "evidence.lowering", *sys.argv[1:]]
    results.record(record, f"lowering {engine.ops.name}", command, report)
  print_json(report)
  sys.exit(0 if report.get("passed", True) else 1)


if __name__ == "__main__":
  main()
