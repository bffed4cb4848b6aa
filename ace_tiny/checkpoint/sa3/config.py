"""The fields of Stable Audio 3's configs that decide what is computed, with the official defaults.

The official code has options that no published model uses. A config that sets one is refused, and never run wrongly.
"""

import math
from typing import Annotated, Generic, Literal, TypeVar

import msgspec

from ace_tiny.checkpoint.config import Depth, Size, StackConfig
from ace_tiny.checkpoint.sa3.published import SAMPLE_RATE
from ace_tiny.sampling.sa3 import LogSnrSchedule, Schedule
from ace_tiny.sampling.sampler import Sampling
from ace_tiny.units import CHANNELS

Inner = TypeVar("Inner")
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]
Factor = Annotated[float, msgspec.Meta(gt=0, le=64)]

FOURIER_FEATURES = 256  # of the duration
MIN_ROTATED = 32  # values of each of the DiT's heads

DISTILLED_SAMPLING = Sampling(steps=8, shift=1.0, solver="sde")  # The official code calls this solver ping-pong.
BASE_SAMPLING = Sampling(steps=50, shift=1.0, guidance=7.0)


def _require(config: msgspec.Struct, **wanted: object) -> None:
  for name, value in wanted.items():
    if getattr(config, name) != value:
      raise ValueError(f"{name} is {getattr(config, name)!r:.60}, and only {value!r} is supported")


class Part(msgspec.Struct, Generic[Inner], frozen=True):
  """A part of the model, whose settings lie one level down."""

  config: Inner
  soft_clip: bool = False

  def __post_init__(self) -> None:
    _require(self, soft_clip=False)


class ResamplerConfig(msgspec.Struct, frozen=True, kw_only=True):
  """The autoencoder's encoder or decoder. SAME-S attends within chunks, and SAME-L in a sliding window."""

  latent_dim: Size
  channels: Size = 128
  c_mults: tuple[Size]
  strides: tuple[Size]
  transformer_depths: tuple[Depth]
  dim_heads: Annotated[int, msgspec.Meta(gt=0, le=1024, multiple_of=4)] = 128
  ff_mult: Factor = 3
  sliding_window: tuple[Size, Size] | None = None  # in frames, behind and ahead
  chunk_size: Size = 128  # in patches
  chunk_midpoint_shift: bool = False
  sinusoidal_blocks: tuple[Count, ...] = (0,)
  conv_mapping: bool = False
  variable_stride: bool = False
  differential: bool = True
  dyt: bool = True

  def __post_init__(self) -> None:
    _require(self, variable_stride=True, differential=True, dyt=True)
    if not self.sliding_window:
      _require(self, chunk_size=2 * self.stride, chunk_midpoint_shift=True)
    if self.width % self.dim_heads or not self.sinusoidal_blocks:
      raise ValueError("dim_heads must divide the width, and sinusoidal_blocks hold a number")

  @property
  def width(self) -> int:
    return self.channels * self.c_mults[0]

  @property
  def depth(self) -> int:
    return self.transformer_depths[0]

  @property
  def stride(self) -> int:
    """The patches of sound in a frame."""
    return self.strides[0]

  @property
  def reach_pairs(self) -> int:
    """How many pairs of frames a frame's result depends on, each way. The convolution reaches one patch further."""
    return math.ceil((self.depth * max(self.sliding_window) + self.conv_mapping) / 2) if self.sliding_window else 1


class PatchConfig(msgspec.Struct, frozen=True):
  """How sound is cut into patches."""

  patch_size: Size
  channels: Literal[2]
  oversampling: Literal[1] = 1


class BottleneckConfig(msgspec.Struct, frozen=True):
  """How latents are scaled."""

  auto_scale: bool = False


class AutoencoderConfig(msgspec.Struct, frozen=True):
  """The SAME autoencoder."""

  pretransform: Part[PatchConfig]
  encoder: Part[ResamplerConfig]
  decoder: Part[ResamplerConfig]
  bottleneck: Part[BottleneckConfig]

  def __post_init__(self) -> None:
    _require(self.encoder.config, strides=self.decoder.config.strides, latent_dim=self.decoder.config.latent_dim)

  @property
  def patch_samples(self) -> int:
    return self.pretransform.config.patch_size

  @property
  def patch_width(self) -> int:
    return CHANNELS * self.patch_samples

  @property
  def frame_samples(self) -> int:
    return self.patch_samples * self.decoder.config.stride


class AttentionConfig(msgspec.Struct, frozen=True):
  """The DiT's attention."""

  qk_norm: Literal["rms"]
  qk_norm_eps: float = 1e-6
  differential: bool = False


class NormConfig(msgspec.Struct, frozen=True):
  """The DiT's norms."""

  eps: float = 1e-5


class FeedForwardConfig(msgspec.Struct, frozen=True):
  """The DiT's feed-forward blocks."""

  mult: Factor = 4
  sinusoidal: bool = False


class DitConfig(msgspec.Struct, frozen=True, kw_only=True):
  """The diffusion transformer."""

  io_channels: Size
  embed_dim: Size
  depth: Depth
  num_heads: Size
  cond_token_dim: Size
  num_memory_tokens: Size
  timestep_features_dim: Annotated[int, msgspec.Meta(ge=4, le=1 << 16, multiple_of=2)] = 256
  attn_kwargs: AttentionConfig
  norm_kwargs: NormConfig = NormConfig()
  ff_kwargs: FeedForwardConfig = FeedForwardConfig()
  global_cond_type: Literal["adaLN"]
  timestep_features_type: Literal["expo"]
  norm_type: Literal["rms_norm"]
  timestep_features_logsnr: bool = False
  causal: bool = False
  sliding_window: tuple[int, ...] | None = None

  def __post_init__(self) -> None:
    _require(self, timestep_features_logsnr=False, causal=False, sliding_window=None)
    if self.embed_dim % (4 * self.num_heads) or self.head_dim < MIN_ROTATED:
      raise ValueError(f"embed_dim must be num_heads times a multiple of 4, which is at least {MIN_ROTATED}")

  @property
  def head_dim(self) -> int:
    return self.embed_dim // self.num_heads


class DiffusionConfig(msgspec.Struct, frozen=True, kw_only=True):
  """The DiT, what it is conditioned on, and how it is sampled."""

  config: DitConfig
  diffusion_objective: Literal["rf_denoiser", "rectified_flow"]
  cross_attention_cond_ids: tuple[str, ...]
  global_cond_ids: tuple[str, ...]
  local_add_cond_ids: tuple[str, ...]
  sampling_distribution_shift_options: Schedule | None = None

  def __post_init__(self) -> None:
    _require(self, global_cond_ids=("seconds_total",), local_add_cond_ids=("inpaint_mask", "inpaint_masked_input"))
    if sorted(self.cross_attention_cond_ids) != ["prompt", "seconds_total"]:  # Attention does not see their order.
      raise ValueError("cross_attention_cond_ids must be prompt and seconds_total")


class PromptConfig(msgspec.Struct, frozen=True):
  """How the text encoder's rows become a condition."""

  padding_mode: Literal["learned"]
  max_length: Annotated[int, msgspec.Meta(ge=64, le=1024)] = 128


class DurationConfig(msgspec.Struct, frozen=True):
  """The range of durations that the model is told, in seconds."""

  fourier_features_type: Literal["expo"]
  min_val: float = 0
  max_val: float = 1


class PromptConditioner(msgspec.Struct, frozen=True, tag="t5gemma"):
  """The conditioner for the text."""

  config: PromptConfig


class DurationConditioner(msgspec.Struct, frozen=True, tag="number"):
  """The conditioner for the duration."""

  config: DurationConfig


class Conditioning(msgspec.Struct, frozen=True):
  """The two conditioners."""

  configs: tuple[PromptConditioner, DurationConditioner]


class Networks(msgspec.Struct, frozen=True):
  """The `model` of a `model_config.json`."""

  pretransform: Part[AutoencoderConfig]
  conditioning: Conditioning
  diffusion: DiffusionConfig


class ModelConfig(msgspec.Struct, frozen=True):
  """A `model_config.json`."""

  model: Networks
  sample_size: Annotated[int, msgspec.Meta(gt=0)]
  sample_rate: int

  def __post_init__(self) -> None:
    _require(self, sample_rate=SAMPLE_RATE)
    _require(self.dit, io_channels=self.autoencoder.decoder.config.latent_dim)

  @property
  def dit(self) -> DitConfig:
    return self.model.diffusion.config

  @property
  def autoencoder(self) -> AutoencoderConfig:
    return self.model.pretransform.config

  @property
  def prompt_tokens(self) -> int:
    return self.model.conditioning.configs[0].config.max_length

  @property
  def duration(self) -> DurationConfig:
    return self.model.conditioning.configs[1].config

  @property
  def schedule(self) -> Schedule:
    return self.model.diffusion.sampling_distribution_shift_options or LogSnrSchedule(rate=0)

  @property
  def sampling(self) -> Sampling:
    """How the variant is meant to be run."""
    return DISTILLED_SAMPLING if self.model.diffusion.diffusion_objective == "rf_denoiser" else BASE_SAMPLING

  @property
  def frame_rate(self) -> float:
    return self.sample_rate / self.autoencoder.frame_samples

  def frames_in(self, duration_s: float) -> int:
    """The frames that it takes to hold this much."""
    return max(1, -(-int(duration_s * self.sample_rate) // self.autoencoder.frame_samples))

  @property
  def max_frames(self) -> int:
    """The longest window that it was trained on, in whole pairs of frames."""
    return self.sample_size // (2 * self.autoencoder.frame_samples) * 2


class RopeParameters(msgspec.Struct, frozen=True):
  """Where newer configs keep `rope_theta`."""

  rope_theta: float = 10_000.0
  rope_type: Literal["default"] = "default"


class GemmaConfig(StackConfig, frozen=True, kw_only=True):
  """The encoder of T5Gemma."""

  vocab_size: Size
  query_pre_attn_scalar: float
  attn_logit_softcapping: Annotated[float, msgspec.Meta(gt=0)] = 50.0
  rope_theta: float = 10_000.0
  rope_parameters: RopeParameters | None = None
  hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

  def __post_init__(self) -> None:
    super().__post_init__()
    _require(self, query_pre_attn_scalar=self.head_dim)
    if self.rope_parameters:
      msgspec.structs.force_setattr(self, "rope_theta", self.rope_parameters.rope_theta)


class TextConfig(msgspec.Struct, frozen=True):
  """T5Gemma's `config.json`. Its decoder is not used."""

  encoder: GemmaConfig
