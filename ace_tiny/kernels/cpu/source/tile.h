// The inner part of a matmul: sums += MR staged rows times one tap of a panel, which is STEPS vectors of weights deep and NV wide.
// Each arithmetic has its own loop. All of them fetch from `*ahead` as they go, `pace` bytes a step.
#define STEPS (KC / GROUP)
#define LOOP_STEPS(n) _Pragma("nounroll") for (long step = 0; step < (n); step++, column += NV * (GROUP == 8 ? 2 : 1), a += GROUP / PACKED, *ahead += pace)
#define EACH_SUM EACH(i, MR) EACH(j, NV)

// How a vector of stored weights becomes floats
#undef STORED
#undef WIDEN
#if defined(STORE_F32)
#define STORED floats
#define WIDEN(v, g) (v)
#elif defined(STORE_F16)
#define STORED halves
#define WIDEN(v, g) __builtin_convertvector(v, floats)
#elif defined(STORE_BF16)
#define STORED words
#define WIDEN(v, g) (floats)((g) ? (v) & 0xffff0000u : (v) << 16)
#elif PACKED == 1
#define STORED bytes
#define WIDEN(v, g) __builtin_convertvector(__builtin_convertvector(v, ints), floats)
#else
#define STORED words
#endif

INLINE void OWN(tile)(floats sums[MR][NV], const OWN(row) *rows, const STORED *column, const floats *units, const char **ahead, long pace) {
  const unsigned *a = rows->words;

#if defined(HAS_BLOCK_SCALES)
  _Pragma("nounroll") for (long block = 0; block < BLOCKS; block++, units += NV) {
    ints whole[MR][NV] __attribute__((aligned(64)));
#if defined(AMX)
    EACH(j, NV / 2) amx_multiply(&whole[0][2 * j], NV, a, STRIDE, column + 2 * j, BLOCK / 4, 1, ahead, pace * 2 / NV);
    EACH_SUM whole[i][j] += rows[i].start[block];
    column += BLOCK / 4 * NV, a += BLOCK / 4;
#elif defined(STORE_INT16)
    EACH_SUM whole[i][j] = 0;
    LOOP_STEPS(BLOCK / 2) {
      __builtin_prefetch(*ahead, 0, 2);
      EACH_SUM whole[i][j] = dot_int16(whole[i][j], column[j], a[i * STRIDE]);
    }
#elif GROUP == 8  // A vector of sums is two rows by two outputs.
    ints squares[MR / 2][2 * NV] = {0};
    LOOP_STEPS(BLOCK / 8) {
      __builtin_prefetch(*ahead, 0, 2);
      EACH(i, MR / 2) {
        const unsigned *upper = a + 2 * i * STRIDE, *lower = upper + STRIDE;
        EACH(j, 2 * NV) squares[i][j] = matmul_int8(squares[i][j], (words){upper[0], upper[1], lower[0], lower[1]}, column[j]);
      }
    }
    EACH(i, MR / 2) EACH(j, NV) {
      whole[2 * i][j] = __builtin_shufflevector(squares[i][2 * j], squares[i][2 * j + 1], 0, 1, 4, 5);
      whole[2 * i + 1][j] = __builtin_shufflevector(squares[i][2 * j], squares[i][2 * j + 1], 2, 3, 6, 7);
    }
#elif RUN * 4 < BLOCK  // The sums of a run are 16 bits wide. They may wrap on the way, but staging sees to it that they end in range.
    EACH_SUM whole[i][j] = 0;
    _Pragma("nounroll") for (long run = 0; run < BLOCK / 4 / RUN; run++, column += RUN * NV, a += RUN, *ahead += RUN * pace) {
      __builtin_prefetch(*ahead, 0, 2);
      words held[RUN * NV], narrow[NV];
      EACH(j, RUN * NV) held[j] = column[j];
      EACH(i, MR) {
        EACH(j, NV) narrow[j] = rows[i].start[block * (BLOCK / 4 / RUN) + run];
        EACH(step, RUN) EACH(j, NV) narrow[j] = dot_int8_narrow(narrow[j], held[step * NV + j], a[i * STRIDE + step]);
        EACH(j, NV) whole[i][j] = dot_int16(whole[i][j], narrow[j], 0x00010001);
        __asm__ volatile("" : : "r"(whole) : "memory");  // The registers hold the weights, so the sums stay in memory.
      }
    }
#else
    EACH_SUM whole[i][j] = rows[i].start[block];
    LOOP_STEPS(BLOCK / 4) {
      __builtin_prefetch(*ahead, 0, 2);
      EACH_SUM whole[i][j] = dot_int8(whole[i][j], column[j], a[i * STRIDE]);
    }
#endif
    EACH_SUM sums[i][j] += __builtin_convertvector(whole[i][j], floats) * (units[j] * rows[i].unit[block]);
  }

#elif defined(AMX)
  floats part[MR][NV] __attribute__((aligned(64)));
  EACH(j, NV / 2) amx_multiply(&part[0][2 * j], NV, a, STRIDE, column + 2 * j, STEPS, 0, ahead, pace * 2 / NV);
  EACH_SUM sums[i][j] += part[i][j];

#else
  LOOP_STEPS(STEPS) {
    __builtin_prefetch(*ahead, 0, 2);
#if PACKED == 2
    EACH_SUM sums[i][j] = dot_bf16(sums[i][j], column[j], a[i * STRIDE]);
#else
    EACH(g, GROUP) {
      EACH_SUM sums[i][j] += __builtin_bit_cast(float, a[i * STRIDE + g]) * WIDEN(column[j], g);
#ifdef __AVX2__  // Left alone, the compiler interleaves the two halves of a group, and 16 registers cannot hold both.
      EACH_SUM __asm__ volatile("" : "+v"(sums[i][j]) : : "memory");
#endif
    }
#endif
  }
#endif
}
