"""Without a GPU: with the plain kernels, each kind of matmul in a full-size DiT reaches the tensor cores, at ragged lengths."""

import subprocess
import sys

from tests.material import ROOT

MATMULS = 4  # gate/up, down, and two in the attention

KERNELS = """
import numpy as np
from ace_tiny.kernels import internals
from ace_tiny.kernels.devices import open_kernels
from tinygrad import Tensor

internals.make_default("MOCK+NULL:PTX:sm_89")
tokens, ops = 188, open_kernels("auto", "plain")
gate_up, down = ops.matrix(np.zeros((12288, 2048), np.float16), swiglu=True), ops.matrix(np.zeros((2048, 6144), np.float16))
q, k, v = (Tensor.empty(heads, tokens, 128) for heads in (16, 8, 8))
x = ops.attention(q, k, v, ops.tensor(np.int32([tokens])), behind=128, ahead=128)
out = ops.linear(ops.swiglu(x, gate_up), down, gate=Tensor.empty(2048), residual=x)
print(sum(launch.tensor_cores for launch in internals.launches_of(out)))
"""


def test_matmuls_on_tensor_cores():
  assert int(subprocess.check_output([sys.executable, "-c", KERNELS], cwd=ROOT)) == MATMULS
