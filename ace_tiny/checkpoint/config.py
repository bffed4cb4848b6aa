"""The fields of each `config.json` that decide what is computed (others are ignored), and each variant's default sampling."""

import math
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec

from ace_tiny.errors import BadInput
from ace_tiny.sampling.sampler import Sampling
from ace_tiny.units import FRAME_SAMPLES

Size = Annotated[int, msgspec.Meta(gt=0, le=1 << 20)]
Depth = Annotated[int, msgspec.Meta(gt=0, le=1024)]
Index = Annotated[int, msgspec.Meta(ge=0)]
Config = TypeVar("Config")

BASE_SAMPLING = Sampling(steps=50, shift=1.0, guidance=7.0)  # for base and sft
LYRIC_HEADS = {2: (6,), 3: (10, 11), 4: (3,), 5: (8, 9), 6: (8,)}  # by layer, in the published 2B models, whose files name none


class StackConfig(msgspec.Struct, frozen=True, kw_only=True):
  """A stack of Qwen3 layers."""

  hidden_size: Size
  intermediate_size: Size
  num_hidden_layers: Depth
  num_attention_heads: Size
  num_key_value_heads: Size
  head_dim: Annotated[int, msgspec.Meta(gt=0, le=1024, multiple_of=2)]
  rms_norm_eps: float
  rope_theta: float
  sliding_window: Size | None = None
  layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] = ()

  def __post_init__(self) -> None:
    if self.num_attention_heads % self.num_key_value_heads:
      raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")

  def window(self, layer: int) -> int | None:
    """How far this layer sees each way, or None for everything. With no list, even layers slide."""
    slides = self.layer_types[layer] == "sliding_attention" if layer < len(self.layer_types) else layer % 2 == 0
    return self.sliding_window if slides else None


class TextConfig(StackConfig, frozen=True, kw_only=True):
  """The text encoder or the planner."""

  vocab_size: Size


class DitConfig(StackConfig, frozen=True, kw_only=True):
  """The DiT's file, which also holds the condition encoders and the FSQ tokenizer."""

  in_channels: Literal[192]
  audio_acoustic_hidden_dim: Literal[64]
  timbre_hidden_dim: Literal[64]
  patch_size: Size
  text_hidden_dim: Size
  timbre_fix_frame: Size
  num_lyric_encoder_hidden_layers: Depth
  num_timbre_encoder_hidden_layers: Depth
  num_attention_pooler_hidden_layers: Depth
  fsq_dim: Size
  fsq_input_levels: tuple[Size, ...]
  pool_window_size: Size
  is_turbo: bool = False
  repaint_sampling: Sampling | None = None  # for repaints and continuations. The published files have none.
  lyric_alignment_layers_config: dict[Index, tuple[Index, ...]] | None = None
  encoder_hidden_size: Size | None = None
  encoder_intermediate_size: Size | None = None
  encoder_num_attention_heads: Size | None = None
  encoder_num_key_value_heads: Size | None = None

  @property
  def is_xl(self) -> bool:
    return self.encoder_hidden_size is not None

  @property
  def condition_width(self) -> int:
    return self.encoder_hidden_size or self.hidden_size

  def lyric_heads(self) -> list[tuple[int, int]]:
    """Each layer and head whose cross-attention follows the singing."""
    is_2b = (self.num_hidden_layers, self.num_attention_heads) == (24, 16)
    named = self.lyric_alignment_layers_config or (LYRIC_HEADS if is_2b else {})
    pairs = ((layer, head) for layer, heads in sorted(named.items()) for head in heads)
    return [(layer, head) for layer, head in pairs if layer < self.num_hidden_layers and head < self.num_attention_heads]

  def encoder(self, layers: int) -> StackConfig:
    """One of the smaller stacks in the file. In XL they are narrower than the DiT."""
    return msgspec.structs.replace(
      self,
      num_hidden_layers=layers,
      hidden_size=self.condition_width,
      intermediate_size=self.encoder_intermediate_size or self.intermediate_size,
      num_attention_heads=self.encoder_num_attention_heads or self.num_attention_heads,
      num_key_value_heads=self.encoder_num_key_value_heads or self.num_key_value_heads,
    )


class VaeConfig(msgspec.Struct, frozen=True, kw_only=True):
  """The Oobleck autoencoder."""

  audio_channels: Literal[2]
  sampling_rate: Literal[48000]
  decoder_input_channels: Literal[64]
  encoder_hidden_size: Literal[128]  # also the mean and scale of 64 channels
  decoder_channels: Size
  channel_multiples: tuple[Size, ...]
  downsampling_ratios: tuple[Annotated[int, msgspec.Meta(gt=0, multiple_of=2)], ...]

  def __post_init__(self) -> None:
    if math.prod(self.downsampling_ratios) != FRAME_SAMPLES or len(self.channel_multiples) != len(self.downsampling_ratios):
      raise ValueError(f"downsampling_ratios must multiply to {FRAME_SAMPLES}, with one of channel_multiples for each")


def default_sampling(config: DitConfig, name: str, *, repaint: bool) -> Sampling:
  """How a variant is meant to be run. Only its name tells that a turbo model was distilled for a shift of 1."""
  if repaint and config.repaint_sampling:
    return config.repaint_sampling
  if not config.is_turbo:
    return BASE_SAMPLING
  return Sampling(shift=1.0) if "shift1" in name.lower() else Sampling()


def read_config(path: Path, kind: type[Config]) -> Config:
  try:
    return msgspec.json.decode(path.read_bytes(), type=kind)
  except OSError as error:
    raise BadInput(f"Cannot read {path}: {error.strerror}. Copy or download the checkpoint again.") from error
  except msgspec.DecodeError as error:
    raise BadInput(f"{path} does not describe an ACE-Step 1.5 model: {error}. Restore the published file.") from error
