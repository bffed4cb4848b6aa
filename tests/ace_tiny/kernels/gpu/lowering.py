"""`python -m tests.ace_tiny.kernels.gpu.lowering TARGET WHAT PRECISION [NAME...]` compiles for an absent GPU, and prints JSON."""

import json
import sys
import types

import numpy as np
from tinygrad.device import Compiler

from ace_tiny.checkpoint.locate import locate
from ace_tiny.checkpoint.model_choice import ModelChoice
from ace_tiny.engine.denoiser import Denoiser
from ace_tiny.engine.dit_input import DitInput
from ace_tiny.kernels import internals
from ace_tiny.kernels.devices import open_kernels
from ace_tiny.models.weights import Weights
from ace_tiny.sampling.sampler import Sampling
from evidence.lowering.instruction_counts import counts_of, workloads


def full_size(ops, *names):
  """For each of these workloads, how many kernels it launches, and the source of the last."""
  launches = {name: internals.launches_of(workloads(ops)[name]()) for name in names}
  return {name: {"launches": len(each), "source": each[-1].source} for name, each in launches.items()}


def counted(ops, *names):
  """The same, with the counts of the machine code."""
  return {name: kernel | vars(counts_of(kernel["source"])) for name, kernel in full_size(ops, *names).items()}


def miniature_step(ops):
  """The kernels in each submission of a second sampler step, and the number of layers."""
  dit = locate(ModelChoice("miniature")).dit
  denoiser = Denoiser(Weights(dit, ops, "decoder."), dit.config)
  noise, context, condition = [np.zeros(shape, np.float32) for shape in [(250, 64), (250, 128), (40, dit.config.hidden_size)]]
  ends = []
  with internals.watch_launches() as submissions:
    denoiser.sample(DitInput(context, condition), noise, Sampling(steps=2), on_step=lambda *_: ends.append(len(submissions)))
  step = [[launch.name for launch in launches] for launches in submissions[slice(*ends)]]
  return {"submissions": step, "layers": dit.config.num_hidden_layers}


if __name__ == "__main__":
  sys.modules["tinygrad.runtime.ops_metal"] = types.SimpleNamespace(MetalCompiler=Compiler)  # Apple's exists only on macOS.
  target, what, precision, *names = sys.argv[1:]
  internals.make_default(target)
  print(json.dumps(globals()[what](open_kernels(precision, "tuned"), *names)))
