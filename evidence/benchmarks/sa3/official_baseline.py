"""Runs the Stable Audio 3 benchmark in Stability's code, in whichever setting proves fastest on this machine.

It is spared what its own `generate` would add: it is given latents, so it encodes nothing, and it decodes only the new frames.
"""

import copy
import functools
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from ace_tiny.checkpoint.sa3.checkpoint import StableAudioCheckpoint
from ace_tiny.units import Floats
from evidence.benchmarks.continuation.workload import Continuation
from evidence.benchmarks.harness import TimedRun, time_settings, timed
from evidence.benchmarks.sa3.workload import DURATION_S, SectionInputs
from evidence.reference.stable_audio_model import OfficialModel

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SETTINGS = {"cpu": ("fp32", "fp32-packed", "bf16", "bf16-packed"), "cuda": ("fp16", "bf16", "fp16-compiled"), "mps": ("fp16",)}
TRIAL_LAYERS = 2
DECODED_FRAMES = 64  # at a time on a CPU, whose caches hold no more


class OfficialBaseline:
  """Times the official model. The DiT and the decoder each get their own best setting."""

  def __init__(self, checkpoint: StableAudioCheckpoint, device: str, threads: int):
    torch.set_num_threads(threads)
    self._official = OfficialModel(checkpoint, device, with_text=False)
    self._config, self._device = checkpoint.config, device
    self._inputs = inputs = SectionInputs(checkpoint.config)
    self._noises = [inputs.noise.draw(inputs.frames, draw) for draw in range(checkpoint.config.sampling.steps + 1)]
    self._block_frames = DECODED_FRAMES if device == "cpu" else len(inputs.decoded)
    self._trials: dict[str, dict[str, float]] = {}

  def describe(self) -> dict[str, Any]:
    best = {network: min(times, key=times.__getitem__) for network, times in self._trials.items()}
    return {"torch": version("torch"), "threads": torch.get_num_threads(), "setting": best, "trial_seconds": self._trials}

  def tune(self) -> None:
    """Leave FP32 for the fastest settings, as timed on a few of the DiT's layers and on one block of the decoder."""
    model, inputs = self._official.model, self._inputs
    dit, autoencoder = model.model, model.pretransform
    layers = dit.model.transformer.layers
    dit.model.transformer.layers = layers[:TRIAL_LAYERS]

    def dit_in(setting: str) -> Callable[[], object]:
      model.model = _converted(copy.deepcopy(dit), setting)
      return lambda: self._official.velocity(self._noises[0], inputs.context, inputs.condition, 0.5)

    def decoder_in(setting: str) -> Callable[[], object]:
      model.pretransform = _converted(copy.deepcopy(autoencoder), setting)
      return lambda: self._official.decode(self._noises[0][: self._block_frames])

    for name, build in {"dit": dit_in, "decoder": decoder_in}.items():
      self._trials[name] = time_settings(SETTINGS[self._device], build)
    dit.model.transformer.layers = layers
    best = self.describe()["setting"]
    model.model, model.pretransform = _converted(dit, best["dit"]), _converted(autoencoder, best["decoder"])

  def run(self) -> TimedRun:
    with torch.inference_mode():
      return timed(self._continuation)

  def _continuation(self) -> Continuation:
    inputs = self._inputs
    new = self._official.sample(self._noises, inputs.context, inputs.condition, DURATION_S)[len(inputs.prefix) :]
    latents = np.concatenate([inputs.prefix, new])[: inputs.heard_frames]
    starts = inputs.decoded[:: self._block_frames]
    pcm = np.concatenate([self._decode(latents, start, min(start + self._block_frames, inputs.decoded.stop)) for start in starts])
    return Continuation(latents[len(inputs.prefix) :], pcm)

  def _decode(self, latents: Floats, start: int, stop: int) -> Floats:
    reach = 2 * self._config.autoencoder.decoder.config.reach_pairs
    margin = reach * self._config.autoencoder.frame_samples
    return self._official.decode(latents[start - reach : stop + reach])[margin:-margin]


def _converted(network: Any, setting: str) -> Any:
  """The network in a type, and perhaps compiled, or with its weights reordered once for oneDNN as TorchInductor would."""
  dtype, _, optimization = setting.partition("-")
  network.to(DTYPES[dtype])
  for module in network.modules():
    if optimization == "packed" and isinstance(module, torch.nn.Linear):
      packed = torch.ops.mkldnn._reorder_linear_weight(module.weight)
      module.forward = functools.partial(_packed_linear, packed, module.bias)
      module.weight.data = module.weight.data[:0].clone()
    if optimization == "compiled" and type(module).__name__ == "TransformerBlock":
      module.compile(dynamic=False)
  return network


def _packed_linear(weight: Any, bias: Any, x: Any) -> Any:
  return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
