"""The miniature planner by the book: Qwen3 in NumPy and FP64 with no cache, on text that its own tokenizer file encodes."""

import ml_dtypes  # noqa: F401 (it teaches NumPy BF16)
import numpy as np
import tokenizers
from safetensors.numpy import load_file

from tests.ace_tiny.kernels.reference import attention, rms_norm
from tests.material import MINIATURE

FOLDER = MINIATURE / "acestep-5Hz-lm-0.6B"
TOKENIZER = tokenizers.Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
WEIGHTS = {name.removeprefix("model."): w.astype(np.float64) for name, w in load_file(FOLDER / "model.safetensors").items()}
FIRST_CODE, LAYERS, HEAD = TOKENIZER.token_to_id("<|audio_code_0|>"), 2, 32
GENERATE = "Generate audio semantic tokens based on the given conditions:"


def ids(text):
  return TOKENIZER.encode(text, add_special_tokens=False).ids


def chat(instruction, user):
  system = f"<|im_start|>system\n# Instruction\n{instruction}\n\n<|im_end|>\n"
  return f"{system}<|im_start|>user\n{user}<|im_end|>\n<|im_start|>assistant\n"


def logits(tokens):
  """At every position."""
  x = WEIGHTS["embed_tokens.weight"][tokens]
  for i in range(LAYERS):
    x = _layer(x, {name.split(".")[-2]: w for name, w in WEIGHTS.items() if name.startswith(f"layers.{i}.")})
  return rms_norm(x, WEIGHTS["norm.weight"]) @ WEIGHTS["embed_tokens.weight"].T


def _layer(x, w):
  h = rms_norm(x, w["input_layernorm"])
  q, k, v = ((h @ w[f"{name}_proj"].T).reshape(len(x), -1, HEAD).swapaxes(0, 1) for name in "qkv")
  x = x + attention(_turned(rms_norm(q, w["q_norm"])), _turned(rms_norm(k, w["k_norm"])), v, len(x), ahead=0) @ w["o_proj"].T
  h = rms_norm(x, w["post_attention_layernorm"])
  gate = h @ w["gate_proj"].T
  return x + (gate / (1 + np.exp(-gate)) * (h @ w["up_proj"].T)) @ w["down_proj"].T


def _turned(x):
  first, second = np.split(x, 2, axis=-1)
  turned = (first + 1j * second) * np.exp(1j * np.outer(np.arange(x.shape[1]), 1e6 ** -(np.arange(0, HEAD, 2) / HEAD)))
  return np.concatenate([turned.real, turned.imag], axis=-1)
