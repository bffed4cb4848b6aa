"""The text, lyric and timbre encoders, whose rows make up the DiT's condition.

They always run in FP32: with trained weights their activations pass FP16's range as soon as there are lyrics.
"""

from collections.abc import Sequence

import numpy as np

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.config import StackConfig
from ace_tiny.checkpoint.tokenizer import CAPTION_TOKENS
from ace_tiny.engine.padding import padded
from ace_tiny.kernels import memory
from ace_tiny.kernels.matrix import Matrix
from ace_tiny.kernels.plain import Kernels
from ace_tiny.models.layers import Layer, Positions, RmsNorm
from ace_tiny.models.weights import Weights
from ace_tiny.units import Floats

ROWS_STEP = CAPTION_TOKENS  # Every caption then has one shape.
ROOM_FACTOR = 8  # The text encoder stays loaded if it would take no more than this fraction of the free memory.


class Stack:
  """Layers and a final norm. Unless `keep` is set each layer is loaded, used and dropped, so one is resident at a time."""

  def __init__(self, w: Weights, config: StackConfig, causal: bool = False, keep: bool = False):
    self._w, self._config, self._causal, self._keep = w, config, causal, keep
    self._kept: dict[int, Layer] = {}
    self._kept_graph = w.ops.capture(Layer.__call__)

  def _layer(self, i: int) -> Layer:
    layer = self._kept.get(i) or Layer(self._w / "layers" / i, self._config, self._config.window(i), self._causal)
    return self._kept.setdefault(i, layer) if self._keep else layer

  def __call__(self, sequences: Sequence[Floats]) -> list[Floats]:
    ops, config = self._w.ops, self._config
    rows = ops.bucket(max(map(len, sequences)), ROWS_STEP)
    positions = [Positions.of(ops, config, rows, len(x)) for x in sequences]
    hidden = [padded(ops, x, rows) for x in sequences]
    run = self._kept_graph if self._keep else ops.capture(Layer.__call__)  # A graph holds on to a layer and its scratch.
    for i in range(config.num_hidden_layers):
      layer = self._layer(i)
      # Each result is copied, because the next sequence would overwrite it.
      hidden = [ops.floats(run(layer, x, at).numpy()) for x, at in zip(hidden, positions, strict=True)]
    norm = RmsNorm(self._w / "norm", config)
    return [norm(h).realize().numpy()[: len(x)] for h, x in zip(hidden, sequences, strict=True)]


class Encoders:
  def __init__(self, checkpoint: Checkpoint, ops: Kernels):
    self._checkpoint, self._ops, config = checkpoint, ops.at("fp32"), checkpoint.dit.config
    self._w = w = Weights(checkpoint.dit, self._ops) / "encoder"
    text_bytes = sum(checkpoint.text.exact_bytes(name) for name in checkpoint.text.shapes if name.startswith("layers."))
    room = ROOM_FACTOR * text_bytes < (memory.free_bytes() or 0)
    self._text = Stack(Weights(checkpoint.text, self._ops), checkpoint.text.config, causal=True, keep=room)
    self._lyric = Stack(w / "lyric_encoder", config.encoder(config.num_lyric_encoder_hidden_layers))
    self._timbre = Stack(w / "timbre_encoder", config.encoder(config.num_timbre_encoder_hidden_layers))

  def _linear(self, x: Floats, matrix: Matrix) -> Floats:
    return self._ops.linear(padded(self._ops, x, self._ops.bucket(len(x), ROWS_STEP)), matrix).realize().numpy()[: len(x)]

  def embed(self, ids: Sequence[int]) -> Floats:
    return self._checkpoint.text.rows("embed_tokens.weight", ids)

  def text_hidden(self, ids: Sequence[int]) -> Floats:
    return self._text([self.embed(ids)])[0]

  def text_rows(self, prompts: Sequence[Sequence[int]]) -> list[Floats]:
    """Several prompts share one pass over the weights."""
    text_projector = self._w.linear("text_projector")
    rows = [self._linear(hidden, text_projector) for hidden in self._text([self.embed(ids) for ids in prompts])]
    memory.release_spare()
    return rows

  def lyric_rows(self, ids: Sequence[int]) -> Floats:
    """Lyrics pass through the text encoder's embedding table only."""
    [rows] = self._lyric([self._linear(self.embed(ids), self._w.linear("lyric_encoder.embed_tokens"))])
    memory.release_spare()
    return rows

  def timbre_rows(self, latents: Floats | None = None) -> Floats:
    """One row, from a reference or else from silence. XL reads it off a token put in front; the 2B model off the first frame."""
    config = self._checkpoint.dit.config
    latents = self._checkpoint.silence[: config.timbre_fix_frame] if latents is None else latents
    frames = self._linear(latents, self._w.linear("timbre_encoder.embed_tokens"))
    if config.is_xl:
      frames = np.concatenate([self._w.array("timbre_encoder.special_token")[0].astype(np.float32), frames])
    [rows] = self._timbre([frames])
    memory.release_spare()
    return rows[:1]
