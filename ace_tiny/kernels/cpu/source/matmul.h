// out[m, n] = after(sum over tap, k of before(x[m + tap * DILATION - PADDING, k]) * w[n, tap, k])
//
// For `count` rows from `first` on, and one share of the panels. The rows are staged once (Snake, zero padding, rounding to the
// arithmetic's type), and then the weights stream past them. A kernel may hold this file twice, with other sizes.
// Each output is summed in one fixed order, so the result does not depend on the number of threads or on the block.
//
// Weights are [CHUNKS][PANELS][TAPS][STEPS][NR][GROUP]: a chunk is KC inputs, a panel NR outputs, a step GROUP inputs.
#define NR (NV * LANES)
#define STEPS (KC / GROUP)
#define PANEL (TAPS * STEPS * NV)  // in vectors
#define REACH ((TAPS - 1) * DILATION)
#define STRIDE (KC / PACKED + 16)  // in words; one more cache line keeps the rows of a tile out of each other's L1 set
#define BLOCKS (KC / BLOCK)

// How a vector of stored weights becomes floats. PACKED is how many inputs one staged word and one dot product take.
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

INLINE void MATMUL(PARAMETERS, long first, long count, long share, long shares, long rows) {
  typedef STORED stored;
  const long out_rows = rows + 2 * PADDING - REACH, tiles = CEIL_DIV(count, MR);
  unsigned staged[MC + REACH][STRIDE] __attribute__((aligned(64)));
#if PACKED == 4
  struct { float scale; int start; } steps_of[MC + REACH][BLOCKS];
#endif

  for (long chunk = 0; chunk < CHUNKS; chunk++) {
    for (long r = 0; r < tiles * MR + REACH; r++) {
      const long row = first + r - PADDING;
      for (long block = 0; block < BLOCKS; block++) {
        floats v[BLOCK / LANES];
        EACH(i, BLOCK / LANES) {
          const long k = chunk * KC + block * BLOCK + i * LANES, to = K == CHUNKS * KC ? LANES : K - k;
          v[i] = row >= 0 && row < rows ? load(x + row * K + k, 0, to) : 0;
#ifdef HAS_FREQUENCY
          v[i] += sin_squared(v[i] * load(frequency + k, 0, to)) * load(amplitude + k, 0, to);
#endif
#ifdef HAS_SMOOTHING
          v[i] *= load(smoothing + k, 0, to);
#endif
        }
        void *to = &staged[r][block * BLOCK / PACKED];
#if PACKED == 1
        *(floats *)to = v[0];
#elif PACKED == 2
        *(shorts *)to = to_bf16(v[0]);
#else
        ints peaks = 0, sums = 0;  // Magnitudes order as their bits do, and a NaN, being the largest, reaches the output.
        EACH(i, BLOCK / LANES) peaks = __builtin_elementwise_max(peaks, (ints)v[i] & 0x7fffffff);
        const float peak = __builtin_bit_cast(float, __builtin_reduce_max(peaks)) + 1e-30f;
        EACH(i, BLOCK / LANES) {
          ints levels = __builtin_convertvector(nearest(v[i] * (127 / peak)), ints);
          ((bytes *)to)[i] = __builtin_convertvector(levels, bytes);
          sums += levels;
        }
        steps_of[r][block].scale = peak / 127;
        steps_of[r][block].start = -OFFSET * __builtin_reduce_add(sums);
#endif
      }
    }

    for (long panel = PANELS * share / shares; panel < PANELS * (share + 1) / shares; panel++) {
#ifdef GGML_KIND  // Here the weights are [CHUNKS][PANELS][blocks][words of a block][NR], and one panel at a time is widened.
      stored weights[PANEL] __attribute__((aligned(64)));
      const shorts *blocks = (const shorts *)w + (chunk * PANELS + panel) * (KC / GGML_VALUES * GGML_WORDS * NV);
      widen_panel((words *)weights, blocks, GGML_KIND, KC / GGML_VALUES, GGML_VALUES, GGML_WORDS, NV, PACKED);
      const char *ahead = (const char *)weights;
      const long ahead_step = 0;
#else
      const stored *weights = (const stored *)w + (chunk * PANELS + panel) * PANEL;
      // The tiles fetch the next panel from memory between them, so that none of them waits for it.
      const char *ahead = (const char *)(weights + PANEL);
      const long ahead_step = CEIL_DIV(NV * sizeof(stored), tiles);
#endif

      for (long tile = 0; tile < tiles; tile++) {
#if !defined(SWIGLU)  // What the end of this tile will touch
        EACH(i, MR) EACH(j, NV) {
          const long at = (first + tile * MR + i) * N + panel * NR + j * LANES - CROP;
          __builtin_prefetch(out + at, 1, 2);
#ifdef HAS_RESIDUAL
          __builtin_prefetch(residual + at, 0, 2);
#endif
        }
#endif
        floats sums[MR][NV];
        EACH(i, MR) EACH(j, NV) sums[i][j] = 0;
        const stored *column = weights;
        _Pragma("nounroll") for (long tap = 0; tap < TAPS; tap++) {
          const long top = tile * MR + tap * DILATION;
          const unsigned *a = staged[top];
#if PACKED == 4
          _Pragma("nounroll") for (long block = 0; block < BLOCKS; block++) {
            ints whole[MR][NV];
            EACH(i, MR) EACH(j, NV) whole[i][j] = steps_of[top + i][block].start;
            _Pragma("nounroll") for (long step = 0; step < BLOCK / 4; step++, column += NV, a++, ahead += ahead_step) {
              __builtin_prefetch(ahead, 0, 2);
              EACH(i, MR) EACH(j, NV) whole[i][j] = dot_int8(whole[i][j], column[j], a[i * STRIDE]);
            }
            const floats *unit = (const floats *)block_scales + (((chunk * PANELS + panel) * TAPS + tap) * BLOCKS + block) * NV;
            EACH(i, MR) EACH(j, NV)
              sums[i][j] += __builtin_convertvector(whole[i][j], floats) * (unit[j] * steps_of[top + i][block].scale);
          }
#else
          _Pragma("nounroll") for (long step = 0; step < STEPS; step++, column += NV, a += GROUP / PACKED, ahead += ahead_step) {
            __builtin_prefetch(ahead, 0, 2);
#if PACKED == 2
            EACH(i, MR) EACH(j, NV) sums[i][j] = dot_bf16(sums[i][j], column[j], a[i * STRIDE]);
#else
            EACH(g, GROUP) {
              EACH(i, MR) EACH(j, NV) sums[i][j] += __builtin_bit_cast(float, a[i * STRIDE + g]) * WIDEN(column[j], g);
#ifdef __AVX2__  // Left alone, the compiler interleaves the two halves of a group, and 16 registers cannot hold both.
              EACH(i, MR) EACH(j, NV) __asm__ volatile("" : "+v"(sums[i][j]) : : "memory");
#endif
            }
#endif
          }
#endif
        }

        floats done[MR][NV];
        EACH(i, MR) EACH(j, NV) done[i][j] = sums[i][j];
        _Pragma("nounroll") for (long i = 0; i < MIN(MR, count - tile * MR); i++) {
          const long m = first + tile * MR + i;
#ifdef HAS_ROW_SCALES
          EACH(j, NV) done[i][j] *= ((const floats *)row_scales)[panel * NV + j];
#endif
#ifdef SWIGLU  // The first half of a panel is the gate, and the second half is what it multiplies.
          EACH(j, NV / 2) {
            const long n = (panel * NV / 2 + j) * LANES;
            floats g = done[i][j];
            store(out + m * N + n, 0, N % NR ? N - n : LANES, g / (1 + exp2v(g * -1.44269504f)) * done[i][NV / 2 + j]);
          }
#else  // CROP values are cut from each end of the flattened output, which is how a transposed convolution drops its padding.
          EACH(j, NV) {
            const long n = panel * NR + j * LANES, at = m * N + n - CROP, from = CROP && m == 0 ? CROP - n : 0;
            const long to = CROP && m == out_rows - 1 ? N - CROP - n : N % NR ? N - n : LANES;
            floats v = done[i][j];
            if (chunk > 0) v += load(out + at, from, to);
            if (chunk == CHUNKS - 1) {
#ifdef HAS_BIAS
              v += load(bias + n, from, to);
#endif
#ifdef HAS_GATE
              v *= load(gate + n, from, to);
#endif
#ifdef HAS_RESIDUAL
              v += load(residual + at, from, to);
#endif
            }
            store(out + at, from, to, v);
          }
#endif
        }
      }
    }
  }
}
