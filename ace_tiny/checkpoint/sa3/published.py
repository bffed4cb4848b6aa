"""The published Stable Audio 3 models: their repositories, files and sizes."""

from typing import Any

from ace_tiny.checkpoint.model_choice import SA3_CONFIG_FILE

ConfigJson = dict[str, Any]

REPOSITORY_PREFIX = "stabilityai/stable-audio-3-"
CONFIG_FILE, WEIGHTS_FILE, TEXT_FOLDER = SA3_CONFIG_FILE, "model.safetensors", "t5gemma-b-b-ul2"
TEXT_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")

SAMPLE_RATE = 44_100


def model_config(variant: str, *, miniature: bool = False) -> ConfigJson:
  """A variant's `model_config.json`, as far as it decides what is computed. A miniature has the same parts, but small."""
  is_medium = variant.startswith("medium")
  width, depth, heads = (128, 2, 2) if miniature else (1536, 24, 24) if is_medium else (1024, 20, 16)
  channels, text_width = (24, 48) if miniature else (256, 768)

  resampler: ConfigJson = {"c_mults": [6], "strides": [16], "latent_dim": channels, "dim_heads": 64, "variable_stride": True}
  if is_medium:
    resampler |= {"channels": 256, "transformer_depths": [12], "sliding_window": [1, 1]}
    decoder: ConfigJson = {"sinusoidal_blocks": [3 if miniature else 8]}
  else:
    resampler |= {"channels": 128, "transformer_depths": [6], "chunk_size": 32, "chunk_midpoint_shift": True}
    decoder = {"sinusoidal_blocks": [0], "conv_mapping": True}
  if miniature:
    resampler |= {"channels": 32, "c_mults": [2], "dim_heads": 32, "transformer_depths": [4], "ff_mult": 1.5}
  autoencoder = {
    "pretransform": {"type": "patched", "config": {"patch_size": 256, "channels": 2}},
    "encoder": {"type": "taae_v2", "config": resampler | {"in_channels": 512}},
    "decoder": {"type": "taae_v2", "config": resampler | decoder | {"out_channels": 512}},
    "bottleneck": {"type": "softnorm", "config": {"dim": channels, "auto_scale": True}},
    "latent_dim": channels,
    "downsampling_ratio": 4096,
    "io_channels": 2,
  }

  prompt = {"max_length": 256, "padding_mode": "learned", "repo_id": REPOSITORY_PREFIX + variant, "subfolder": TEXT_FOLDER}
  conditioners = [
    {"id": "prompt", "type": "t5gemma", "config": prompt},
    {"id": "seconds_total", "type": "number", "config": {"min_val": 0, "max_val": 384, "fourier_features_type": "expo"}},
  ]
  dit = {
    **{"io_channels": channels, "embed_dim": width, "depth": depth, "num_heads": heads},
    **{"cond_token_dim": text_width, "global_cond_dim": text_width, "local_add_cond_dim": channels + 1},
    **{"global_cond_type": "adaLN", "timestep_features_type": "expo", "norm_type": "rms_norm"},
    "attn_kwargs": {"qk_norm": "rms", "differential": is_medium},
    "norm_kwargs": {"force_fp32": True},
    "ff_kwargs": {"mult": 1.5 if miniature else 4.0},
    "num_memory_tokens": 6 if miniature else 64,
  }
  diffusion = {
    "type": "dit",
    "diffusion_objective": "rectified_flow" if variant.endswith("-base") else "rf_denoiser",
    "cross_attention_cond_ids": ["prompt", "seconds_total"],
    "global_cond_ids": ["seconds_total"],
    "local_add_cond_ids": ["inpaint_mask", "inpaint_masked_input"],
    "config": dit,
  }
  return {
    "model_type": "diffusion_cond_inpaint",
    "sample_size": 16_777_216 if is_medium else 5_292_032,
    "sample_rate": SAMPLE_RATE,
    "audio_channels": 2,
    "model": {
      "pretransform": {"type": "autoencoder", "config": autoencoder},
      "conditioning": {"cond_dim": text_width, "configs": conditioners},
      "diffusion": diffusion,
      "io_channels": channels,
    },
  }


def text_config(*, miniature: bool = False) -> ConfigJson:
  """The text encoder's `config.json`."""
  width, inner, depth, heads, size, tokens = (48, 80, 2, 3, 16, 384) if miniature else (768, 2048, 12, 12, 64, 256_000)
  stack = {
    **{"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "vocab_size": tokens},
    **{"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": size, "query_pre_attn_scalar": size},
    **{"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "attn_logit_softcapping": 50.0, "sliding_window": 4096},
  }
  return {"model_type": "t5gemma", "vocab_size": tokens, "encoder": stack, "decoder": stack}
