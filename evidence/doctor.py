"""Checks what this machine offers for playing, and says what to fix. No weights are downloaded or loaded."""

import functools
import math
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import msgspec

from ace_tiny.checkpoint import published
from ace_tiny.checkpoint.checkpoint import Checkpoint, resident_bytes
from ace_tiny.checkpoint.config import DitConfig, TextConfig, VaeConfig, default_sampling
from ace_tiny.checkpoint.locate import is_on_disk, locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.checkpoint.sa3 import locate as sa3_locate
from ace_tiny.checkpoint.sa3 import tensor_shapes as sa3_shapes
from ace_tiny.checkpoint.sa3.checkpoint import StableAudioCheckpoint
from ace_tiny.checkpoint.sa3.config import ModelConfig
from ace_tiny.checkpoint.sa3.published import model_config
from ace_tiny.checkpoint.tensor_shapes import Shapes, dit_shapes, text_shapes, vae_shapes
from ace_tiny.engine.auto_precision import MAX_RTF, best, candidates
from ace_tiny.engine.sa3 import auto_precision as sa3_precision
from ace_tiny.engine.sa3 import speed as sa3_speed
from ace_tiny.engine.speed import Workload, predicted_rtf
from ace_tiny.errors import Failure, as_flag
from ace_tiny.kernels import internals, memory
from ace_tiny.kernels.cpu.runtime import clang
from ace_tiny.kernels.devices import SIMULATED, gpu_fallback_warning, open_device, open_kernels
from ace_tiny.kernels.plain import Kernels
from ace_tiny.kernels.precision import Precision
from ace_tiny.system import machine
from ace_tiny.system.files import weights_folder
from composer.backends import sa3
from composer.backends.base import GEOMETRY
from composer.renderer.speaker import describe_speaker
from evidence.results import machine_line

SECTION = Workload(GEOMETRY.window_frames[-1], GEOMETRY.window_frames[-1] - GEOMETRY.prefix_frames - GEOMETRY.guard_frames)

CheckStatus = Literal["ok", "warning", "failed", "not run"]
CheckOutcome = tuple[CheckStatus, str]


@dataclass(frozen=True)
class Finding:
  """The result of one check."""

  name: str
  status: CheckStatus
  detail: str


@dataclass
class Doctor:
  """Runs the checks for one choice of model, precision and kernels."""

  choice: ModelChoice
  max_rtf: ClassVar[float] = MAX_RTF

  def findings(self) -> Iterator[Finding]:
    """Runs each check. One whose prerequisite has failed is not run, so that each fault is told once."""
    checks: tuple[tuple[str, Callable[[], CheckOutcome], tuple[str, ...]], ...] = (
      ("machine", lambda: ("ok", machine_line()), ()),
      ("cache", self._cache, ()),
      ("compiler", self._compiler, ("cache",)),
      ("device", self._device, ("cache",)),
      ("kernels", self._kernels, ("device",)),
      ("weights", self._weights, ("cache",)),
      ("memory", self._memory, ("kernels", "weights")),
      ("speed", self._speed, ("memory",)),
      ("audio", self._audio, ()),
    )
    broken: set[str] = set()
    for name, check, prerequisites in checks:
      lacking = sorted(broken.intersection(prerequisites))
      status: CheckStatus
      try:
        status, detail = ("not run", f"needs the {lacking[0]}") if lacking else check()
      except Failure as error:
        status, detail = "failed", " ".join(error.worded(as_flag).split())
      if status in ("failed", "not run"):
        broken.add(name)
      yield Finding(name, status, detail)

  @functools.cached_property
  def _ops(self) -> Kernels:
    return open_kernels(self.choice.precision, self.choice.kernels, self.choice.graphs)

  @functools.cached_property
  def _checkpoint(self) -> Checkpoint | None:
    return locate(self.choice) if is_on_disk(self.choice) else None

  def _cache(self) -> CheckOutcome:
    folder = weights_folder("")
    if not os.access(folder, os.W_OK):
      return "warning", f"{folder} is read-only, so nothing can be downloaded. Set ACE_TINY_CACHE to a writable folder."
    return "ok", f"{folder}, {shutil.disk_usage(folder).free / 1e9:.0f} GB free"

  def _compiler(self) -> CheckOutcome:
    try:
      answer = subprocess.run([*clang(), "--version"], capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError) as error:
      raise Failure(f"{clang()[0]} does not run: {error}. Reinstall ziglang, or name a working clang in ACE_TINY_CC.") from error
    return "ok", answer.stdout.partition("\n")[0]

  def _device(self) -> CheckOutcome:
    open_device()
    warning = gpu_fallback_warning()
    return ("warning", warning) if warning else ("ok", internals.target())

  def _kernels(self) -> CheckOutcome:
    detail = f"{self._ops.name}, in {self._ops.precision}"
    if self._ops.name == "plain" and self._ops.device == "CPU":
      return "warning", f"{detail}, which is many times slower. Try --kernels tuned, and check it with `ace-tiny gate`."
    return "ok", detail

  def _weights(self) -> CheckOutcome:
    if self._checkpoint:
      return "ok", f"{self._checkpoint.dit.folder}, fingerprint {self._checkpoint.fingerprint[:8]}"
    vae = msgspec.convert(published.VAE_CONFIG, VaeConfig)
    text = msgspec.convert(published.TEXT_CONFIG, TextConfig)
    needed_bytes = 2 * sum(map(_parameter_count, (self._published_dit(), vae_shapes(vae), text_shapes(text))))
    return _absent(self.choice.model, needed_bytes)

  def _published_config(self) -> DitConfig:
    name = f"{self.choice.model} {self.choice.dit}".lower()
    config = msgspec.convert(published.XL_TURBO_CONFIG if "xl-" in name else published.TURBO_CONFIG, DitConfig)
    return msgspec.structs.replace(config, is_turbo="turbo" in self.choice.dit.lower())

  def _published_dit(self) -> Shapes:
    return dit_shapes(self._published_config())

  def _memory(self) -> CheckOutcome:
    if self._checkpoint:
      what, needed_bytes = "The model", resident_bytes(self._checkpoint, self._ops)
    else:
      bytes_each = 1 if "int8" in self._ops.precision else 2
      what, needed_bytes = "The DiT alone", bytes_each * _parameter_count(self._published_dit(), "decoder.")
    return _fitting(what, needed_bytes)

  def _speed(self) -> CheckOutcome:
    if self._ops.name == "plain" and self._ops.device in ("CPU", *SIMULATED):
      return "not run", "needs the tuned kernels, or a GPU"
    rtfs: dict[Precision, float] = {}
    for precision in self._candidates() if self.choice.precision == "auto" else [self._ops.precision]:
      rtfs[precision] = self._rtf(open_kernels(precision, self.choice.kernels, self.choice.graphs))  # Each is autotuned apart.
      if rtfs[precision] <= self.max_rtf:
        break
    chosen = best(list(rtfs), rtfs.__getitem__, lambda _: True, self.max_rtf)
    detail = "Predicted RTF: " + ", ".join(f"{rtf:.2g} in {precision}" for precision, rtf in rtfs.items()) + "."
    if len(rtfs) > 1:
      detail += f" `play` will take {chosen}, if that passes its trial on the weights."
    if rtfs[chosen] < 1:
      return "ok", detail
    if machine.is_busy():
      detail = f"Other programs are slowing the processor. {detail}"
    cure = "Compose ahead with `ace-tiny prepare --score`, or use a GPU."
    return "warning", f"{detail} That is slower than the music. {cure} {sa3.speed_advice(self.choice)}".rstrip()

  def _candidates(self) -> list[Precision]:
    return candidates(self._ops, bool(self._checkpoint and self._checkpoint.dit.is_int8))

  def _rtf(self, ops: Kernels) -> float:
    dit = self._checkpoint.dit.config if self._checkpoint else self._published_config()
    vae = self._checkpoint.vae.config if self._checkpoint else msgspec.convert(published.VAE_CONFIG, VaeConfig)
    return predicted_rtf(ops, dit, vae, default_sampling(dit, self.choice.dit, repaint=True), SECTION, fresh=True)

  def _audio(self) -> CheckOutcome:
    try:
      return "ok", describe_speaker()
    except Failure as error:
      return "warning", error.worded(as_flag)


class StableAudioDoctor(Doctor):
  """The same checks for Stable Audio 3."""

  max_rtf = sa3_precision.MAX_RTF

  @functools.cached_property
  def _stored(self) -> StableAudioCheckpoint | None:
    return sa3_locate.locate(self.choice) if sa3_locate.is_on_disk(self.choice) else None

  @functools.cached_property
  def _config(self) -> ModelConfig:
    return self._stored.config if self._stored else msgspec.convert(model_config(sa3_locate.variant(self.choice)), ModelConfig)

  def _weights(self) -> CheckOutcome:
    if self._stored:
      return "ok", f"{self._stored.folder}, fingerprint {self._stored.fingerprint[:8]}"
    return _absent(sa3_locate.repository(self.choice), 4 * _parameter_count(sa3_shapes.model_shapes(self._config)))

  def _memory(self) -> CheckOutcome:
    if self._stored:
      return _fitting("The model", self._stored.resident_bytes(self._ops))
    bytes_each = 1 if "int8" in self._ops.precision else 2
    return _fitting("The DiT alone", bytes_each * _parameter_count(sa3_shapes.dit_shapes(self._config.dit)))

  def _candidates(self) -> list[Precision]:
    return sa3_precision.candidates(self._ops)

  def _rtf(self, ops: Kernels) -> float:
    return sa3_speed.predicted_rtf(ops, self._config, sa3.usual_workload(self._config), fresh=True)


def _absent(model: str, needed_bytes: int) -> CheckOutcome:
  detail = f"{model} is not here yet. Its first use adds {needed_bytes / 1e9:.1f} GB or more to the cache."
  if shutil.disk_usage(weights_folder("hub")).free < needed_bytes:
    raise Failure(f"{detail} Free some space, or set ACE_TINY_CACHE to a folder on another disk.")
  return "warning", detail


def _fitting(what: str, needed_bytes: int) -> CheckOutcome:
  memory.require(needed_bytes, what)
  free_bytes = memory.free_bytes()
  free = "the driver does not say how much is" if free_bytes is None else f"{free_bytes / 1e9:.1f} GB is"
  return "ok", f"{what} needs {needed_bytes / 1e9:.2f} GB, and {free} free."


def _parameter_count(shapes: Shapes, prefix: str = "") -> int:
  return sum(math.prod(shape) for name, shape in shapes.items() if name.startswith(prefix))
