"""tinygrad's GPU renderers: the layouts of their tensor cores, the UOps of a custom kernel, and lowering it to source."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from tinygrad import Device, Tensor, UOp, codegen, dtypes, helpers
from tinygrad.codegen.opt import Opt, OptOps
from tinygrad.dtype import AddrSpace, DType
from tinygrad.renderer import Estimates
from tinygrad.renderer.cstyle import CUDARenderer, HIPRenderer
from tinygrad.renderer.llvmir import AMDLLVMRenderer
from tinygrad.renderer.ptx import PTXRenderer
from tinygrad.uop.ops import KernelInfo, Ops, PatternMatcher, ProgramInfo, UPat, graph_rewrite

from ace_tiny.kernels.internals.graphs import in_a_buffer


@dataclass(frozen=True)
class TensorCoreLayout:
  """For the operands A and B and the result of a warp's matmul: the meaning of each bit of a lane's number, and of each bit
  of an element's place in that lane. ("m", 8) adds 8 to the row, "n" is the column and "k" the depth."""

  lane_bits: tuple[tuple[tuple[str, int], ...], ...]
  element_bits: tuple[tuple[tuple[str, int], ...], ...]
  instruction: tuple[tuple[int, int, int], DType, str, int]

  def multiply(self, a: UOp, b: UOp, sums: UOp) -> UOp:
    return UOp(Ops.WMMA, src=(a, b, sums), arg=(*self.instruction, None))


def tensor_core_layout(dtype: DType) -> TensorCoreLayout:
  renderer = Device.default.renderer
  core = next(core for core in renderer.tensor_cores if (core.dtype_in, core.dtype_out) == (dtype, dtypes.float))
  axes = ["nm"[int(option[1])] for option in core.opts] + ["k"] * len(core.get_reduce_axes())
  meanings = {name: (axes[i], 1 << axes[:i].count(axes[i])) for i, name in enumerate(core.base_shape_str())}
  swizzles = [*core._remaps(), {name: name for name in meanings}]
  lanes = [f"l{i}" for i in range(len(core.get_local_axes()))]
  elements = [core.base_upcast_axes()[: count.bit_length() - 1][::-1] for count in core.elements_per_thread]
  return TensorCoreLayout(
    tuple(tuple(meanings[swizzle[name]] for name in lanes) for swizzle in swizzles),
    tuple(tuple(meanings[swizzle[name]] for name in names) for swizzle, names in zip(swizzles, elements, strict=True)),
    (core.dims, dtype, renderer.target.device, core.threads),
  )


class Half(NamedTuple):
  """16 bits of a 32-bit word."""

  word: UOp
  shift: int

  def value(self, dtype: DType) -> UOp:
    return (self.word >> self.shift if self.shift else self.word).cast(dtypes.uint16).bitcast(dtype)


def fragment(halves: Sequence[Half], dtype: DType) -> UOp:
  """An operand of the tensor cores. NVIDIA's and AMD's are whole words, which their compilers would really split and rejoin."""
  renderer = Device.default.renderer
  words = [half.word for half in halves[::2]]
  if isinstance(renderer, AMDLLVMRenderer | HIPRenderer):
    return UOp(Ops.BITCAST, src=(vector(words),), arg=dtype)
  if isinstance(renderer, PTXRenderer):
    return UOp(Ops.STACK, src=tuple(words))
  if not isinstance(renderer, CUDARenderer):
    return vector([half.value(dtype) for half in halves])
  places = ",".join(f"{{{i}}}" for i in range(len(words)))
  text = f"tg_bitcast<{renderer.render_dtype(dtype)}{len(halves)}>(make_uint{len(words)}({places}))"
  return UOp(Ops.CUSTOMI, dtype, (*words, UOp.const((0.0,) * len(halves), dtype)), text)  # The zeros give it its length.


def buffer(space: str, slot: int, dtype: DType, size: int) -> UOp:
  """`space` is GLOBAL (an argument), LOCAL (shared by a block) or REG."""
  return cast(UOp, UOp.placeholder((size,), dtype, slot, AddrSpace[space]))


def address(buffer: UOp, index: UOp, count: int) -> UOp:
  return buffer.index(index) if count == 1 else UOp(Ops.SHRINK, src=(buffer, index, UOp.const(count)))


def vector(values: Sequence[UOp]) -> UOp:
  return values[0] if len(values) == 1 else UOp(Ops.STACK, src=tuple(values))


def barrier() -> UOp:
  return UOp(Ops.BARRIER)


def fence() -> UOp:
  """Compilers move a load down to its first use, which undoes a prefetch, but not past this."""
  texts = {
    CUDARenderer: "__syncwarp();",
    HIPRenderer: "__builtin_amdgcn_sched_barrier(0);",
    AMDLLVMRenderer: "call void @llvm.amdgcn.sched.barrier(i32 0)",
  }
  return next(
    (UOp(Ops.CUSTOM, arg=text) for kind, text in texts.items() if isinstance(Device.default.renderer, kind)), UOp(Ops.NOOP)
  )


def has_packed_add() -> bool:
  return isinstance(Device.default.renderer, AMDLLVMRenderer | HIPRenderer | CUDARenderer)


def packed_add(word: UOp, value: float) -> UOp:
  """Add `value` to both FP16 halves of a word in one instruction, which the compilers do not find by themselves."""
  renderer = Device.default.renderer
  [bits] = struct.unpack("<H", struct.pack("<e", value))
  if isinstance(renderer, AMDLLVMRenderer):
    text = (
      "{name}_pair = bitcast i32 {0} to <2 x half>\n"
      f"{{name}}_sum = fadd <2 x half> {{name}}_pair, <half 0xH{bits:04X}, half 0xH{bits:04X}>\n"
      "{name} = bitcast <2 x half> {name}_sum to i32"
    )
  elif isinstance(renderer, HIPRenderer):
    pair = "__builtin_bit_cast(_Float16 __attribute__((ext_vector_type(2))), (unsigned int)({0}))"
    text = f"__builtin_bit_cast(unsigned int, {pair} + (_Float16){value})"
  else:
    text = f"tg_bitcast<uint>(__hadd2(tg_bitcast<__half2>((uint)({{0}})), tg_bitcast<__half2>({bits * 0x10001}u)))"
  return UOp(Ops.CUSTOMI, dtypes.uint32, (word,), text)


def _inline_llvm(ctx: dict[UOp, str], inline: UOp) -> str:
  """tinygrad fills in such text only for C. LLVM's also has to name its result, which it does as `{name}`."""
  operands = map(ctx.__getitem__, inline.src)
  return cast(str, inline.arg).format(*operands, name=ctx[inline])


AMDLLVMRenderer.string_rewrite += PatternMatcher([(UPat({Ops.CUSTOM, Ops.CUSTOMI}, name="inline"), _inline_llvm)])


def has_async_copies() -> bool:
  """NVIDIA's cards have them from Ampere on. tinygrad's PTX renderer takes no instruction of ours."""
  renderer = Device.default.renderer
  return isinstance(renderer, CUDARenderer) and int(renderer.target.arch[3:]) >= 80


def async_copy(shared: UOp, source: UOp) -> UOp:
  """Start to copy 16 bytes from one address to another."""
  operands = '"r"((uint)__cvta_generic_to_shared({0})), "l"(__cvta_generic_to_global({1}))'
  text = f'asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: {operands} : "memory");'
  return UOp(Ops.CUSTOM, dtypes.void, (shared, source), text)


def end_of_copies() -> UOp:
  return UOp(Ops.CUSTOM, arg='asm volatile("cp.async.commit_group;" ::: "memory");')


def await_copies(pending: int) -> UOp:
  return UOp(Ops.CUSTOM, arg=f'asm volatile("cp.async.wait_group {pending};" ::: "memory");')


def gpu_program(name: str, statements: Sequence[UOp], flop: int) -> UOp:
  """A kernel for `call_gpu` that runs `statements` in their order.

  Of tinygrad's lowering it takes only the last steps, which adapt scalar arithmetic to the renderer. The earlier ones would
  move loads and choose their widths, and take seconds for each kernel at every start.
  """
  renderer = Device.default.renderer
  native = tuple(renderer.code_for_op)
  simple = codegen.symbolic_simple + codegen.pm_commit_weak + codegen.get_simplifying_rewrite_patterns(native)
  late = simple + codegen.get_late_rewrite_patterns(native, True) + codegen.get_transcendental_patterns(native, False)
  options = (Opt(OptOps.TC),) if any(u.op is Ops.WMMA for u in statements) else ()
  sink = UOp.sink(*statements, arg=KernelInfo(name, applied_opts=options, estimates=Estimates(ops=flop)))
  sink = graph_rewrite(sink, codegen.pm_lower_index_dtype, ctx={})
  sink = graph_rewrite(sink, late + codegen.pm_cast_weak + (renderer.extra_matcher or PatternMatcher([])), ctx=renderer)
  sink = graph_rewrite(sink, codegen.pm_casted_consts, walk=True)
  # The sink is one more user of each statement, which stops a C renderer from inlining it at a later place.
  last = sink.replace(src=tuple(u for u in sink.src if u.op is not Ops.RANGE))
  source = renderer.render(codegen.line_rewrite([*_in_order(sink.src), last], codegen.pm_linearize_cleanups))
  # The scheduler is shown the arguments alone, or it would walk and check the whole kernel at each call.
  outline = UOp.sink(*(u for u in statements if u.op is Ops.PARAM), arg=sink.arg)
  parts = outline, UOp(Ops.LINEAR, src=(*outline.src, outline)), UOp(Ops.SOURCE, arg=source)
  info = ProgramInfo.from_sink(sink, renderer.target)
  inputs = tuple(slot for slot in info.globals if slot not in info.outs)  # tinygrad sees no load in an asynchronous copy.
  return UOp(Ops.PROGRAM, src=parts, arg=replace(info, ins=inputs))


def _in_order(statements: Sequence[UOp]) -> list[UOp]:
  """Each statement after the arithmetic that it needs. That goes outside every loop it can, to be in scope for later uses."""
  scopes: list[list[UOp]] = [[]]
  depths: dict[UOp, int] = {}
  for statement in statements:
    for u in statement.toposort(lambda u: u not in depths):
      if u.op is Ops.RANGE:
        scopes.append([])
      depths[u] = len(scopes) - 1 if u is statement else max((depths[source] for source in u.src), default=0)
      scopes[depths[u]].append(u)
      if u.op is Ops.END:
        body = scopes.pop()
        scopes[-1] += body
  return scopes[0]


def cached_gpu_program(key: str, build: Callable[[], UOp]) -> UOp:
  """From tinygrad's cache on disk, or else built. To find the shape of a vector load tinygrad simplifies its address, which
  takes half of the time and changes nothing, so here it simplifies only constants."""
  if helpers.CCACHE and (program := helpers.diskcache_get("gpu_programs", key)) is not None:
    return cast(UOp, program)
  from unittest import mock  # Late, since it imports asyncio.

  simplify: Callable[[UOp], UOp] = UOp.simplify
  with mock.patch.object(UOp, "simplify", lambda u, tracked=False: simplify(u) if u.vmin == u.vmax else u):
    program = build()
  return cast(UOp, helpers.diskcache_put("gpu_programs", key, program))


def call_gpu(program: UOp, results: Sequence[tuple[tuple[int, ...], DType]], inputs: Sequence[Tensor]) -> list[Tensor]:
  """The program's first arguments are the results, each given by its shape and type.

  It sees each buffer as the type that it declared, whatever the tensor's.
  """
  first, *others = (Tensor.invalids(*shape, dtype=dtype) for shape, dtype in results)
  # Flat, because tinygrad copies a reshaped argument that has another reader.
  flat = (in_a_buffer(x).flatten() for x in inputs)
  return first.custom_kernel(*others, *flat, fxn=lambda *_: program)[: len(results)]
