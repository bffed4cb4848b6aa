"""Puts a C kernel's source together for this processor, and launches it."""

from collections.abc import Mapping

from tinygrad import Tensor

from ace_tiny.kernels import internals
from ace_tiny.kernels.cpu.packing import PanelLayout, panel_layout
from ace_tiny.kernels.cpu.runtime import Isa, buffer_flags, buffer_parameters, native_isa, source
from ace_tiny.kernels.plain import Kernels, present
from ace_tiny.kernels.precision import Precision
from ace_tiny.kernels.quantization import FORMATS, Storage


class Launcher(Kernels):
  """What the operations of `CpuKernels` and its matmuls share: the processor, the layout of a matrix, and the call."""

  def __init__(self, precision: Precision = "auto", graphs: bool = True, isa: Isa | None = None):
    self.isa = isa or native_isa()
    self.threads = internals.cpu_threads()
    super().__init__(precision, graphs)

  def layout(self, outputs: int, inputs: int, storage: Storage, swiglu: bool, blocks: str | None = None) -> PanelLayout:
    """How a matrix of these sizes is packed at this precision."""
    return panel_layout(self.isa, outputs, inputs, storage, self._dot_inputs, swiglu, FORMATS[blocks].values if blocks else 1)

  @property
  def _dot_inputs(self) -> int:
    """The inputs that one dot-product instruction takes for each lane."""
    return {"int8": 4, "int16": 2, "bf16": 2 if self.isa.bf16_dot else 1}.get(self.precision, 1)

  def call(
    self,
    kernel: str,
    label: str,
    shape: tuple[int, ...],
    inputs: Mapping[str, Tensor | None],
    launch: tuple[int, int, int],
    flop: int,
    functions: str = "",
    /,
    **defines: object,
  ) -> Tensor:
    """Inputs that are None are left out. Each of the others becomes an argument, and a macro that says it is there."""
    given = present(inputs)
    name = f"{kernel}_{label}"
    defines |= buffer_flags(given) | {"NAME": name, "BUFFERS": buffer_parameters(given), "LANES": self.isa.lanes}
    text = source("vectors.h", "dots.h", **defines) + functions + source(f"{kernel}.c")
    return internals.call_c(name, text, shape, list(given.values()), launch, flop)
