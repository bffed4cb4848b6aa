"""Opens the three networks of a model, checks each against its config, and estimates their memory before anything is loaded."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Generic

import msgspec

from ace_tiny.checkpoint.config import Config, DitConfig, TextConfig, VaeConfig
from ace_tiny.checkpoint.gguf_reader import GgufFile
from ace_tiny.checkpoint.published import SUFFIX
from ace_tiny.checkpoint.safetensors_reader import SafetensorsFolder
from ace_tiny.checkpoint.tensor_shapes import Shapes, dit_shapes, text_shapes, vae_shapes
from ace_tiny.checkpoint.tensors import TensorFiles
from ace_tiny.errors import BadInput
from ace_tiny.kernels.cpu import fft
from ace_tiny.kernels.precision import PRECISIONS
from ace_tiny.system.files import read_at
from ace_tiny.units import FRAME_RATE

if TYPE_CHECKING:
  from ace_tiny.kernels.plain import Kernels


PROBE_BYTES = 4096  # of each sample that the fingerprint takes
PROBES = 2048  # samples of each file
SCRATCH_SHARE = 0.1  # activations and cached keys of a continuation, against the weights


class NetworkWeights(TensorFiles, Generic[Config]):
  """One network's config and tensors, from a folder or a GGUF file."""

  def __init__(self, path: Path, kind: type[Config], shapes: Callable[[Config], Shapes]):
    store = GgufFile(path) if path.suffix.lower() == SUFFIX else SafetensorsFolder(path)
    try:
      self.config = msgspec.json.decode(store.config_json, type=kind)
    except msgspec.DecodeError as error:
      raise BadInput(
        f"{store.config_path} does not describe an ACE-Step 1.5 model: {error}. Restore the published file."
      ) from error
    super().__init__(store, shapes(self.config))


def open_planner(path: Path) -> NetworkWeights[TextConfig]:
  """Open a planner. It has the text encoder's form, and its embedding table is also its head."""
  return NetworkWeights(path, TextConfig, text_shapes)


class Checkpoint:
  """The DiT, the VAE and the text encoder that make one model, and its silence latent."""

  def __init__(self, dit: Path, vae: Path, text: Path):
    self.dit = NetworkWeights(dit, DitConfig, dit_shapes)
    self.vae = NetworkWeights(vae, VaeConfig, vae_shapes)
    self.text = NetworkWeights(text, TextConfig, text_shapes)
    if self.text.config.hidden_size != self.dit.config.text_hidden_dim:
      raise BadInput(
        f"The text encoder in {text} is {self.text.config.hidden_size} wide, but the DiT in {dit} reads "
        f"{self.dit.config.text_hidden_dim}. Take both from the same checkpoint."
      )
    self.silence = self.dit.store.silence()

  def require_frames(self, frames: int) -> None:
    """The silence latent is the context of every new frame, so its length is the longest piece."""
    if frames > len(self.silence):
      raise BadInput(
        f"{frames / FRAME_RATE:g} s is too long for this model. Ask for {len(self.silence) // FRAME_RATE} s or less."
      )

  @functools.cached_property
  def fingerprint(self) -> str:
    return fingerprint((self.dit, self.vae, self.text), self.silence.tobytes())


def fingerprint(parts: Iterable[TensorFiles], first: bytes = b"") -> str:
  """Tells checkpoints apart in well under a second, by their configs and up to 8 MB spread evenly over each file.

  At full size the samples lie closer together than a layer's matrices are long, so a fine-tune changes it.
  Identities and archives store it, so this rule must never change.
  """
  digest = hashlib.sha256(first)
  for part in parts:
    digest.update(part.store.config_json)
    for path in part.files:
      with path.open("rb") as file:
        size = path.stat().st_size
        for offset in range(0, size, max(PROBE_BYTES, size // PROBES)):
          digest.update(read_at(file.fileno(), PROBE_BYTES, offset))
  return digest.hexdigest()[:32]


def device_bytes(part: TensorFiles, names: Iterable[str], ops: "Kernels") -> int:
  """The device memory of these tensors. FP32 keeps weights as they are stored, and so do kernels that read blocks."""
  width = PRECISIONS[ops.precision].weight_bytes
  return sum(
    part.exact_bytes(name) if not width or (ops.reads_blocks and part.is_blocks(name)) else width * math.prod(part.shapes[name])
    for name in names
  )


def _vae_values(shape: tuple[int, ...], ops: "Kernels") -> int:
  by_fft = (ops.name, ops.device, len(shape)) == ("tuned", "CPU", 3) and fft.is_faster_by_fft(shape[0], shape[2], shape[1])
  return math.prod(shape[:2]) * fft.PRODUCTS if by_fft else math.prod(shape)


def resident_bytes(checkpoint: Checkpoint, ops: "Kernels") -> int:
  """The device memory that playing takes: the DiT, the VAE's decoder and their scratch."""
  dit, vae = ([name for name in part.shapes if name.startswith("decoder.")] for part in (checkpoint.dit, checkpoint.vae))
  vae_bytes = (4 if ops.precision == "fp32" else 2) * sum(_vae_values(checkpoint.vae.shapes[name], ops) for name in vae)
  return int((device_bytes(checkpoint.dit, dit, ops) + vae_bytes) * (1 + SCRATCH_SHARE))
