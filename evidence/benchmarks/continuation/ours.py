"""ace-tiny's side of the benchmark."""

import contextlib
import functools
import gc
import io
import re
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import click
import numpy as np
from tinygrad import Context, Device, Tensor

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.choice import ModelChoice
from ace_tiny.engine.denoiser import TOKENS_STEP, Denoiser
from ace_tiny.engine.engine import Engine
from ace_tiny.kernels import internals, memory
from ace_tiny.kernels.cpu.kernels import CpuKernels
from ace_tiny.kernels.cpu.peak import peak_flops
from ace_tiny.models.layers import Positions
from ace_tiny.models.weights import Weights
from ace_tiny.prompt import Prompt
from ace_tiny.units import FRAME_RATE, Floats
from evidence import seeded_inputs
from evidence.benchmarks.continuation import workload
from evidence.benchmarks.continuation.workload import CONDITION_ROWS, DECODED, FRAMES, TIME
from evidence.seeded_inputs import CONTEXT_FRAMES, WINDOW_FRAMES

# A line of DEBUG=2: the kernel's name, its time with the unit, and its rate.
KERNEL_LINE = re.compile(r"^\*\*\* \S+ +\d+ (.+?) +arg .* tm +([\d.]+)(us|ms|s) ?/.*\( *(\d+) ([GT])FLOPS", re.MULTILINE)
UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1, "G": 1e9, "T": 1e12}


class ContinuationRunner:
  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice):
    self._engine, self._work = Engine(checkpoint, choice), workload.Work(checkpoint)
    self._ops, self._block_config = self._engine.ops, workload.block_config(checkpoint.dit.config)

  def provenance(self) -> dict[str, str]:
    return self._engine.provenance()

  def threads(self) -> int:
    return internals.cpu_threads()

  def instructions(self) -> str | None:
    return self._ops.isa.name if isinstance(self._ops, CpuKernels) else None

  def warm(self) -> None:
    """What a worker does before it says that it is ready."""
    self._engine.warm((workload.OPENING_FRAMES, FRAMES), CONDITION_ROWS)

  def memory(self) -> dict[str, int]:
    return {"peak_host_bytes": memory.peak_host_bytes(), "device_bytes": memory.resident_bytes()}

  def peak_flops(self, row: str) -> float | None:
    """Of a whole continuation, the peak is that of the DiT's precision, though the VAE may have another."""
    ops = self._ops.at_16_bits() if row == "vae" and "int8" in self._ops.precision else self._ops
    return peak_flops(ops) if isinstance(ops, CpuKernels) else None

  @functools.cached_property
  def _block(self) -> Denoiser:
    return Denoiser(Weights(self._engine.checkpoint.dit, self._ops) / "decoder", self._block_config)

  def rehearse(self, row: str) -> None:
    """Load, compile and capture, so that none of it is timed."""
    if row == "continuation":
      return self.warm()
    run = self._row(row)
    with self._ops.rehearsal():
      run()
    return None

  def run(self, row: str) -> tuple[float, Floats]:
    run, start = self._row(row), time.perf_counter()
    output = run()
    return time.perf_counter() - start, output

  def _row(self, row: str) -> Callable[[], Floats]:
    engine, w = self._engine, self._work
    if row == "vae":
      return lambda: np.concatenate(list(engine.decode(w.window, CONTEXT_FRAMES, WINDOW_FRAMES - CONTEXT_FRAMES)))
    if row == "continuation":
      return lambda: np.concatenate(
        list(engine.decode(engine.compose(w.condition, FRAMES, workload.SEED, source=w.source), DECODED.start, DECODED.stop))
      )
    denoiser = self._block if row == "block" else engine.denoiser
    return lambda: denoiser.velocity(w.noise, w.context, w.condition, TIME)

  def prepare(self, caption: str) -> float:
    start = time.perf_counter()
    self._engine.condition(Prompt(caption), "repaint", FRAMES / FRAME_RATE)
    return time.perf_counter() - start

  def length(self, frames: int, repeats: int, budget_s: float) -> dict[str, Any]:
    """The block's layers alone on this many frames, and the memory that they and a decode of as many frames add."""
    ops, config, dit = self._ops, self._block_config, self._block.dit
    tokens = -(-frames // config.patch_size)
    rows = ops.bucket(tokens, TOKENS_STEP)
    remembered, modulation = dit.remember(ops.floats(self._work.condition)), dit.time(TIME, TIME)
    positions, length = Positions.of(ops, config, rows, tokens), ops.tensor(np.array([CONDITION_ROWS], np.int32))

    def layers(h: Tensor) -> Tensor:
      for layer, keys_and_values in zip(dit.layers, remembered, strict=True):
        h = layer(h, modulation, positions, keys_and_values, length).realize()
      return h

    run, h = ops.capture(layers), ops.floats(seeded_inputs.normal(0, rows, config.hidden_size))
    times: list[float] = []
    gc.collect()  # Or what an earlier length left could be freed between two of the readings below.
    decode_before = self._rehearse_decode(WINDOW_FRAMES)
    decode_growth = self._rehearse_decode(frames) - decode_before
    before = memory.resident_bytes()
    with ops.rehearsal():
      run(h)
    while len(times) < repeats and sum(times) + max(times, default=0) <= budget_s:
      Device.default.synchronize()
      start = time.perf_counter()
      run(h)
      Device.default.synchronize()
      times.append(time.perf_counter() - start)
    return {
      "seconds": min(times),
      "flop": workload.layers_flop(config, frames),
      "scratch_bytes": memory.resident_bytes() - before,
      "vae_growth_bytes": decode_growth,
    }

  def _rehearse_decode(self, frames: int) -> int:
    """The most that the device holds between blocks."""
    with self._ops.rehearsal():
      return max(memory.resident_bytes() for _ in self._engine.decode(seeded_inputs.latents(frames)))

  def profile(self, row: str) -> list[dict[str, Any]]:
    """Each kernel's time, launched on its own and waited for. The slowest come first."""
    run, printed = self._row(row), io.StringIO()
    with Context(DEBUG=2, JIT=0), contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
      run()
    launches = defaultdict(list)
    for name, duration, unit, rate, prefix in KERNEL_LINE.findall(click.unstyle(printed.getvalue())):
      launches[name].append((float(duration) * UNITS[unit], float(rate) * UNITS[prefix]))
    kernels = [
      {
        "kernel": name,
        "launches": len(runs),
        "seconds": sum(s for s, _ in runs),
        "flop": round(sum(s * rate for s, rate in runs)),
      }
      for name, runs in launches.items()
    ]
    return sorted(kernels, key=lambda kernel: -kernel["seconds"])
