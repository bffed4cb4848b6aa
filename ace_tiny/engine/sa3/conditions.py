"""Builds Stable Audio 3's condition: the text encoder's rows, a learnt row in each place that they leave, and the duration."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ace_tiny.checkpoint.sa3.checkpoint import StableAudioCheckpoint
from ace_tiny.checkpoint.sa3.config import FOURIER_FEATURES, GemmaConfig
from ace_tiny.checkpoint.sa3.tensor_shapes import DURATION, PADDING
from ace_tiny.checkpoint.sa3.tokenizer import GemmaTokenizer
from ace_tiny.engine.conditions import KEPT_ROWS_STEP, EncoderStack
from ace_tiny.engine.sa3.denoiser import Condition
from ace_tiny.errors import Failure
from ace_tiny.kernels.plain import Kernels
from ace_tiny.models.layers import RmsNorm
from ace_tiny.models.sa3.dit import fourier_features
from ace_tiny.models.sa3.text_encoder import GemmaLayer, GemmaNorm
from ace_tiny.models.weights import Weights
from ace_tiny.units import Floats


class GemmaStack(EncoderStack):
  """T5Gemma's encoder."""

  config: GemmaConfig

  def load_layer(self, i: int) -> GemmaLayer:
    return GemmaLayer(self.w / "layers" / i, self.config)

  def load_norm(self) -> RmsNorm:
    return GemmaNorm(self.w / "norm", self.config)


class Conditioner:
  """The text encoder runs in FP32 and stays loaded. No weight is read until it is first run."""

  def __init__(self, checkpoint: StableAudioCheckpoint, ops: Kernels):
    self._checkpoint = checkpoint
    self._ops = ops.at("fp32")
    self._stack = GemmaStack(Weights(checkpoint.text, self._ops) / "encoder", checkpoint.text_config, keep=True)

  @functools.cached_property
  def tokenizer(self) -> GemmaTokenizer:
    return GemmaTokenizer(self._checkpoint)

  def text_rows(self, text: str) -> Floats:
    """A row for each token."""
    rows = self._encoded(self.tokenizer.encode(text))
    if not np.isfinite(rows).all():
      raise Failure("The text encoder's output is not finite. Check the model with `ace-tiny gate`, or download it again.")
    return rows

  def warm(self) -> None:
    """Load the tokenizer and the text encoder, and capture that for texts of every length."""
    self.text_rows("music")
    with self._ops.warmup(), np.errstate(all="ignore"):
      for tokens in range(KEPT_ROWS_STEP, self._checkpoint.config.prompt_tokens + 1, KEPT_ROWS_STEP):
        self._encoded([0] * tokens)

  def condition(self, text_rows: Floats, duration_s: float) -> Condition:
    """The model brings the music to an end at `duration_s` from the window's start."""
    config, read = self._checkpoint.config, self._checkpoint.model.read
    low, high = np.float32(config.duration.min_val), np.float32(config.duration.max_val)
    features = fourier_features(float((np.clip(np.float32(duration_s), low, high) - low) / (high - low)), FOURIER_FEATURES)
    duration_row = read(f"{DURATION}.weight").astype(np.float32) @ features + read(f"{DURATION}.bias").astype(np.float32)
    padding = np.tile(read(PADDING).astype(np.float32), (config.prompt_tokens - len(text_rows), 1))
    return Condition(np.vstack([text_rows, padding, duration_row]), duration_row, duration_s)

  def _encoded(self, ids: Sequence[int]) -> Floats:
    scale = np.float32(math.sqrt(self._checkpoint.text_config.hidden_size))
    return self._stack([scale * self._checkpoint.text.rows("encoder.embed_tokens.weight", ids)])[0]
