"""Runs the text, lyric and timbre encoders, whose rows make up the DiT's condition.

They always run in FP32: with trained weights their activations pass FP16's range as soon as there are lyrics.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.config import StackConfig
from ace_tiny.checkpoint.tokenizer import CAPTION_TOKENS
from ace_tiny.kernels import memory
from ace_tiny.kernels.plain import Kernels, Matrix
from ace_tiny.models.layers import Layer, Positions, RmsNorm, padded
from ace_tiny.models.weights import Weights
from ace_tiny.units import Floats

ROWS_STEP = CAPTION_TOKENS  # Every caption then has one shape.
ROOM_FACTOR = 8  # The text encoder stays loaded if this many of it would fit in the free memory.


@dataclass
class EncoderStack:
  """Layers and a final norm. Unless `keep` is set each layer is loaded, used and dropped, so one is resident at a time."""

  w: Weights
  config: StackConfig
  causal: bool = False
  keep: bool = False

  def __post_init__(self) -> None:
    self._kept: dict[int, Layer] = {}
    self._kept_graph = self.w.ops.capture(Layer.__call__)

  def __call__(self, sequences: Sequence[Floats]) -> list[Floats]:
    ops = self.w.ops
    rows = ops.bucket(max(map(len, sequences)), ROWS_STEP)
    positions = [Positions.of(ops, self.config, rows, len(x)) for x in sequences]
    hidden = [padded(ops, x, rows) for x in sequences]

    run = self._kept_graph if self.keep else ops.capture(Layer.__call__)  # A graph holds on to a layer and its scratch.
    for i in range(self.config.num_hidden_layers):
      layer = self._layer(i)
      # Each result is copied, because the next sequence would overwrite it.
      hidden = [ops.floats(run(layer, x, at).numpy()) for x, at in zip(hidden, positions, strict=True)]

    norm = RmsNorm(self.w / "norm", self.config)
    return [norm(h).realize().numpy()[: len(x)] for h, x in zip(hidden, sequences, strict=True)]

  def _layer(self, i: int) -> Layer:
    layer = self._kept.get(i) or Layer(self.w / "layers" / i, self.config, self.config.window(i), self.causal)
    return self._kept.setdefault(i, layer) if self.keep else layer


class Encoders:
  """The three encoders of a checkpoint. No weight is read until one of them is run."""

  def __init__(self, checkpoint: Checkpoint, ops: Kernels):
    config = checkpoint.dit.config
    self.timbre_frames = config.timbre_fix_frame
    self._checkpoint = checkpoint
    self._ops = ops.at("fp32")
    self._w = Weights(checkpoint.dit, self._ops) / "encoder"
    self._lyric = EncoderStack(self._w / "lyric_encoder", config.encoder(config.num_lyric_encoder_hidden_layers))
    self._timbre = EncoderStack(self._w / "timbre_encoder", config.encoder(config.num_timbre_encoder_hidden_layers))

  def embed(self, ids: Sequence[int]) -> Floats:
    """Rows of the text encoder's embedding table."""
    return self._checkpoint.text.rows("embed_tokens.weight", ids)

  def text_hidden(self, ids: Sequence[int]) -> Floats:
    """The text encoder's output, before its projection to the condition's width."""
    return self._text([self.embed(ids)])[0]

  def text_rows(self, captions: Sequence[Sequence[int]]) -> list[Floats]:
    """A row for each token of each caption. The captions share one pass over the weights."""
    text_projector = self._w.linear("text_projector")
    rows = [self._linear(hidden, text_projector) for hidden in self._text([self.embed(ids) for ids in captions])]
    memory.release_spare()
    return rows

  def lyric_rows(self, ids: Sequence[int]) -> Floats:
    """A row for each token. Of the text encoder, lyrics pass through the embedding table only."""
    [rows] = self._lyric([self._linear(self.embed(ids), self._w.linear("lyric_encoder.embed_tokens"))])
    memory.release_spare()
    return rows

  def timbre_rows(self, latents: Floats | None = None) -> Floats:
    """One row, from a reference or else from silence. XL reads it off a token put in front; the 2B model off the first frame."""
    latents = self._checkpoint.silence[: self.timbre_frames] if latents is None else latents
    frames = self._linear(latents, self._w.linear("timbre_encoder.embed_tokens"))
    if self._checkpoint.dit.config.is_xl:
      frames = np.concatenate([self._w.array("timbre_encoder.special_token")[0].astype(np.float32), frames])
    [rows] = self._timbre([frames])
    memory.release_spare()
    return rows[:1]

  @functools.cached_property
  def _text(self) -> EncoderStack:
    """Whether it stays loaded depends on the memory that is free when it is first needed."""
    text = self._checkpoint.text
    text_bytes = sum(text.exact_bytes(name) for name in text.shapes if name.startswith("layers."))
    has_room = ROOM_FACTOR * text_bytes < (memory.free_bytes() or 0)
    return EncoderStack(Weights(text, self._ops), text.config, causal=True, keep=has_room)

  def _linear(self, x: Floats, matrix: Matrix) -> Floats:
    rows = padded(self._ops, x, self._ops.bucket(len(x), ROWS_STEP))
    return self._ops.linear(rows, matrix).realize().numpy()[: len(x)]
