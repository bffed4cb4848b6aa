"""Opens a Stable Audio 3 folder as it is published, checks it against its configs, and estimates its memory."""

import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ace_tiny.checkpoint.checkpoint import SCRATCH_SHARE, device_bytes, fingerprint
from ace_tiny.checkpoint.config import Config
from ace_tiny.checkpoint.sa3.config import ModelConfig, TextConfig
from ace_tiny.checkpoint.sa3.published import CONFIG_FILE, TEXT_FOLDER
from ace_tiny.checkpoint.sa3.tensor_shapes import AUTOENCODER, DIT, model_shapes, text_shapes
from ace_tiny.checkpoint.safetensors_reader import SafetensorsFolder
from ace_tiny.checkpoint.tensors import WRAPPER, TensorEntry, TensorFiles
from ace_tiny.errors import BadInput

if TYPE_CHECKING:
  from ace_tiny.kernels.plain import Kernels


class _EncoderFolder(SafetensorsFolder):
  """T5Gemma's folder, without the decoder that its file also holds."""

  def entries(self) -> dict[str, TensorEntry]:
    return {name: entry for name, entry in super().entries().items() if name.removeprefix(WRAPPER).startswith("encoder.")}


class StableAudioCheckpoint:
  """One file with the DiT and the autoencoder, and the text encoder in a folder beside it."""

  def __init__(self, folder: Path):
    self.folder = folder
    model, text = SafetensorsFolder(folder, CONFIG_FILE), _EncoderFolder(folder / TEXT_FOLDER)
    self.config = _config(model, ModelConfig)
    self.text_config = _config(text, TextConfig).encoder
    width, window = self.text_config.hidden_size, self.text_config.sliding_window or math.inf
    if width != self.config.dit.cond_token_dim or window < self.config.prompt_tokens:
      raise BadInput(f"The text encoder in {text.path} does not fit the DiT beside it. Take both from the same checkpoint.")
    self.model = TensorFiles(model, model_shapes(self.config))
    self.text = TensorFiles(text, text_shapes(self.text_config))

  @functools.cached_property
  def fingerprint(self) -> str:
    return fingerprint([self.model, self.text])

  def resident_bytes(self, ops: "Kernels") -> int:
    """The device memory that playing takes: the DiT, the decoder, the text encoder's layers and their scratch."""
    names = [name for name in self.model.shapes if name.startswith((f"{DIT}.", f"{AUTOENCODER}.decoder."))]
    text_bytes = sum(self.text.exact_bytes(name) for name in self.text.shapes if ".layers." in name)
    return int((device_bytes(self.model, names, ops) + text_bytes) * (1 + SCRATCH_SHARE))


def model_config_in(folder: Path) -> ModelConfig:
  return _config(SafetensorsFolder(folder, CONFIG_FILE), ModelConfig)


def _config(store: SafetensorsFolder, kind: type[Config]) -> Config:
  try:
    return msgspec.json.decode(store.config_json, type=kind)
  except msgspec.DecodeError as error:
    raise BadInput(
      f"{store.config_path} does not describe a Stable Audio 3 model: {error}. Restore the published file."
    ) from error
