"""The name and shape of every tensor that Stable Audio 3's configs imply, without the `model.` that begins some names."""

from ace_tiny.checkpoint.sa3.config import (
  FOURIER_FEATURES,
  MIN_ROTATED,
  AutoencoderConfig,
  DitConfig,
  GemmaConfig,
  ModelConfig,
  ResamplerConfig,
)
from ace_tiny.checkpoint.tensor_shapes import Shapes

DIT, AUTOENCODER = "model", "pretransform.model"
PADDING = "conditioner.conditioners.prompt.padding_embedding"
DURATION = "conditioner.conditioners.seconds_total.embedder.embedding.1"
GEMMA_NORMS = ("pre_self_attn", "post_self_attn", "pre_feedforward", "post_feedforward")


def _under(prefix: str, shapes: Shapes) -> Shapes:
  return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _linear(name: str, outputs: int, inputs: int, *, bias: bool = False) -> Shapes:
  return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def _mlp(name: str, inputs: int, width: int, outputs: int, *, bias: bool) -> Shapes:
  return _linear(f"{name}.0", width, inputs, bias=bias) | _linear(f"{name}.2", outputs, width, bias=bias)


def _feed_forward(width: int, factor: float) -> Shapes:
  inner = int(width * factor)
  return _linear("ff.ff.0.proj", 2 * inner, width, bias=True) | _linear("ff.ff.2", width, inner, bias=True)


def dit_shapes(config: DitConfig) -> Shapes:
  width, channels, extra = config.embed_dim, config.io_channels, config.attn_kwargs.differential
  attention = _linear("to_out", width, width) | {f"{part}_norm.gamma": (config.head_dim,) for part in "qk"}
  layer = (
    {f"{norm}_norm.gamma": (width,) for norm in ("pre", "cross_attend", "ff")}
    | _under("self_attn", _linear("to_qkv", (3 + 2 * extra) * width, width) | attention)
    | _under("cross_attn", _linear("to_q", (1 + extra) * width, width) | _linear("to_kv", (2 + extra) * width, width) | attention)
    | _feed_forward(width, config.ff_kwargs.mult)
    | _mlp("to_local_embed", channels + 1, width, width, bias=True)
    | {"to_scale_shift_gate": (6 * width,)}
  )
  transformer = (
    _linear("project_in", width, channels)
    | _linear("project_out", channels, width)
    | _mlp("global_cond_embedder", width, width, 6 * width, bias=True)
    | {"memory_tokens": (config.num_memory_tokens, width)}
    | {"rotary_pos_emb.inv_freq": (max(config.head_dim // 2, MIN_ROTATED) // 2,)}
  )
  for i in range(config.depth):
    transformer |= _under(f"layers.{i}", layer)
  return (
    _mlp("to_timestep_embed", config.timestep_features_dim, width, width, bias=True)
    | _mlp("to_cond_embed", config.cond_token_dim, width, width, bias=False)
    | _mlp("to_global_embed", config.cond_token_dim, width, width, bias=False)
    | {f"{side}process_conv.weight": (channels, channels, 1) for side in ("pre", "post")}
    | _under("transformer", transformer)
  )


def _resampler_shapes(config: ResamplerConfig, outputs: int, inputs: int) -> Shapes:
  width, size = config.width, config.dim_heads
  layer = _linear("self_attn.to_qkv", 5 * width, width) | _linear("self_attn.to_out", width, width)
  for norm, values in {"pre_norm": width, "self_attn.q_norm": size, "self_attn.k_norm": size, "ff_norm": width}.items():
    layer |= _under(norm, {"alpha": (1,), "gamma": (values,), "beta": (values,)})
  layer |= _feed_forward(width, config.ff_mult) | {"rope.inv_freq": (size // 4,)}

  taps = 3 if config.conv_mapping else 1
  shapes = _under("mapping", {"weight_g": (outputs, 1, 1), "weight_v": (outputs, inputs, taps), "bias": (outputs,)})
  for i in range(config.depth):
    shapes |= _under(f"transformers.{i}", layer)
  return shapes | {"new_tokens": (1, 1, width)}


def autoencoder_shapes(config: AutoencoderConfig) -> Shapes:
  encoder, decoder = config.encoder.config, config.decoder.config
  channels = decoder.latent_dim
  bottleneck: Shapes = {"scaling_factor": (1, channels, 1), "bias": (1, channels, 1), "noise_scaling_factor": (1, 0, 1)}
  return (
    _under("encoder.layers.0", _resampler_shapes(encoder, encoder.width, config.patch_width))
    | _linear("encoder.layers.2", channels, encoder.width, bias=True)
    | _under("bottleneck", bottleneck | ({"running_std": (1,)} if config.bottleneck.config.auto_scale else {}))
    | _linear("decoder.layers.1", decoder.width, channels, bias=True)
    | _under("decoder.layers.3", _resampler_shapes(decoder, config.patch_width, decoder.width))
  )


def model_shapes(config: ModelConfig) -> Shapes:
  width = config.dit.cond_token_dim
  conditioner = {PADDING: (width,)} | _linear(DURATION, width, FOURIER_FEATURES, bias=True)
  return _under(DIT, dit_shapes(config.dit)) | _under(AUTOENCODER, autoencoder_shapes(config.autoencoder)) | conditioner


def text_shapes(config: GemmaConfig) -> Shapes:
  width, inner = config.hidden_size, config.intermediate_size
  queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
  layer: Shapes = {f"{norm}_layernorm.weight": (width,) for norm in GEMMA_NORMS}
  for name, sizes in {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}.items():
    layer |= _linear(f"self_attn.{name}_proj", *sizes)
  for name, sizes in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
    layer |= _linear(f"mlp.{name}_proj", *sizes)

  shapes: Shapes = {"embed_tokens.weight": (config.vocab_size, width), "norm.weight": (width,)}
  for i in range(config.num_hidden_layers):
    shapes |= _under(f"layers.{i}", layer)
  return _under("encoder", shapes)
