"""Builds the DiT's condition for every caller: the rows of the lyrics, one row of timbre, and then the rows of the caption.

The three encoders always run in FP32: with trained weights their activations pass FP16's range as soon as there are lyrics.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from tinygrad import Tensor

from ace_tiny.audio.transforms import timbre_excerpt
from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.checkpoint.config import StackConfig
from ace_tiny.checkpoint.tokenizer import CAPTION_TOKENS
from ace_tiny.engine.codec import Codec
from ace_tiny.errors import BadInput
from ace_tiny.kernels import memory
from ace_tiny.kernels.plain import Kernels, Matrix
from ace_tiny.models.layers import Layer, Positions, RmsNorm, padded
from ace_tiny.models.weights import Weights
from ace_tiny.progress import Progress, no_progress
from ace_tiny.units import CHANNELS, FRAME_RATE, Floats

ROWS_STEP = CAPTION_TOKENS  # Every caption then has one shape.
KEPT_ROWS_STEP = 64  # A CPU needs no padding, but with this little a resident encoder finds its graph ready.
ROOM_FACTOR = 8  # The text encoder stays loaded if this many of it would fit in the free memory.

PARTS = ("timbre", "lyric", "text")  # in the order in which progress counts them

ConditionPart = Literal["timbre", "lyric", "text"]
Encode = Callable[[list[Any]], list[Floats]]
# Gives the rows of one part for each input. It calls `Encode` with those inputs, if any, whose rows it does not have already.
RowSource = Callable[[ConditionPart, list[Any], Encode], list[Floats]]
EncoderLayer = Callable[[Tensor, Positions], Tensor]


def copied(ops: Kernels, x: Tensor) -> Tensor:
  """A graph's result, safe from its next run. On a CPU, whose rows are not padded, a clone would compile for each length."""
  return ops.floats(x.numpy()) if ops.device == "CPU" else x.clone().realize()


def _run_layer(layer: EncoderLayer, x: Tensor, positions: Positions) -> Tensor:
  return layer(x, positions)


@dataclass
class EncoderStack:
  """Layers and a final norm. Unless `keep` is set each layer is loaded, used and dropped, so one is resident at a time."""

  w: Weights
  config: StackConfig
  causal: bool = False
  keep: bool = False

  def __post_init__(self) -> None:
    self._kept: dict[int, EncoderLayer] = {}
    self._kept_graph = self.w.ops.capture(_run_layer)

  def __call__(self, sequences: Sequence[Floats]) -> list[Floats]:
    ops = self.w.ops
    longest = max(map(len, sequences))
    rows = ops.bucket(longest + (-longest % KEPT_ROWS_STEP if self.keep else 0), ROWS_STEP)
    positions = [Positions.of(ops, self.config, rows, len(x)) for x in sequences]
    hidden = [padded(ops, x, rows) for x in sequences]

    run = self._kept_graph if self.keep else ops.capture(_run_layer)  # A graph holds on to a layer and its scratch.
    for i in range(self.config.num_hidden_layers):
      layer = self._layer(i)
      hidden = [copied(ops, run(layer, x, at)) for x, at in zip(hidden, positions, strict=True)]

    norm = self.load_norm()
    return [norm(h).realize().numpy()[: len(x)] for h, x in zip(hidden, sequences, strict=True)]

  def load_layer(self, i: int) -> EncoderLayer:
    return Layer(self.w / "layers" / i, self.config, self.config.window(i), self.causal)

  def load_norm(self) -> RmsNorm:
    return RmsNorm(self.w / "norm", self.config)

  def _layer(self, i: int) -> EncoderLayer:
    layer = self._kept.get(i) or self.load_layer(i)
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
    rows = [self._linear(hidden, self._text_projector) for hidden in self._text([self.embed(ids) for ids in captions])]
    memory.release_spare()
    return rows

  def warm_text(self) -> None:
    """Capture the text encoder for captions of every length, if it stays loaded. Call it after its first pass."""
    lengths = {self._ops.bucket(rows, ROWS_STEP) for rows in range(KEPT_ROWS_STEP, CAPTION_TOKENS + 1, KEPT_ROWS_STEP)}
    with self._ops.warmup(), np.errstate(all="ignore"):
      for rows in sorted(lengths) if self._text.keep else ():
        self._text([self.embed([0] * rows)])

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

  @functools.cached_property
  def _text_projector(self) -> Matrix:
    return self._w.linear("text_projector")

  def _linear(self, x: Floats, matrix: Matrix) -> Floats:
    rows = padded(self._ops, x, self._ops.bucket(len(x), ROWS_STEP))
    return self._ops.linear(rows, matrix).realize().numpy()[: len(x)]


def always_encode(part: ConditionPart, inputs: list[Any], encode: Encode) -> list[Floats]:
  """The `RowSource` that keeps nothing."""
  return encode(inputs)


@dataclass(frozen=True)
class ConditionBuilder:
  """Takes the rows of each part from `source`, where a cache plugs in. Progress is reported only for what is encoded."""

  encoders: Encoders
  codec: Codec
  source: RowSource = always_encode

  def build(
    self, lyric_ids: list[int], timbre: Floats, captions: list[list[int]], progress: Progress = no_progress
  ) -> list[Floats]:
    """A condition for each caption's token ids. `timbre` comes from `rows`, and callers keep it for many conditions."""
    [lyric] = self.rows("lyric", [lyric_ids], progress)
    if timbre.shape != (1, lyric.shape[1]):
      raise BadInput(f"The timbre has the shape {timbre.shape}, and this model's is {(1, lyric.shape[1])}.")
    return [np.concatenate([lyric, timbre, text]) for text in self.rows("text", captions, progress)]

  def rows(self, part: ConditionPart, inputs: list[Any], progress: Progress = no_progress) -> list[Floats]:
    """The rows for each input: token ids, or for the timbre a reference in PCM or latents, or None for silence."""

    def encode(missing: list[Any]) -> list[Floats]:
      if part == "timbre":
        missing = [self._excerpt_latents(reference, progress) for reference in missing]
      progress("preparing", PARTS.index(part), len(PARTS))
      if part == "text":
        return self.encoders.text_rows(missing)
      return list(map(self.encoders.lyric_rows if part == "lyric" else self.encoders.timbre_rows, missing))

    return self.source(part, inputs, encode)

  def _excerpt_latents(self, reference: Floats | None, progress: Progress) -> Floats | None:
    if reference is None:
      return None
    if reference.shape[1] == CHANNELS:
      return self.codec.encode(timbre_excerpt(reference), progress)
    return timbre_excerpt(reference, FRAME_RATE) if len(reference) > self.encoders.timbre_frames else reference
