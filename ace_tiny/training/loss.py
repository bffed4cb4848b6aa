"""The loss of a batch and its gradients, through the DiT that generates.

The forward pass keeps only each layer's input. The backward pass goes layer by layer: it transposes that layer's weights once
for the whole batch, then runs each example through the layer again and back. Each part is a captured graph that all layers share.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.engine.denoiser import Denoiser
from ace_tiny.engine.padding import padded
from ace_tiny.kernels.gradients.autograd import GradientTape, RecordingKernels
from ace_tiny.kernels.matrix import Matrix
from ace_tiny.kernels.plain import Kernels
from ace_tiny.models.ace.dit import DitLayer, TimeConditioning
from ace_tiny.models.layers import Positions
from ace_tiny.training.adapted_weights import AdaptedWeights, Adapters
from ace_tiny.training.lora import Lora
from ace_tiny.training.objective import Example

Shape = tuple[int, int]  # the frames and the rows of condition to which an example is padded

# F frames, C latent channels, X context channels, T tokens, S condition rows, W model width


@dataclass(frozen=True)
class LossInputs:
  """What every layer reads of one example."""

  time: TimeConditioning
  positions: Positions
  condition_SW: Tensor
  rows: Tensor


@dataclass(frozen=True)
class Pass:
  scene: LossInputs
  hidden: list[Tensor]  # The input of each layer, and the last one's output. The backward pass overwrites each with its gradient.
  velocity_FC: Tensor
  real_F1: Tensor  # 1 before the padding
  values: int  # how many of them the loss is the mean of


class LossFunction:
  def __init__(self, checkpoint: Checkpoint, ops: Kernels, lora: Lora, shapes: Sequence[Shape] = ()):
    """An example is padded to the first of `shapes` that holds it, so that few graphs are needed."""
    self._config, self._silence, self._shapes = checkpoint.dit.config, checkpoint.silence, shapes
    self._ops, self.adapters = RecordingKernels(ops, GradientTape()), Adapters(ops, lora.rank, lora.alpha)
    weights = AdaptedWeights(checkpoint.dit, self._ops, "decoder.", adapters=self.adapters, factors=lora.factors)
    self.denoiser = Denoiser(weights, self._config)  # It samples with the adapters as they are at that moment.
    self._dit, self.gradients = self.denoiser.dit, self.adapters.zeros()
    self._enter, self._forward, self._error = (
      ops.capture(self._entered),
      ops.capture(self._through),
      ops.capture(self._output_error),
    )
    self._transpose, self._backward = ops.capture(self._transposed), ops.capture(self._back_through)

  def loss(self, examples: Sequence[Example]) -> float:
    return float(np.mean([self._loss(self._run(example)) for example in examples]))

  def differentiate(self, batches: Sequence[Sequence[Example]]) -> float:
    """Set `gradients` to those of the mean loss of all the examples. How they are divided into batches changes no bit of them."""
    count, losses = sum(map(len, batches)), list[float]()
    for batch in batches:
      losses += self._accumulate(batch, count, earlier=len(losses))
    return float(np.mean(losses))

  def _accumulate(self, batch: Sequence[Example], count: int, earlier: int) -> list[float]:
    passes = [self._run(example) for example in batch]
    losses = [self._loss(run) for run in passes]
    # The mean is taken last, which keeps the gradients on the way large enough for FP16.
    numbers = [self._ops.floats(np.array([2 / (count * run.values), earlier + i])) for i, run in enumerate(passes)]
    for i, layer in reversed(list(enumerate(self._dit.layers))):
      transposed = self._transpose(_crossed(layer))
      for run, share in zip(passes, numbers, strict=True):
        self._backward(layer, run.scene, run.hidden[i], run.hidden[i + 1], transposed, self.gradients[i], share)
    return losses

  def _run(self, example: Example) -> Pass:
    ops, patch, frames, rows = self._ops, self._config.patch_size, len(example.clean), len(example.condition)
    room, row_room = next((shape for shape in self._shapes if shape[0] >= frames and shape[1] >= rows), (frames, rows))
    tokens, width = -(-room // patch), self._config.hidden_size
    silence = self._silence[:frames]
    arrays = example.noisy(), np.hstack([silence, np.ones_like(silence)]), example.velocity(), np.ones((frames, 1), np.float32)
    x_FC, context_FX, velocity_FC, real_F1 = (padded(ops, array, tokens * patch) for array in arrays)
    positions, time = Positions.of(ops, self._config, tokens, -(-frames // patch)), self._dit.time(example.t, example.t)
    scene = LossInputs(time, positions, _blank(ops, row_room, width), ops.tensor(np.array([rows], np.int32)))
    hidden = [_blank(ops, tokens, width) for _ in range(len(self._dit.layers) + 1)]
    self._enter(x_FC, context_FX, padded(ops, example.condition, row_room), hidden[0], scene.condition_SW)
    for i, layer in enumerate(self._dit.layers):
      self._forward(layer, scene, hidden[i], hidden[i + 1])
    return Pass(scene, hidden, velocity_FC, real_F1, example.clean.size)

  def _loss(self, run: Pass) -> float:
    error_FC = self._error(run.hidden[-1], run.scene.time, run.velocity_FC, run.real_F1).numpy()
    with np.errstate(over="ignore", invalid="ignore"):
      return float(np.square(error_FC, dtype=np.float64).sum() / run.values)

  # The captured graphs. Each writes into tensors that it is given, since its own results last only until its next call.

  def _entered(self, x_FC: Tensor, context_FX: Tensor, condition: Tensor, h_TW: Tensor, condition_SW: Tensor) -> None:
    embedded_SW = self._dit.once.linear(condition, self._dit.condition_embedder)
    _store([h_TW, condition_SW], [self._dit.patches(x_FC, context_FX), embedded_SW])

  def _through(self, layer: DitLayer, scene: LossInputs, h_TW: Tensor, next_TW: Tensor) -> None:
    _store([next_TW], [_layer(layer, scene, h_TW)])

  def _output_error(self, h_TW: Tensor, time: TimeConditioning, velocity_FC: Tensor, real_F1: Tensor) -> Tensor:
    """The output less the true velocity. `h_TW` becomes the gradient of half the sum of its squares."""
    errors = []

    def seed(output_FC: Tensor) -> Tensor:
      errors.append((real_F1 > 0).where(output_FC - velocity_FC, 0).contiguous())
      return errors[0]

    [gradient_TW] = self._ops.tape.gradients(lambda: self._dit.output(h_TW, time), [h_TW], seed, {})
    gradient_TW.realize(errors[0])
    _store([h_TW], [gradient_TW])
    return errors[0]

  def _transposed(self, matrices: list[tuple[Matrix, bool]]) -> list[Tensor]:
    return [self._ops.backward.transposed(matrix, swiglu) for matrix, swiglu in matrices]

  def _back_through(
    self,
    layer: DitLayer,
    scene: LossInputs,
    h_TW: Tensor,
    dy_TW: Tensor,
    transposed: list[Tensor],
    sums: list[Tensor],
    numbers: Tensor,
  ) -> None:
    """`numbers` is this example's share of the mean, and how many examples are in `sums` already."""
    factors = self.adapters.tensors[self._dit.layers.index(layer)]
    ready = {id(matrix): data for (matrix, _), data in zip(_crossed(layer), transposed, strict=True)}
    dh_TW, *gradients = self._ops.tape.gradients(lambda: _layer(layer, scene, h_TW), [h_TW, *factors], lambda _: dy_TW, ready)
    share, earlier = numbers[0], numbers[1]
    dh_TW.realize(*(total.assign((earlier > 0).where(total, 0) + share * dx) for total, dx in zip(sums, gradients, strict=True)))
    _store([h_TW], [dh_TW])


def _layer(layer: DitLayer, scene: LossInputs, h_TW: Tensor) -> Tensor:
  """Its keys and values of the condition have adapters too, so they cannot be kept from step to step."""
  return layer(h_TW, scene.time, scene.positions, layer.cross_attn.remember(scene.condition_SW), scene.rows)


def _crossed(layer: DitLayer) -> list[tuple[Matrix, bool]]:
  """The matrices that a gradient passes through, and which of them is SwiGLU's."""
  own, cross, mlp = layer.self_attn, layer.cross_attn, layer.mlp
  matrices = own.qkv_proj, own.o_proj, cross.q_proj, cross.o_proj, mlp.gate_up_proj, mlp.down_proj
  return [(matrix, matrix is mlp.gate_up_proj) for matrix in matrices]


def _blank(ops: Kernels, rows: int, width: int) -> Tensor:
  return ops.floats(np.zeros((rows, width), np.float32))


def _store(places: Sequence[Tensor], values: Sequence[Tensor]) -> None:
  Tensor.realize(*(place.assign(value) for place, value in zip(places, values, strict=True)))
