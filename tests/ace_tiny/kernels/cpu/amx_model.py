"""A model in C of the AMX instructions that the kernels use, after the pseudocode in Intel's manual.

It stands in for the compiler's builtins, so it checks the tiles' configuration, addresses and arithmetic, and not their timing.
An instruction that would fault on the processor poisons the sums instead.
"""

import ctypes

import numpy as np

from ace_tiny.kernels import internals

MODEL = """
static struct { int fault, configured; unsigned short bytes[8]; unsigned char rows[8], data[8][16][64]; }
  amx = {.configured = -1};
#define MODEL static inline __attribute__((always_inline)) void
#define FOR(i, n) _Pragma("clang loop vectorize(disable) unroll(disable)") for (int i = 0; i < (n); i++)

MODEL __model_tile_loadconfig(const void *at) {
  const unsigned char *config = at;
  amx.configured = config[0] == 1;
  FOR(i, 64) amx.fault |= config[i] && ((i >= 1 && i < 16) || (i >= 32 && i < 48) || i >= 56);
  FOR(t, 8) amx.bytes[t] = config[16 + 2 * t] | config[17 + 2 * t] << 8, amx.rows[t] = config[48 + t];
  FOR(t, 8) amx.fault |= amx.bytes[t] > 64 || amx.rows[t] > 16;
}
MODEL __model_tilerelease(void) { amx.configured = 0; }
MODEL __model_tilezero(int t) { FOR(r, 16) FOR(b, 64) amx.data[t][r][b] = 0; }
MODEL __model_tileloadd64(int t, const void *at, long stride) {
  amx.fault |= amx.configured != 1;
  FOR(r, amx.rows[t]) FOR(b, amx.bytes[t]) amx.data[t][r][b] = ((const unsigned char *)at)[r * stride + b];
}
MODEL __model_tilestored64(int t, void *at, long stride) {
  FOR(r, amx.rows[t]) FOR(b, amx.bytes[t]) ((unsigned char *)at)[r * stride + b] = amx.fault ? 0x7f : amx.data[t][r][b];
}
#define PRODUCT(sums, a, b) amx.fault |= sums == a || sums == b || a == b || amx.bytes[a] != 4 * amx.rows[b]; \\
  FOR(m, amx.rows[sums]) FOR(k, amx.bytes[a] / 4) FOR(n, amx.bytes[sums] / 4)
typedef int __attribute__((may_alias)) any_int;
typedef float __attribute__((may_alias)) any_float;
#define BF16(row, i) __builtin_bit_cast(float, (unsigned)(row)[2 * (i)] << 16 | (unsigned)(row)[2 * (i) + 1] << 24)
MODEL __model_tdpbsud(int sums, int a, int b) {
  PRODUCT(sums, a, b) FOR(i, 4)
    ((any_int *)amx.data[sums][m])[n] += (signed char)amx.data[a][m][4 * k + i] * amx.data[b][k][4 * n + i];
}
MODEL __model_tdpbf16ps(int sums, int a, int b) {
  PRODUCT(sums, a, b) FOR(i, 2)
    ((any_float *)amx.data[sums][m])[n] += BF16(amx.data[a][m], 2 * k + i) * BF16(amx.data[b][k], 2 * n + i);
}
"""


def on_one_thread(ops, used):
  """A stand-in for `internals.call_c`. For each kernel it notes in `used` whether that has AMX instructions."""

  def call_c(name, source, shape, inputs, sizes, flop):
    used.append("__builtin_ia32_" in source)
    program = internals.load_c(MODEL + source.replace("__builtin_ia32_", "__model_"))
    arrays = [np.empty(shape, np.float32), *(x.numpy() for x in inputs)]
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_long] * (len(arrays) + 4))(program.addr)
    for job in range(sizes[0]):
      kernel(*(array.ctypes.data for array in arrays), job, *sizes)
    return ops.floats(arrays[0])

  return call_c
