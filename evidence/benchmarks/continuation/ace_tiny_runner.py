"""Runs the continuation benchmark in ace-tiny."""

import contextlib
import functools
import gc
import io
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import click
import numpy as np
from tinygrad import Context, Device, Tensor

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.engine.codec import vae_kernels
from ace_tiny.engine.denoiser import TOKENS_STEP, Denoiser
from ace_tiny.engine.engine import Engine
from ace_tiny.kernels import internals, memory
from ace_tiny.kernels.cpu.kernels import CpuKernels, peak_flops
from ace_tiny.models.layers import Positions
from ace_tiny.models.weights import Weights
from ace_tiny.prompt import Prompt
from ace_tiny.system.machine import peak_host_bytes
from ace_tiny.units import FRAME_RATE, Floats
from evidence.benchmarks.continuation.workload import (
  CONDITION_ROWS,
  DECODED,
  FRAMES,
  OPENING_FRAMES,
  SEED,
  TIME,
  Continuation,
  ContinuationInputs,
  block_config,
  layers_flop,
)
from evidence.benchmarks.harness import TimedRun, timed
from evidence.seeded_inputs import CONTEXT_FRAMES, WINDOW_FRAMES, normal, seeded_latents

# A line of DEBUG=2: the kernel's name, its time with the unit, and its rate.
KERNEL_LINE = re.compile(r"^\*\*\* \S+ +\d+ (.+?) +arg .* tm +([\d.]+)(us|ms|s) ?/.*\( *(\d+) ([GT])FLOPS", re.MULTILINE)
UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1, "G": 1e9, "T": 1e12}


class ContinuationRunner:
  """Times the rows of the benchmark on one engine."""

  def __init__(self, checkpoint: Checkpoint, choice: ModelChoice):
    self._engine = Engine(checkpoint, choice)
    self._ops = self._engine.ops
    self._inputs = ContinuationInputs(checkpoint)
    self._block_config = block_config(checkpoint.dit.config)

  def provenance(self) -> dict[str, str]:
    return self._engine.provenance()

  def threads(self) -> int:
    return internals.cpu_threads()

  def instructions(self) -> str | None:
    return self._ops.isa.name if isinstance(self._ops, CpuKernels) else None

  def memory(self) -> dict[str, int]:
    return {"peak_host_bytes": peak_host_bytes(), "device_bytes": memory.resident_bytes()}

  def peak_flops(self, row: str) -> float | None:
    """Of a whole continuation, the peak is that of the DiT's precision, though the VAE may have another."""
    ops = vae_kernels(self._ops) if row == "vae" else self._ops
    return peak_flops(ops) if isinstance(ops, CpuKernels) else None

  @functools.cached_property
  def _block(self) -> Denoiser:
    return Denoiser(Weights(self._engine.checkpoint.dit, self._ops) / "decoder", self._block_config)

  def warm_up(self, row: str) -> None:
    """Loads, compiles and captures, so that none of it is timed."""
    if row == "continuation":
      self._engine.warm((OPENING_FRAMES, FRAMES), CONDITION_ROWS)  # As a worker does before it is ready.
    else:
      run = self._work(row)
      with self._ops.warmup():
        run()

  def run(self, row: str) -> TimedRun:
    return timed(self._work(row))

  def _work(self, row: str) -> Callable[[], Floats | Continuation]:
    inputs = self._inputs
    if row == "vae":
      return lambda: self._decode(inputs.window, range(CONTEXT_FRAMES, WINDOW_FRAMES - CONTEXT_FRAMES))
    if row == "continuation":
      return self._continuation
    denoiser = self._block if row == "block" else self._engine.denoiser
    return lambda: denoiser.velocity(inputs.noise, inputs.context, inputs.condition, TIME)

  def _continuation(self) -> Continuation:
    latents = self._engine.compose(self._inputs.condition, FRAMES, SEED, source=self._inputs.source)
    return Continuation(latents, self._decode(latents, DECODED))

  def _decode(self, latents: Floats, frames: range) -> Floats:
    return np.concatenate(list(self._engine.decode(latents, frames.start, frames.stop)))

  def time_condition(self, caption: str) -> float:
    return timed(lambda: self._engine.condition(Prompt(caption), "repaint", FRAMES / FRAME_RATE)).seconds

  def time_length(self, frames: int, repeats: int, budget_s: float) -> dict[str, Any]:
    """Times the block's layers alone on this many frames, and measures the memory that they and a decode of as many add."""
    run = self.captured_layers(frames)
    gc.collect()  # Or what an earlier length left could be freed between two of the readings below.
    window_bytes = self._decode_peak_bytes(WINDOW_FRAMES)
    growth_bytes = self._decode_peak_bytes(frames) - window_bytes
    before_bytes = memory.resident_bytes()
    with self._ops.warmup():
      run()

    times: list[float] = []
    while len(times) < repeats and sum(times) + max(times, default=0) <= budget_s:
      times.append(timed(run).seconds)
    return {
      "seconds": min(times),
      "flop": layers_flop(self._block_config, frames),
      "scratch_bytes": memory.resident_bytes() - before_bytes,
      "vae_growth_bytes": growth_bytes,
    }

  def captured_layers(self, frames: int) -> Callable[[], None]:
    """A function that runs the block's layers on seeded input, and waits for the device."""
    ops, config, dit = self._ops, self._block_config, self._block.dit
    tokens = -(-frames // config.patch_size)
    rows = ops.bucket(tokens, TOKENS_STEP)
    cross_kvs = dit.project_kv(ops.floats(self._inputs.condition))
    time = dit.time(TIME, TIME)
    positions = Positions.of(ops, config, rows, tokens)
    condition_rows = ops.tensor(np.array([CONDITION_ROWS], np.int32))
    hidden = ops.floats(normal(0, rows, config.hidden_size))

    @ops.capture
    def layers(h: Tensor) -> Tensor:
      for layer, cross_kv in zip(dit.layers, cross_kvs, strict=True):
        h = layer(h, time, positions, cross_kv, condition_rows).realize()
      return h

    def run() -> None:
      layers(hidden)
      Device.default.synchronize()

    return run

  def _decode_peak_bytes(self, frames: int) -> int:
    """The most that the device holds between blocks."""
    with self._ops.warmup():
      return max(memory.resident_bytes() for _ in self._engine.decode(seeded_latents(frames)))

  def profile(self, row: str) -> list[dict[str, Any]]:
    """Each kernel's time, launched on its own and waited for. The slowest come first."""
    run = self._work(row)
    printed = io.StringIO()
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
