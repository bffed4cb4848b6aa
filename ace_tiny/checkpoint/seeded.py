"""Makes untrained checkpoints of any size, in the hub's layout. They cost what the trained one costs, and need no download.

The random weights are scaled so that activations stay in range: a deviation of 0.02 throughout decodes to silence, and unit
gains to a peak of 500. A seed gives the same bytes on every machine: only PCG64's raw bits are drawn, which NumPy promises not
to change, and the VAE is calibrated in FP64, whose rounding is lost in BF16.
"""

import functools
import itertools
import json
import logging
import math
import shutil
import string
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ace_tiny.checkpoint import published
from ace_tiny.checkpoint.config import DitConfig, TextConfig, VaeConfig
from ace_tiny.checkpoint.published import (
  MINIATURE_FOLDER,
  SILENCE_FILE,
  TEXT_FOLDER,
  TURBO,
  UNTRAINED_MARKER,
  VAE_FOLDER,
  ConfigJson,
)
from ace_tiny.checkpoint.safetensors_writer import new_folder, write_tensors
from ace_tiny.checkpoint.tensor_shapes import Shapes, dit_shapes, text_shapes, vae_shapes
from ace_tiny.checkpoint.vocabulary import QWEN_BASE_TOKENS, Vocabulary, read_vocabulary
from ace_tiny.checkpoint.weights_cache import is_complete, locked, mark_intact, require_space
from ace_tiny.kernels.quantization import BFLOAT16, Array
from ace_tiny.system.files import weights_folder
from ace_tiny.units import CHANNELS, FRAME_SAMPLES, LATENT_CHANNELS

log = logging.getLogger(__name__)

RECIPE = "v1"  # Names the cached copy. Change it whenever a seed comes to mean other weights.
SPACE, NEWLINE = "Ġ", "Ċ"  # as byte-level BPE spells them
LINE_WORDS = 32  # One word in so many ends a line, so that a random caption is about as long as a real one.
DIT_CONFIGS = published.DIT_CONFIGS | {
  name.replace("turbo", guided): config | {"is_turbo": False}
  for name, config in published.DIT_CONFIGS.items()
  for guided in ("sft", "base")
}

Signal = NDArray[np.float64]  # [channels, time]

DRAW_BLOCK_VALUES = 1 << 20
CALIBRATION_FRAMES = 16
VAE_PEAK = 0.5
LOGIT_DEVIATION = 2


def names(prefix: str) -> list[str]:
  """The networks that can be seeded whose names begin with `prefix`."""
  return [name for name in (*DIT_CONFIGS, VAE_FOLDER, TEXT_FOLDER, *published.PLANNER_CONFIGS) if name.startswith(prefix)]


def has_full_size(dit_name: str) -> bool:
  return all(is_complete(weights_folder("seeded") / RECIPE / name) for name in (dit_name, VAE_FOLDER, TEXT_FOLDER))


def full_size(dit_name: str) -> Path:
  """The cached checkpoint with the published sizes, made on first use."""
  root = weights_folder("seeded") / RECIPE
  if not has_full_size(dit_name):
    log.info("making a full-size untrained checkpoint in %s, once", root)
    seed_checkpoint(root, {dit_name: DIT_CONFIGS[dit_name]}, published.VAE_CONFIG, published.TEXT_CONFIG)
  return root


def full_size_planner(name: str) -> Path:
  """The cached planner with the published sizes, made on first use."""
  folder = weights_folder("seeded") / RECIPE / name
  if not is_complete(folder):
    log.info("making a full-size untrained planner in %s, once", folder)
    seed_planner(folder, published.PLANNER_CONFIGS[name], QWEN_BASE_TOKENS)
  return folder


def seed_planner(folder: Path, config: ConfigJson, base_tokens: int, seed: int = 0) -> Path:
  """Write an untrained planner. Its tokens are `base_tokens` of text, then Qwen's added ones, then codes."""
  with locked(folder.parent):
    folder.parent.mkdir(parents=True, exist_ok=True)
    shapes = text_shapes(msgspec.convert(config, TextConfig))
    tokenizer = _planner_tokenizer(base_tokens, config["vocab_size"])
    _write_network(folder, config, "model.safetensors", shapes, draw_planner(shapes, seed), {"tokenizer.json": tokenizer})
  return folder


def seed_checkpoint(root: Path, dits: dict[str, ConfigJson], vae: ConfigJson, text: ConfigJson, seed: int = 0) -> Path:
  """Add to `root` those of the networks that it lacks. The tokenizer and the silence latent are the miniature's."""
  with locked(root):
    root.mkdir(parents=True, exist_ok=True)
    for name, config in dits.items():
      shapes = dit_shapes(msgspec.convert(config, DitConfig))
      extras = {SILENCE_FILE: (MINIATURE_FOLDER / TURBO / SILENCE_FILE).read_bytes()}
      _write_network(root / name, config, "model.safetensors", shapes, draw_transformer(shapes, seed), extras)
    shapes = text_shapes(msgspec.convert(text, TextConfig))
    extras = {path.name: path.read_bytes() for path in (MINIATURE_FOLDER / TEXT_FOLDER).glob("tokenizer*.json")}
    _write_network(root / TEXT_FOLDER, text, "model.safetensors", shapes, draw_transformer(shapes, seed), extras)
    sizes = msgspec.convert(vae, VaeConfig)
    _write_network(root / VAE_FOLDER, vae, "diffusion_pytorch_model.safetensors", vae_shapes(sizes), draw_vae(sizes, seed), {})
  return root


def _write_network(
  folder: Path, config: ConfigJson, weights: str, shapes: Shapes, values: Iterable[Array], extras: dict[str, bytes]
) -> None:
  """Write one network's folder, unless it is there and intact."""
  if is_complete(folder):
    return
  shutil.rmtree(folder, ignore_errors=True)
  require_space(folder.parent, BFLOAT16.itemsize * sum(map(math.prod, shapes.values())))
  with new_folder(folder) as scratch:
    write_tensors(scratch / weights, {name: ("BF16", shape) for name, shape in shapes.items()}, values, {"format": "pt"})
    for name, content in extras.items():
      (scratch / name).write_bytes(content)
    (scratch / UNTRAINED_MARKER).write_text("These weights are seeded noise, made by ace-tiny.\n")
    (scratch / "config.json").write_text(json.dumps(config, indent=2))
    for path in list(scratch.iterdir()):
      mark_intact(path)


def _planner_tokenizer(base_tokens: int, all_tokens: int) -> bytes:
  """A tokenizer.json of any size: the miniature's tokens, then made-up words, then the codes.

  No merge leads to the made-up words, so they are only ever written.
  """
  miniature = MINIATURE_FOLDER / TEXT_FOLDER / "tokenizer.json"
  known = read_vocabulary(miniature)
  file = json.loads(miniature.read_bytes())
  words = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
  spelt = (word + NEWLINE if i % LINE_WORDS == 0 else SPACE * (i % 2) + word for i, word in enumerate(words))
  taken = set(known.tokens)
  tokens = [*known.tokens, *itertools.islice((word for word in spelt if word not in taken), base_tokens - len(taken))]
  added = list(Vocabulary.implied(tokens, known.merges).added)
  added += [f"<|audio_code_{code}|>" for code in range(all_tokens - len(tokens) - len(added))]
  file["model"]["vocab"] = {token: i for i, token in enumerate(tokens)}
  file["post_processor"] = None
  file["added_tokens"] = [file["added_tokens"][0] | {"id": i, "content": name} for i, name in enumerate(added, len(tokens))]
  return json.dumps(file).encode()


@functools.cache
def _quantiles() -> NDArray[np.float64]:
  return np.array([NormalDist().inv_cdf((i + 0.5) / 2**16) for i in range(2**16)])


def draw_blocks(name: str, count: int, seed: int, mean: float, deviation: float, dtype: DTypeLike = BFLOAT16) -> Iterator[Array]:
  """Sixteen random bits pick a quantile that is already scaled and rounded: several times quicker than drawing normals."""
  table = (mean + deviation * _quantiles()).astype(dtype)
  words = table.view(f"u{table.itemsize}")
  bits = np.random.PCG64([seed, zlib.crc32(name.encode())])
  for start in range(0, count, DRAW_BLOCK_VALUES):
    size = min(DRAW_BLOCK_VALUES, count - start)
    yield words.take(bits.random_raw(-(-size // 4)).view(np.uint16)[:size]).view(dtype)


def _draw(name: str, shape: tuple[int, ...], seed: int, mean: float, deviation: float) -> Array:
  return np.concatenate(list(draw_blocks(name, math.prod(shape), seed, mean, deviation))).reshape(shape)


def draw_transformer(shapes: Shapes, seed: int) -> Iterator[Array]:
  """The values of a DiT or a text encoder, in blocks, in the order of `shapes`."""
  for name, shape in shapes.items():
    yield from draw_blocks(name, math.prod(shape), seed, *_transformer_spread(name, shape))


def draw_planner(shapes: Shapes, seed: int) -> Iterator[Array]:
  """A planner's values. Its table is also its head, so it is scaled to give logits that leave the sampler a choice."""
  (table, (tokens, width)), *layers = shapes.items()
  yield from draw_blocks(table, tokens * width, seed, 0, LOGIT_DEVIATION / math.sqrt(width))
  yield from draw_transformer(dict(layers), seed)


def _transformer_spread(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
  """The mean and deviation of a tensor."""
  if name.endswith(".bias"):
    return 0, 0.15
  if name.endswith("scale_shift_table"):
    return 0, 0.35
  if not name.endswith(".weight"):  # special tokens and the null condition
    return 0, 1
  if len(shape) == 1:
    return 1.3 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1, 0.25
  if name == "embed_tokens.weight":
    return 0, 0.5
  fan_in = shape[0] if name == "decoder.proj_out.1.weight" else math.prod(shape[1:])  # That one is stored transposed.
  return 0, (0.6 if "time_proj" in name or "linear_2" in name else 0.9 if "proj_out" in name else 1) / math.sqrt(fan_in)


def draw_vae(config: VaeConfig, seed: int) -> Iterator[Array]:
  """The VAE's tensors, calibrated so that it decodes to audio in range."""
  spreads = {"alpha": (-0.2, 0.35), "beta": (0.4, 0.35), "weight_g": (0, 0.25), "weight_v": (0, 0.1), "bias": (0, 0.1)}
  weights = {name: _draw(name, shape, seed, *spreads[name.rpartition(".")[2]]) for name, shape in vae_shapes(config).items()}
  calibration = _VaeCalibration(weights)
  calibration.decode(_draw("latents", (LATENT_CHANNELS, CALIBRATION_FRAMES), seed, 0, 1.45).astype(np.float64), config)
  calibration.encode(_draw("audio", (CHANNELS, CALIBRATION_FRAMES * FRAME_SAMPLES), seed, 0, 0.2).astype(np.float64), config)
  yield from weights.values()


@dataclass
class _VaeCalibration:
  """Runs the VAE once, and as it goes sets each convolution's gain and bias so that its output is centred and in scale."""

  weights: dict[str, Array]

  def decode(self, x: Signal, config: VaeConfig) -> None:
    x = self._conv("decoder.conv1", x)
    for i, stride in enumerate(reversed(config.downsampling_ratios)):
      block = f"decoder.block.{i}"
      x = self._units(block, self._upsample(f"{block}.conv_t1", self._snake(f"{block}.snake1", x), stride))
    x = self._snake("decoder.snake1", x)
    # The last convolution has no bias, so its weights are made blind to the mean of its input.
    v = self._get("decoder.conv2.weight_v")
    mean = np.broadcast_to(x.mean(axis=1)[:, None], v.shape[1:])
    self._set("decoder.conv2.weight_v", v - np.einsum("oik,ik->o", v, mean)[:, None, None] * mean / np.sum(mean**2))
    self._scale("decoder.conv2", VAE_PEAK / np.abs(self._correlate("decoder.conv2", x)).max())

  def encode(self, x: Signal, config: VaeConfig) -> None:
    x = self._conv("encoder.conv1", x)
    for i, stride in enumerate(config.downsampling_ratios):
      block = f"encoder.block.{i}"
      x = self._conv(f"{block}.conv1", self._snake(f"{block}.snake1", self._units(block, x)), stride=stride)
    self._conv("encoder.conv2", self._snake("encoder.snake1", x))

  def _units(self, block: str, x: Signal) -> Signal:
    for i, dilation in enumerate((1, 3, 9), 1):
      unit = f"{block}.res_unit{i}"
      y = self._conv(f"{unit}.conv1", self._snake(f"{unit}.snake1", x), dilation=dilation)
      x = x + self._conv(f"{unit}.conv2", self._snake(f"{unit}.snake2", y), deviation=0.45)
    return x

  def _snake(self, name: str, x: Signal) -> Signal:
    alpha, beta = (np.exp(self._get(f"{name}.{part}")[0]) for part in ("alpha", "beta"))
    return np.asarray(x + np.sin(alpha * x) ** 2 / beta)

  def _conv(self, name: str, x: Signal, stride: int = 1, dilation: int = 1, deviation: float = 1) -> Signal:
    return self._normalise(name, self._correlate(name, x, stride, dilation), deviation)

  def _correlate(self, name: str, x: Signal, stride: int = 1, dilation: int = 1) -> Signal:
    pad = (dilation * (self.weights[f"{name}.weight_v"].shape[2] - 1) + 1 - stride) // 2
    padded = np.pad(x, ((0, 0), (pad, pad)))
    return np.asarray(
      sum(tap @ padded[:, k * dilation :][:, : x.shape[1] : stride].copy() for k, tap in enumerate(self._taps(name)))
    )

  def _upsample(self, name: str, x: Signal, stride: int) -> Signal:
    length = x.shape[1] * stride
    y = np.zeros((len(self.weights[f"{name}.bias"]), length + stride))
    for k, tap in enumerate(self._taps(name)):
      y[:, k : k + length : stride] += tap.T @ x
    return self._normalise(name, y[:, stride // 2 : -stride // 2], 1)

  def _taps(self, name: str) -> Iterator[NDArray[np.float64]]:
    """The weight-normed kernel, one tap at a time. Until `_scale`, `weight_g` holds its logarithm."""
    v = self.weights[f"{name}.weight_v"]
    norm = np.array([np.linalg.norm(row.astype(np.float64)) for row in v])
    gain = np.exp(self._get(f"{name}.weight_g")).ravel() / norm
    return (gain[:, None] * v[:, :, k].astype(np.float64) for k in range(v.shape[2]))

  def _normalise(self, name: str, y: Signal, deviation: float) -> Signal:
    mean = y.mean(axis=1, keepdims=True)
    scale = deviation / (y - mean).std()
    self._scale(name, scale)
    self._set(f"{name}.bias", -scale * mean.ravel())
    return np.asarray(scale * (y - mean))

  def _scale(self, name: str, scale: float) -> None:
    self._set(f"{name}.weight_g", scale * np.exp(self._get(f"{name}.weight_g")))

  def _get(self, name: str) -> NDArray[np.float64]:
    return self.weights[name].astype(np.float64)

  def _set(self, name: str, value: NDArray[np.float64]) -> None:
    self.weights[name] = value.astype(BFLOAT16)
