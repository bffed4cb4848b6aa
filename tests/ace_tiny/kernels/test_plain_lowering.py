"""Without a GPU: with the plain kernels, every matmul of a full-size DiT block reaches the tensor cores, at ragged lengths."""

import subprocess
import sys

from tests.material import ROOT

# Joined q/k/v, the output, the cross-attention's query and output, gate/up and down; and two in each attention.
MATMULS = 10

BLOCK = """
import types, msgspec, numpy as np
from ace_tiny.checkpoint.config import DitConfig
from ace_tiny.checkpoint.tensor_shapes import dit_shapes
from ace_tiny.checkpoint.published import TURBO_CONFIG
from ace_tiny.models.ace.dit import DitLayer, TimeConditioning
from ace_tiny.models.layers import Positions
from ace_tiny.models.weights import Weights
from ace_tiny.kernels import internals
from ace_tiny.kernels.devices import open_kernels
from tinygrad import Tensor, dtypes

internals.make_default("MOCK+NULL:PTX:sm_89")
tokens, rows, config, ops = 188, 243, msgspec.convert(TURBO_CONFIG, DitConfig), open_kernels("auto", "plain")
shapes = dit_shapes(config)
zeros = types.SimpleNamespace(shapes=shapes, read=lambda name: np.zeros(shapes[name], np.float16), is_blocks=lambda _: False)
layer = DitLayer(Weights(zeros, ops, "decoder.layers.0."), config, config.window(0))
positions, memory = Positions.of(ops, config, tokens, tokens), [Tensor.empty(8, rows, 128, dtype=dtypes.half) for _ in "kv"]
time = TimeConditioning(Tensor.empty(2048), Tensor.empty(6, 2048))
out = layer(Tensor.empty(tokens, 2048), time, positions, memory, positions.length)
print(sum(launch.tensor_cores for launch in internals.launches_of(out)))
"""


def test_matmuls_on_tensor_cores():
  assert int(subprocess.check_output([sys.executable, "-c", BLOCK], cwd=ROOT)) == MATMULS
