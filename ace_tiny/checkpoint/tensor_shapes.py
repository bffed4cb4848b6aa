"""The name and shape of every tensor that a config calls for."""

from itertools import pairwise

from ace_tiny.checkpoint.config import DitConfig, StackConfig, TextConfig, VaeConfig

Shapes = dict[str, tuple[int, ...]]

TIME_FEATURES = 256


def _under(prefix: str, shapes: Shapes) -> Shapes:
  return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _affine(name: str, outputs: int, inputs: int) -> Shapes:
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
  layer = _under("self_attn", _attention(c)) | {f"{norm}.weight": (c.hidden_size,) for norm in norms} | extra
  layer["mlp.gate_proj.weight"] = layer["mlp.up_proj.weight"] = (c.intermediate_size, c.hidden_size)
  layer["mlp.down_proj.weight"] = (c.hidden_size, c.intermediate_size)
  return {f"layers.{i}.{name}": shape for i in range(c.num_hidden_layers) for name, shape in layer.items()}


def _stack(c: StackConfig) -> Shapes:
  return _layers(c, ("input_layernorm", "post_attention_layernorm"), {}) | {"norm.weight": (c.hidden_size,)}


def text_shapes(c: TextConfig) -> Shapes:
  return {"embed_tokens.weight": (c.vocab_size, c.hidden_size)} | _stack(c)


def dit_shapes(c: DitConfig) -> Shapes:
  width, narrow, latent = c.hidden_size, c.condition_width, c.audio_acoustic_hidden_dim

  def encoder(layers: int, inputs: int) -> Shapes:
    return _affine("embed_tokens", narrow, inputs) | _stack(c.encoder(layers))

  time = _affine("linear_1", width, TIME_FEATURES) | _affine("linear_2", width, width) | _affine("time_proj", 6 * width, width)
  modulated = _under("cross_attn", _attention(c)) | {"scale_shift_table": (1, 6, width)}
  decoder = {
    **_layers(c, ("self_attn_norm", "cross_attn_norm", "mlp_norm"), modulated),
    **_under("time_embed", time),
    **_under("time_embed_r", time),
    **_affine("condition_embedder", width, narrow),
    "proj_in.1.weight": (width, c.in_channels, c.patch_size),
    "proj_in.1.bias": (width,),
    "proj_out.1.weight": (width, latent, c.patch_size),
    "proj_out.1.bias": (latent,),
    "norm_out.weight": (width,),
    "scale_shift_table": (1, 2, width),
  }
  pooler, token = encoder(c.num_attention_pooler_hidden_layers, narrow), {"special_token": (1, 1, narrow)}
  return {
    **_under("decoder", decoder),
    **_under("encoder.lyric_encoder", encoder(c.num_lyric_encoder_hidden_layers, c.text_hidden_dim)),
    **_under("encoder.timbre_encoder", encoder(c.num_timbre_encoder_hidden_layers, c.timbre_hidden_dim) | token),
    "encoder.text_projector.weight": (narrow, c.text_hidden_dim),
    **_affine("tokenizer.audio_acoustic_proj", narrow, latent),
    **_under("tokenizer.attention_pooler", pooler | token),
    **_affine("tokenizer.quantizer.project_in", len(c.fsq_input_levels), c.fsq_dim),
    **_affine("tokenizer.quantizer.project_out", c.fsq_dim, len(c.fsq_input_levels)),
    **_under("detokenizer", pooler | _affine("proj_out", latent, narrow) | {"special_tokens": (1, c.pool_window_size, narrow)}),
    "null_condition_emb": (1, 1, narrow),
  }


def _conv(name: str, shape: tuple[int, int, int], biases: int) -> Shapes:
  return {f"{name}.weight_v": shape, f"{name}.weight_g": (shape[0], 1, 1)} | ({f"{name}.bias": (biases,)} if biases else {})


def _snake(name: str, channels: int) -> Shapes:
  return {f"{name}.alpha": (1, channels, 1), f"{name}.beta": (1, channels, 1)}


def _residual_units(n: int) -> Shapes:
  unit = _snake("snake1", n) | _conv("conv1", (n, n, 7), n) | _snake("snake2", n) | _conv("conv2", (n, n, 1), n)
  return {f"res_unit{i}.{name}": shape for i in (1, 2, 3) for name, shape in unit.items()}


def vae_shapes(c: VaeConfig) -> Shapes:
  widths = [c.encoder_hidden_size * multiple for multiple in (1, *c.channel_multiples)]
  encoder = _conv("conv1", (widths[0], c.audio_channels, 7), widths[0])
  for i, ((n, m), stride) in enumerate(zip(pairwise(widths), c.downsampling_ratios, strict=True)):
    encoder |= _under(f"block.{i}", _residual_units(n) | _snake("snake1", n) | _conv("conv1", (m, n, 2 * stride), m))
  encoder |= _snake("snake1", widths[-1]) | _conv("conv2", (c.encoder_hidden_size, widths[-1], 3), c.encoder_hidden_size)

  widths = [c.decoder_channels * multiple for multiple in reversed((1, *c.channel_multiples))]
  decoder = _conv("conv1", (widths[0], c.decoder_input_channels, 7), widths[0])
  for i, ((n, m), stride) in enumerate(zip(pairwise(widths), reversed(c.downsampling_ratios), strict=True)):
    decoder |= _under(f"block.{i}", _snake("snake1", n) | _conv("conv_t1", (n, m, 2 * stride), m) | _residual_units(m))
  decoder |= _snake("snake1", widths[-1]) | _conv("conv2", (c.audio_channels, widths[-1], 7), 0)
  return _under("encoder", encoder) | _under("decoder", decoder)
