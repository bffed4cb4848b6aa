"""Runs the continuation benchmark in diffusers, in whichever setting proves fastest on this machine."""

import functools
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.errors import Failure
from ace_tiny.system.machine import peak_host_bytes
from ace_tiny.units import FRAME_SAMPLES, Floats
from evidence.benchmarks.continuation.workload import (
  CPU_SETTINGS,
  DECODED,
  FRAMES,
  GPU_SETTINGS,
  TIME,
  Continuation,
  ContinuationInputs,
  block_config,
)
from evidence.benchmarks.harness import TimedRun, time_settings, timed
from evidence.reference.diffusers_model import DiffusersModel
from evidence.seeded_inputs import CONTEXT_FRAMES, WINDOW_FRAMES

TRIAL_FRAMES = 20  # that the VAE decodes on a CPU, to choose its setting


class TunedDiffusersModel(DiffusersModel):
  """The reference model in one setting: a type, and perhaps packed weights or compilation."""

  def __init__(self, checkpoint: Checkpoint, device: str, setting: str, layers: int | None = None):
    dtype, _, self._optimization = setting.partition("-")
    super().__init__(checkpoint, torch.bfloat16 if dtype == "bf16" else torch.float32, device)
    self.config["num_hidden_layers"] = layers or self.config["num_hidden_layers"]

  @functools.cached_property
  def dit(self) -> Any:
    dit = super().dit
    for module in dit.layers.modules() if self._optimization == "packed" else ():
      if isinstance(module, torch.nn.Linear):
        packed = torch.ops.mkldnn._reorder_linear_weight(module.weight, FRAMES // 2)
        module.forward = functools.partial(_packed_linear, packed)
        module.weight = None
    return torch.compile(dit, mode="reduce-overhead", dynamic=False) if self._optimization == "compiled" else dit

  @functools.cached_property
  def vae(self) -> Any:
    vae = super().vae
    del vae.encoder
    if self._optimization == "compiled":
      vae.decoder.compile(dynamic=False)
    return vae


def _packed_linear(weight: Any, x: Any) -> Any:
  """The call that TorchInductor makes for frozen weights. The layers' matrices have no biases."""
  return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class DiffusersBaseline:
  """Times diffusers. The DiT and the VAE each get their own best setting, unless one is named."""

  def __init__(self, checkpoint: Checkpoint, device: str, threads: int, setting: str | None):
    if device != "cpu" and getattr(torch.accelerator.current_accelerator(check_available=True), "type", None) != device:
      raise Failure(f"This PyTorch has no {device} device, so it is no fair baseline. Install a build for it, or set DEV=CPU.")
    torch.set_num_threads(threads)
    self._inputs = ContinuationInputs(checkpoint)
    self._model = functools.partial(TunedDiffusersModel, checkpoint, device)
    self._on_cpu = device == "cpu"
    block_layers = block_config(checkpoint.dit.config).num_hidden_layers

    settings = [setting] if setting else CPU_SETTINGS if self._on_cpu else GPU_SETTINGS
    vae_settings = dict.fromkeys(name.removesuffix("-packed") for name in settings)
    window = self._inputs.window[: TRIAL_FRAMES if self._on_cpu else None]
    self._trials = {
      "dit": time_settings(settings, lambda name: functools.partial(self._velocity, self._model(name, block_layers))),
      "vae": time_settings(vae_settings, lambda name: functools.partial(self._model(name).decode, window)),
    }
    self._best = {network: min(times, key=times.__getitem__) for network, times in self._trials.items()}

    self._dit = self._model(self._best["dit"])
    self._vae = self._model(self._best["vae"])
    self._block = functools.lru_cache(1)(lambda name: self._model(name, block_layers))
    self._warmed: set[str] = set()

  def describe(self) -> dict[str, Any]:
    versions = {name: version(name) for name in ("diffusers", "torch")}
    versions["cpu_instructions"] = torch.backends.cpu.get_cpu_capability()
    return versions | {"threads": torch.get_num_threads(), "trial_seconds": self._trials, "peak_host_bytes": peak_host_bytes()}

  def setting(self, row: str, precision: str) -> str:
    """The setting in which a row runs. On the block, ace-tiny's FP32 meets the fastest FP32."""
    trials = self._trials["dit"]
    if row == "block" and (alike := [name for name in trials if name.startswith("fp32") and precision == "fp32"]):
      return min(alike, key=trials.__getitem__)
    if row == "continuation":
      return f"DiT {self._best['dit']}, VAE {self._best['vae']}"
    return self._best["vae" if row == "vae" else "dit"]

  def warm_up(self, row: str, precision: str) -> None:
    """First calls load, choose kernels and fault memory in. On a CPU a continuation's parts stand in for it."""
    for part in ("dit", "vae") if row == "continuation" and self._on_cpu else (row,):
      if part == "block" or part not in self._warmed:
        self._warmed.add(part)
        for _ in range(1 if self._on_cpu else 3):  # CUDA graphs are recorded only after a first run.
          self.run(part, precision)

  def run(self, row: str, precision: str) -> TimedRun:
    if row == "vae":
      return timed(lambda: self._decode(self._inputs.window, np.arange(CONTEXT_FRAMES, WINDOW_FRAMES - CONTEXT_FRAMES)))
    if row == "continuation":
      return timed(self._continuation)
    return timed(lambda: self._velocity(self._dit if row == "dit" else self._block(self.setting(row, precision))))

  def _continuation(self) -> Continuation:
    """Only the new frames are decoded: at once on a GPU, and on a CPU in windows like ace-tiny's, or it would need 3 GB more."""
    inputs = self._inputs
    latents = self._dit.sample(inputs.noise, inputs.context, inputs.condition, inputs.source)
    blocks = [self._decode(latents, frames) for frames in np.array_split(DECODED, 4 if self._on_cpu else 1)]
    return Continuation(latents, np.concatenate(blocks))

  def _velocity(self, model: DiffusersModel) -> Floats:
    return model.velocity(self._inputs.noise, self._inputs.context, self._inputs.condition, TIME, TIME)

  def _decode(self, latents: Floats, frames: Any) -> Floats:
    margin = CONTEXT_FRAMES * FRAME_SAMPLES
    return self._vae.decode(latents[frames[0] - CONTEXT_FRAMES : frames[-1] + 1 + CONTEXT_FRAMES])[margin:-margin]
