"""Checks the tuned kernels on first use: on each device they must match the plain kernels and run faster.

Kernels that pass then time their variants, if they have any.
"""

import functools
import hashlib
import logging
import timeit
from collections.abc import Callable
from pathlib import Path

import filelock
import msgspec
import numpy as np
from tinygrad import Device, Tensor

from ace_tiny.kernels import crash_guard, internals
from ace_tiny.kernels.convolution import Conv1d, Upsample
from ace_tiny.kernels.plain import Heads, Kernels, Snake
from ace_tiny.kernels.precision import PRECISIONS
from ace_tiny.system import machine
from ace_tiny.system.cache import cached
from ace_tiny.system.files import cache_folder
from ace_tiny.system.usb_cards import DeviceHung, DeviceLost

log = logging.getLogger(__name__)

PASSED = "passed"
BROKEN = b"broken"  # in place of the variants, if timing them failed


def verdict(tuned: Kernels) -> str:
  """PASSED, or why the tuned kernels are not used. Kernels that pass are set to their fastest variants.

  Both are cached for this device, precision and version of the kernels.
  """
  rank = "-first" if tuned.fallback() else ""  # Their fallback has a verdict of its own.
  path = cache_folder("verdicts") / f"{tuned.device}-{tuned.precision}{rank}-{version()}"
  record = path.with_suffix(".trial")

  def check() -> bytes:
    log.info("Checking the tuned kernels on this %s, once.", tuned.device)
    with crash_guard.recording(record):
      return _compare(tuned).encode()

  with filelock.FileLock(path.with_suffix(".lock")):
    result = crash_guard.objection(record) or cached(path, check).decode()
    if result == PASSED:
      tuned.use_variants(_fastest_variants(tuned, path.with_suffix(".variants")))
  return result


def _fastest_variants(tuned: Kernels, path: Path) -> dict[str, str]:
  """If one of them kills the process, or breaks or hangs the device, later runs keep to the default, which has passed."""
  record = path.with_suffix(".variants-trial")

  def timed() -> bytes:
    try:
      with crash_guard.recording(record):
        variants = tuned.time_variants()
    except Exception as error:  # After a kernel's fault a driver refuses all further work, so this process may yet fail.
      if isinstance(error, DeviceLost) and not isinstance(error, DeviceHung):
        raise
      log.warning("The kernels keep their default tiles, because timing the others failed (%.200r).", error)
      return BROKEN
    internals.release_spare_buffers()
    if variants:
      log.info("The fastest variants on this %s, which are kept in %s: %s", tuned.device, path, variants)
    return msgspec.json.encode(variants)

  entry = BROKEN if crash_guard.objection(record) else cached(path, timed)
  return {} if entry == BROKEN else msgspec.json.decode(entry, type=dict[str, str])


@functools.cache
def version() -> str:
  """A cache key that changes with the device and with the source of the kernels."""
  return hashlib.sha256(f"{internals.target()} {machine.processor_key()} {source_digest()}".encode()).hexdigest()[:12]


def source_digest() -> str:
  sources = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".c", ".h"))
  return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _compare(tuned: Kernels) -> str:
  want, plain_s = _measure(Kernels(tuned.precision, tuned.graphs))
  try:
    got, tuned_s = _measure(tuned)
  except DeviceLost as error:  # A link that drops says nothing about the kernels, and a hang may be the graphs' doing.
    if tuned.graphs or not isinstance(error, DeviceHung):
      raise
    return "they hung the card, even without graphs"
  except Exception as error:  # Whatever a compiler or driver raises, the plain path still works.
    return f"they failed to run ({error!r:.200})"
  error_rms = float(np.linalg.norm(got - want) / np.linalg.norm(want))
  if not error_rms <= PRECISIONS[tuned.precision].max_error:
    return f"they differ from the plain kernels by {error_rms:.1e}"
  return PASSED if tuned_s < plain_s else f"they took {tuned_s / plain_s:.1f} times as long as the plain kernels"


def _measure(ops: Kernels) -> tuple[np.ndarray, float]:
  """The workload's result, and its best time in seconds."""
  run = ops.capture(_workload(ops))
  result = run().numpy()

  def run_and_wait() -> None:
    run().realize()
    Device.default.synchronize()

  return result, min(timeit.repeat(run_and_wait, number=1, repeat=3))


def _workload(ops: Kernels) -> Callable[[], Tensor]:
  """Every kernel once, at a ragged length. On a GPU it is larger, or launching would take longer than computing."""
  rows, width, size = (250, 256, 128) if ops.device == "CPU" else (500, 2048, 128)
  rng = np.random.default_rng(0)

  def normal(*shape: int, fan_in: int = 1) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * np.float32(fan_in**-0.5)

  x, rope, gain, head_gain = (ops.floats(normal(*shape)) for shape in [(rows, width), (rows, size), (width,), (size,)])
  gated = ops.matrix(normal(2 * width, width, fan_in=width), swiglu=True)
  joined = ops.matrix(normal(width, width, fan_in=width))
  conv = Conv1d(ops, normal(width, width, 3, fan_in=3 * width), normal(width), dilation=3)
  upsample = Upsample(ops, normal(width, width // 2, 4, fan_in=2 * width), normal(width // 2))
  narrow = Conv1d(ops, normal(size, width // 2, 7, fan_in=4 * width), None, dilation=9)  # A GPU fuses Snake only into these.
  snake = Snake(ops.floats(normal(width, fan_in=16)), ops.floats(normal(width)))
  length = ops.tensor(np.array([rows - 7], np.int32))
  # A GPU has another kernel for a residual unit, and one of twice the threads for a unit of twice the width.
  units = [
    (Conv1d(ops, normal(n, n, 7, fan_in=7 * n), normal(n), dilation=3), Conv1d(ops, normal(n, n, 1, fan_in=n), normal(n)))
    for n in (() if ops.device == "CPU" else (size, 2 * size))
  ]

  def snake_of(channels: int) -> Snake:
    return Snake(snake.frequency[:channels], snake.amplitude[:channels])

  def run() -> Tensor:
    h = ops.swiglu(ops.narrow_rms_norm(x, gain, 1e-6, gain), gated).float()
    [q] = ops.split_heads(h, [Heads(width // size, head_gain, rotated=True)], size, 1e-6, rope)
    k, _ = ops.split_heads(x, [Heads(width // size // 2)] * 2, size, 1e-6)
    h = ops.linear(ops.attention(q, k, k, length, 128, 128), joined, gate=gain, residual=h)
    h = upsample(conv(h, snake, residual=x), snake).contiguous()
    h = narrow(h, snake_of(width // 2)).contiguous()
    for first, second in units:
      channels = first.matrix.inputs
      h = first.then(second, h.reshape(-1, channels), (snake_of(channels), snake_of(channels))).contiguous()
    return h

  return run
