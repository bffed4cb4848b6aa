"""Computes the loss of a batch and the gradients of the adapters, through the DiT that generates.

The forward pass keeps only each layer's input. The backward pass goes layer by layer: it transposes that layer's weights once
for the whole batch, then runs each example through the layer again and back. Each part is a captured graph that all layers share.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from tinygrad import Tensor

from ace_tiny.checkpoint.checkpoint import Checkpoint
from ace_tiny.engine.denoiser import Denoiser
from ace_tiny.engine.dit_input import build_context
from ace_tiny.kernels.gradients.autograd import AdaptedMatrix, GradientTape, LoraFactors, RecordingKernels
from ace_tiny.kernels.plain import Kernels, Matrix
from ace_tiny.models.ace.dit import DitLayer, TimeConditioning
from ace_tiny.models.layers import Positions, padded
from ace_tiny.models.weights import Weights
from ace_tiny.training.lora import Factors, Lora, factor_keys
from ace_tiny.training.objective import Example

LayerTensors = list[list[Tensor]]  # for each layer of the DiT, a tensor for each of its adapters' factors

Shape = tuple[int, int]  # the frames and the rows of condition to which an example is padded

# F frames, C latent channels, X context channels, T tokens, S condition rows, W model width


@dataclass
class DeviceAdapters:
  """The trainable factors. It converts whatever has their shapes, such as gradients, to and from PEFT's form."""

  ops: Kernels
  rank: int
  alpha: int
  _layers: dict[str, list[tuple[Sequence[str], LoraFactors]]] = field(default_factory=dict, init=False)

  def add(self, names: Sequence[str], factors: Factors) -> LoraFactors:
    """Puts on the device the factors of the weights that one matrix joins."""
    widths = tuple(len(factors[factor_keys(name)[1]]) for name in names)
    down_PK, up_RN = self._joined(names, factors)
    adapter = LoraFactors(down_PK, up_RN, widths, self.alpha / self.rank)
    layer = names[0].split(".")[2]
    self._layers.setdefault(layer, []).append((names, adapter))
    return adapter

  def _joined(self, names: Sequence[str], factors: Factors) -> list[Tensor]:
    downs, ups = zip(*([factors[key] for key in factor_keys(name)] for name in names), strict=True)
    return [self.ops.floats(np.concatenate(downs)), self.ops.floats(np.concatenate(ups).T)]

  @property
  def tensors(self) -> LayerTensors:
    return [[x for _, adapter in layer for x in (adapter.down_PK, adapter.up_RN)] for layer in self._layers.values()]

  def zeros(self) -> LayerTensors:
    return [[self.ops.floats(np.zeros(x.shape, np.float32)) for x in layer] for layer in self.tensors]

  def to_device(self, factors: Factors) -> LayerTensors:
    return [[x for names, _ in layer for x in self._joined(names, factors)] for layer in self._layers.values()]

  def to_host(self, tensors: LayerTensors) -> Factors:
    factors: Factors = {}
    arrays = (x.numpy() for layer in tensors for x in layer)
    for names, adapter in (entry for layer in self._layers.values() for entry in layer):
      down, up = next(arrays), next(arrays)
      for name, (rows, columns) in zip(names, adapter.spans(), strict=True):
        factors |= zip(factor_keys(name), [down[rows], np.ascontiguousarray(up[:, columns].T)], strict=True)
    return factors

  def lora(self) -> Lora:
    return Lora(self.to_host(self.tensors), self.rank, self.alpha)


@dataclass(frozen=True, kw_only=True)
class AdaptedWeights(Weights):
  """Weights that attach an adapter to each matrix that `factors` has some for."""

  adapters: DeviceAdapters
  factors: Factors = field(repr=False)

  def linear(self, name: str) -> Matrix:
    return self._adapted(super().linear(name), [name])

  def joined(self, *names: str, swiglu: bool = False) -> Matrix:
    return self._adapted(super().joined(*names, swiglu=swiglu), names)

  def _adapted(self, matrix: Matrix, names: Sequence[str]) -> Matrix:
    names = [self.prefix + name for name in names]
    if factor_keys(names[0])[0] not in self.factors:
      return matrix
    return AdaptedMatrix(**vars(matrix), adapter=self.adapters.add(names, self.factors))


@dataclass(frozen=True)
class LayerInputs:
  """What every layer reads of one example."""

  time: TimeConditioning
  positions: Positions
  condition_SW: Tensor
  rows: Tensor


@dataclass(frozen=True)
class ForwardPass:
  """What the forward pass of one example keeps for the backward pass."""

  inputs: LayerInputs
  hidden: list[Tensor]  # The input of each layer, and the last one's output. The backward pass overwrites each with its gradient.
  velocity_FC: Tensor
  real_F1: Tensor  # 1 before the padding
  values: int  # how many of them the loss is the mean of


class LossFunction:
  """The DiT with trainable adapters, and the gradients of the flow-matching loss with respect to them."""

  def __init__(self, checkpoint: Checkpoint, ops: Kernels, lora: Lora, shapes: Sequence[Shape] = ()):
    """An example is padded to the first of `shapes` that holds it, so that few graphs are needed."""
    self._checkpoint = checkpoint
    self._shapes = shapes
    self._ops = RecordingKernels(ops, GradientTape())
    self.adapters = DeviceAdapters(ops, lora.rank, lora.alpha)
    weights = AdaptedWeights(checkpoint.dit, self._ops, "decoder.", adapters=self.adapters, factors=lora.factors)
    self.denoiser = Denoiser(weights, checkpoint.dit.config)  # It samples with the adapters as they are at that moment.
    self._dit = self.denoiser.dit
    self.gradients = self.adapters.zeros()

    self._embed_graph = ops.capture(self._embed)
    self._forward_graph = ops.capture(self._layer_forward)
    self._error_graph = ops.capture(self._output_error)
    self._transpose_graph = ops.capture(self._transpose)
    self._backward_graph = ops.capture(self._layer_backward)

  def loss(self, examples: Sequence[Example]) -> float:
    """The mean loss, which leaves `gradients` as they are."""
    return float(np.mean([self._loss(self._forward(example)) for example in examples]))

  def differentiate(self, batches: Sequence[Sequence[Example]], now_and_then: Callable[[], None] = lambda: None) -> float:
    """Returns the mean loss of all the examples, and sets `gradients`. How they are divided into batches changes no bit.

    `now_and_then` may raise, to give up a step that takes minutes.
    """
    count = sum(map(len, batches))
    losses: list[float] = []
    for batch in batches:
      losses += self._accumulate(batch, count, len(losses), now_and_then)
    return float(np.mean(losses))

  def _accumulate(self, batch: Sequence[Example], count: int, earlier: int, now_and_then: Callable[[], None]) -> list[float]:
    passes = []
    for example in batch:
      now_and_then()
      passes.append(self._forward(example))
    losses = [self._loss(run) for run in passes]
    # The mean is taken last, which keeps the gradients on the way large enough for FP16.
    scalars = [self._ops.floats(np.array([2 / (count * run.values), earlier + i])) for i, run in enumerate(passes)]
    for i, layer in reversed(list(enumerate(self._dit.layers))):
      now_and_then()
      transposed = self._transpose_graph(_backward_matrices(layer))
      for run, share in zip(passes, scalars, strict=True):
        self._backward_graph(layer, run.inputs, run.hidden[i], run.hidden[i + 1], transposed, self.gradients[i], share)
    return losses

  def _forward(self, example: Example) -> ForwardPass:
    ops, config = self._ops, self._checkpoint.dit.config
    frames, rows = len(example.clean), len(example.condition)
    max_frames, max_rows = next((shape for shape in self._shapes if shape[0] >= frames and shape[1] >= rows), (frames, rows))
    tokens = -(-max_frames // config.patch_size)

    context = build_context(self._checkpoint.silence[:frames])
    arrays = example.noisy(), context, example.velocity(), np.ones((frames, 1), np.float32)
    x_FC, context_FX, velocity_FC, real_F1 = (padded(ops, array, tokens * config.patch_size) for array in arrays)
    inputs = LayerInputs(
      positions=Positions.of(ops, config, tokens, -(-frames // config.patch_size)),
      time=self._dit.time(example.t, example.t),
      condition_SW=_zeros(ops, max_rows, config.hidden_size),
      rows=ops.tensor(np.array([rows], np.int32)),
    )

    hidden = [_zeros(ops, tokens, config.hidden_size) for _ in range(len(self._dit.layers) + 1)]
    self._embed_graph(x_FC, context_FX, padded(ops, example.condition, max_rows), hidden[0], inputs.condition_SW)
    for i, layer in enumerate(self._dit.layers):
      self._forward_graph(layer, inputs, hidden[i], hidden[i + 1])
    return ForwardPass(inputs, hidden, velocity_FC, real_F1, example.clean.size)

  def _loss(self, run: ForwardPass) -> float:
    error_FC = self._error_graph(run.hidden[-1], run.inputs.time, run.velocity_FC, run.real_F1).numpy()
    with np.errstate(over="ignore", invalid="ignore"):
      return float(np.square(error_FC, dtype=np.float64).sum() / run.values)

  # The captured graphs. Each writes into tensors that it is given, since its own results last only until its next call.

  def _embed(self, x_FC: Tensor, context_FX: Tensor, condition: Tensor, h_TW: Tensor, condition_SW: Tensor) -> None:
    embedded_SW = self._dit.once.linear(condition, self._dit.condition_embedder)
    _store([h_TW, condition_SW], [self._dit.patches(x_FC, context_FX), embedded_SW])

  def _layer_forward(self, layer: DitLayer, inputs: LayerInputs, h_TW: Tensor, next_TW: Tensor) -> None:
    _store([next_TW], [_run_layer(layer, inputs, h_TW)])

  def _output_error(self, h_TW: Tensor, time: TimeConditioning, velocity_FC: Tensor, real_F1: Tensor) -> Tensor:
    """Returns the output less the true velocity. `h_TW` becomes the gradient of half the sum of its squares."""
    errors = []

    def seed(output_FC: Tensor) -> Tensor:
      errors.append((real_F1 > 0).where(output_FC - velocity_FC, 0).contiguous())
      return errors[0]

    [gradient_TW] = self._ops.tape.gradients(lambda: self._dit.output(h_TW, time), [h_TW], seed, {})
    gradient_TW.realize(errors[0])
    _store([h_TW], [gradient_TW])
    return errors[0]

  def _transpose(self, matrices: list[tuple[Matrix, bool]]) -> list[Tensor]:
    return [self._ops.backward.transposed(matrix, swiglu) for matrix, swiglu in matrices]

  def _layer_backward(
    self,
    layer: DitLayer,
    inputs: LayerInputs,
    h_TW: Tensor,
    dy_TW: Tensor,
    transposed: list[Tensor],
    sums: list[Tensor],
    scalars: Tensor,
  ) -> None:
    """`scalars` is this example's share of the mean, and how many examples are in `sums` already."""
    factors = self.adapters.tensors[self._dit.layers.index(layer)]
    ready = {id(matrix): data for (matrix, _), data in zip(_backward_matrices(layer), transposed, strict=True)}
    dh_TW, *gradients = self._ops.tape.gradients(
      lambda: _run_layer(layer, inputs, h_TW), [h_TW, *factors], lambda _: dy_TW, ready
    )
    share, earlier = scalars[0], scalars[1]
    dh_TW.realize(*(total.assign((earlier > 0).where(total, 0) + share * dx) for total, dx in zip(sums, gradients, strict=True)))
    _store([h_TW], [dh_TW])


def _run_layer(layer: DitLayer, inputs: LayerInputs, h_TW: Tensor) -> Tensor:
  """Its keys and values of the condition have adapters too, so they cannot be kept from step to step."""
  return layer(h_TW, inputs.time, inputs.positions, layer.cross_attn.project_kv(inputs.condition_SW), inputs.rows)


def _backward_matrices(layer: DitLayer) -> list[tuple[Matrix, bool]]:
  """The matrices that a gradient passes through, and which of them is SwiGLU's."""
  own, cross, mlp = layer.self_attn, layer.cross_attn, layer.mlp
  matrices = own.qkv_proj, own.o_proj, cross.q_proj, cross.o_proj, mlp.gate_up_proj, mlp.down_proj
  return [(matrix, matrix is mlp.gate_up_proj) for matrix in matrices]


def _zeros(ops: Kernels, rows: int, width: int) -> Tensor:
  return ops.floats(np.zeros((rows, width), np.float32))


def _store(places: Sequence[Tensor], values: Sequence[Tensor]) -> None:
  Tensor.realize(*(place.assign(value) for place, value in zip(places, values, strict=True)))
