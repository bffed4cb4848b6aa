"""`python -m tests.ace_tiny.kernels.gpu.lowering TARGET WHAT PRECISION` compiles for an absent GPU, and prints JSON."""

import json
import sys
import types

import numpy as np
from tinygrad import Device, Tensor
from tinygrad.device import Compiler

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.engine.denoiser import Denoiser
from ace_tiny.engine.dit_input import DitInput
from ace_tiny.kernels import internals
from ace_tiny.kernels.convolution import Conv1d
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.kernels.plain import Snake
from ace_tiny.models.weights import Weights
from ace_tiny.sampling.sampler import Sampling


def full_size(ops):
  """The DiT's windowed attention and the matmul after it, and the VAE's widest halo. Only our kernels are compiled."""
  programs, compiler = [], Device.default.renderer.compiler
  internals.call_gpu = lambda program, shape, inputs: programs.append(program) or Tensor.empty(*shape)
  q, k = (Tensor.empty(heads, 512, 128, dtype=ops.operand) for heads in (16, 8))
  mixed = ops.attention(q, k, k, Tensor.empty(1, dtype="int32"), 128, 128)
  ops.linear(mixed, ops.matrix(np.zeros((2048, 2048), np.float32)), gate=mixed[0], residual=mixed)
  channels = Tensor.empty(128)
  Conv1d(ops, np.zeros((128, 128, 7), np.float32), np.zeros(128), dilation=9)(Tensor.empty(88320, 128), Snake(channels, channels))
  sources = [program.src[2].arg for program in programs]
  return [{"source": source, "binary": compiler.compile(source).decode("latin-1")} for source in sources]


def miniature_step(ops):
  """The kernels in each submission of a second sampler step, and the number of layers."""
  dit = locate(ModelChoice("miniature")).dit
  denoiser = Denoiser(Weights(dit, ops, "decoder."), dit.config)
  noise, context, condition = [np.zeros(shape, np.float32) for shape in [(250, 64), (250, 128), (40, dit.config.hidden_size)]]
  ends = []
  with internals.watch_launches() as submissions:
    denoiser.sample(DitInput(context, condition), noise, Sampling(steps=2), on_step=lambda *_: ends.append(len(submissions)))
  step = [[launch.name for launch in launches if launch.tensor_cores] for launches in submissions[slice(*ends)]]
  return {"submissions": step, "layers": dit.config.num_hidden_layers}


if __name__ == "__main__":
  sys.modules["tinygrad.runtime.ops_metal"] = types.SimpleNamespace(MetalCompiler=Compiler)  # Apple's exists only on macOS.
  target, what, precision = sys.argv[1:]
  internals.make_default(target)
  print(json.dumps(globals()[what](open_kernels(precision, "tuned"))))
