"""The sizes of the three networks, as the fields of each `config.json` that differ from the published model's."""

from ace_tiny.checkpoint import published

WIDTH = 192  # of the DiT, and so of a row of its condition
DIT_LAYERS, TEXT_LAYERS, TEXT_WIDTH = 5, 3, 64

DIT = published.DIT_CONFIGS[published.TURBO] | {
  "hidden_size": WIDTH,  # more than a token's 128 values, or the noise could not pass through to the velocity
  "intermediate_size": 2 * WIDTH,
  "num_hidden_layers": DIT_LAYERS,
  "num_attention_heads": 3,
  "num_key_value_heads": 3,
  "head_dim": 64,
  "rope_theta": 100,  # This packs the rotary frequencies where beats, bars and phrases are, so that a head can tune to one.
  "layer_types": ["sliding_attention"] * DIT_LAYERS,  # No layer meets a distance that it has not learned, at any length.
  "sliding_window": 256,
  # Euler steps keep the first step's guess at where the far beats fall. Fresh noise at each step corrects it, but also
  # fills in the fade at a window's end, so a new piece keeps the turbo model's settings.
  "repaint_sampling": {"solver": "sde", "steps": 32, "shift": 14},
  "fsq_dim": WIDTH,
  "text_hidden_dim": TEXT_WIDTH,
  "num_lyric_encoder_hidden_layers": 1,
  "num_timbre_encoder_hidden_layers": 1,
  "num_attention_pooler_hidden_layers": 1,
}
TEXT = published.TEXT_CONFIG | {
  "hidden_size": TEXT_WIDTH,
  "intermediate_size": 3 * TEXT_WIDTH,
  "num_hidden_layers": TEXT_LAYERS,
  "num_attention_heads": 4,
  "num_key_value_heads": 4,
  "head_dim": 32,
  "rope_theta": 10_000,
}
VAE = published.VAE_CONFIG | {"decoder_channels": 64, "channel_multiples": [1, 1, 1], "downsampling_ratios": [4, 8, 60]}
