"""The name and shape of every tensor that a config calls for."""

from itertools import pairwise

from ace_tiny.checkpoint.config import DitConfig, StackConfig, TextConfig, VaeConfig

Shapes = dict[str, tuple[int, ...]]

TIME_FEATURES = 256


def _prefixed(prefix: str, shapes: Shapes) -> Shapes:
  return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _linear(name: str, outputs: int, inputs: int) -> Shapes:
  return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _attention(c: StackConfig) -> Shapes:
  queries, keys = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
  return {
    "q_proj.weight": (queries, c.hidden_size),
    "k_proj.weight": (keys, c.hidden_size),
    "v_proj.weight": (keys, c.hidden_size),
    "o_proj.weight": (c.hidden_size, queries),
    "q_norm.weight": (c.head_dim,),
    "k_norm.weight": (c.head_dim,),
  }


def _layers(c: StackConfig, norms: tuple[str, ...], extra: Shapes) -> Shapes:
  layer = _prefixed("self_attn", _attention(c)) | {f"{norm}.weight": (c.hidden_size,) for norm in norms} | extra
  layer["mlp.gate_proj.weight"] = layer["mlp.up_proj.weight"] = (c.intermediate_size, c.hidden_size)
  layer["mlp.down_proj.weight"] = (c.hidden_size, c.intermediate_size)
  return {f"layers.{i}.{name}": shape for i in range(c.num_hidden_layers) for name, shape in layer.items()}


def _stack(c: StackConfig) -> Shapes:
  return _layers(c, ("input_layernorm", "post_attention_layernorm"), {}) | {"norm.weight": (c.hidden_size,)}


def text_shapes(c: TextConfig) -> Shapes:
  """The tensors of a text encoder or a planner."""
  return {"embed_tokens.weight": (c.vocab_size, c.hidden_size)} | _stack(c)


def dit_shapes(c: DitConfig) -> Shapes:
  """The tensors of the DiT's file, with its condition encoders and its audio tokenizer."""
  width = c.hidden_size
  condition = c.condition_width
  latent = c.audio_acoustic_hidden_dim

  def encoder(layers: int, inputs: int) -> Shapes:
    return _linear("embed_tokens", condition, inputs) | _stack(c.encoder(layers))

  time = _linear("linear_1", width, TIME_FEATURES) | _linear("linear_2", width, width) | _linear("time_proj", 6 * width, width)
  modulated = _prefixed("cross_attn", _attention(c)) | {"scale_shift_table": (1, 6, width)}
  decoder = {
    **_layers(c, ("self_attn_norm", "cross_attn_norm", "mlp_norm"), modulated),
    **_prefixed("time_embed", time),
    **_prefixed("time_embed_r", time),
    **_linear("condition_embedder", width, condition),
    "proj_in.1.weight": (width, c.in_channels, c.patch_size),
    "proj_in.1.bias": (width,),
    "proj_out.1.weight": (width, latent, c.patch_size),
    "proj_out.1.bias": (latent,),
    "norm_out.weight": (width,),
    "scale_shift_table": (1, 2, width),
  }
  pooler = encoder(c.num_attention_pooler_hidden_layers, condition)
  token = {"special_token": (1, 1, condition)}
  return {
    **_prefixed("decoder", decoder),
    **_prefixed("encoder.lyric_encoder", encoder(c.num_lyric_encoder_hidden_layers, c.text_hidden_dim)),
    **_prefixed("encoder.timbre_encoder", encoder(c.num_timbre_encoder_hidden_layers, c.timbre_hidden_dim) | token),
    "encoder.text_projector.weight": (condition, c.text_hidden_dim),
    **_linear("tokenizer.audio_acoustic_proj", condition, latent),
    **_prefixed("tokenizer.attention_pooler", pooler | token),
    **_linear("tokenizer.quantizer.project_in", len(c.fsq_input_levels), c.fsq_dim),
    **_linear("tokenizer.quantizer.project_out", c.fsq_dim, len(c.fsq_input_levels)),
    **_prefixed(
      "detokenizer", pooler | _linear("proj_out", latent, condition) | {"special_tokens": (1, c.pool_window_size, condition)}
    ),
    "null_condition_emb": (1, 1, condition),
  }


def _conv(name: str, shape: tuple[int, int, int], biases: int) -> Shapes:
  return {f"{name}.weight_v": shape, f"{name}.weight_g": (shape[0], 1, 1)} | ({f"{name}.bias": (biases,)} if biases else {})


def _snake(name: str, channels: int) -> Shapes:
  return {f"{name}.alpha": (1, channels, 1), f"{name}.beta": (1, channels, 1)}


def _residual_units(n: int) -> Shapes:
  unit = _snake("snake1", n) | _conv("conv1", (n, n, 7), n) | _snake("snake2", n) | _conv("conv2", (n, n, 1), n)
  return {f"res_unit{i}.{name}": shape for i in (1, 2, 3) for name, shape in unit.items()}


def vae_shapes(c: VaeConfig) -> Shapes:
  """The tensors of the VAE's encoder and decoder."""
  widths = [c.encoder_hidden_size * multiple for multiple in (1, *c.channel_multiples)]
  encoder = _conv("conv1", (widths[0], c.audio_channels, 7), widths[0])
  for i, ((n, m), stride) in enumerate(zip(pairwise(widths), c.downsampling_ratios, strict=True)):
    encoder |= _prefixed(f"block.{i}", _residual_units(n) | _snake("snake1", n) | _conv("conv1", (m, n, 2 * stride), m))
  encoder |= _snake("snake1", widths[-1]) | _conv("conv2", (c.encoder_hidden_size, widths[-1], 3), c.encoder_hidden_size)

  widths = [c.decoder_channels * multiple for multiple in reversed((1, *c.channel_multiples))]
  decoder = _conv("conv1", (widths[0], c.decoder_input_channels, 7), widths[0])
  for i, ((n, m), stride) in enumerate(zip(pairwise(widths), reversed(c.downsampling_ratios), strict=True)):
    decoder |= _prefixed(f"block.{i}", _snake("snake1", n) | _conv("conv_t1", (n, m, 2 * stride), m) | _residual_units(m))
  decoder |= _snake("snake1", widths[-1]) | _conv("conv2", (c.audio_channels, widths[-1], 7), 0)
  return _prefixed("encoder", encoder) | _prefixed("decoder", decoder)
