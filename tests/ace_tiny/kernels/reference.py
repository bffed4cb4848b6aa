"""The operations as their textbook definitions, in NumPy and FP64."""

import gguf
import numpy as np

from ace_tiny.kernels.quantization import Blocks


def normal(*shape, seed=0, scale=1.0):
  return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def random_blocks(kind, rows, inputs):
  """Any bytes are a ggml block, so long as its FP16 scales are finite. The gguf package says what they are worth."""
  values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
  data = np.random.default_rng([rows, inputs]).integers(256, size=(rows, inputs // values, size), dtype=np.uint8)
  for place in {"Q8_0": [0], "Q6_K": [104]}.get(kind, [0, 1]):
    data.view(np.float16)[..., place] = normal(*data.shape[:2], seed=place, scale=1e-3)
  data = data.reshape(rows, -1)
  return Blocks(kind, data), gguf.dequantize(data, gguf.GGMLQuantizationType[kind]).astype(np.float64)


def snake(x, frequency, amplitude):
  return x + amplitude * np.sin(frequency * x.astype(np.float64)) ** 2


def conv1d(x, weight, bias, *, stride=1, dilation=1, padding=0):
  """x is [time, in] and weight [out, in, size]."""
  x, size = np.pad(x.astype(np.float64), ((padding, padding), (0, 0))), weight.shape[2]
  starts = np.arange(0, len(x) - (size - 1) * dilation, stride)
  return bias + sum(x[starts + k * dilation] @ weight[:, :, k].T for k in range(size))


def conv_transpose1d(x, weight, bias, stride):
  """weight is [in, out, 2 * stride], and the padding stride / 2."""
  out = np.zeros(((len(x) + 1) * stride, weight.shape[1]))
  for k in range(2 * stride):
    out[k : k + len(x) * stride : stride] += x.astype(np.float64) @ weight[:, :, k]
  return out[stride // 2 : -(stride // 2)] + bias


def rms_norm(x, gain):
  return x / np.sqrt(np.mean(np.square(x, dtype=np.float64), -1, keepdims=True) + 1e-6) * gain


def attention(q, k, v, length, behind=10**6, ahead=10**6):
  """q is [heads, queries, size], k and v [groups, keys, size]. Every query must see a key."""
  out = np.zeros((q.shape[1], len(q), q.shape[2]))
  for head, t in np.ndindex(q.shape[:2]):
    group, seen = head // (len(q) // len(k)), slice(max(0, t - behind), min(length, t + ahead + 1))
    scores = k[group, seen].astype(np.float64) @ q[head, t] / np.sqrt(q.shape[2])
    weights = np.exp(scores - scores.max())
    out[t, head] = weights / weights.sum() @ v[group, seen]
  return out.reshape(len(out), -1)
