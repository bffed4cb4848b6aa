// out[m, n] = after(sum over tap, k of before(x[m + tap * DILATION - PADDING, k]) * w[item, n, tap, k])
//
// For `count` rows from `first` on, and one share of the panels. The rows are staged once (staging.h), and then the weights
// stream past them, a tile at a time (tile.h). A kernel may hold these three files twice, with other sizes.
// Each output is summed in one fixed order, so the result does not depend on the number of threads or on the block.
//
// Weights are [items][CHUNKS][PANELS][TAPS][STEPS][NR][GROUP]: a chunk is KC inputs, a panel NR outputs, a step GROUP inputs.
#define NR (NV * LANES)
#define TAP (KC * NV / MIN(GROUP, 4))  // in vectors
#define PANEL (TAPS * TAP)
#define REACH ((TAPS - 1) * DILATION)

INLINE void OWN(matmul)(PARAMETERS, long item, long first, long count, long share, long shares, long rows) {
  typedef STORED stored;
  const long out_rows = rows + 2 * PADDING - REACH, tiles = CEIL_DIV(count, MR);
  OWN(row) staged[MC + REACH];
#ifndef HAS_FREQUENCY
  const float *frequency = 0, *amplitude = 0;
#endif
#ifndef HAS_SMOOTHING
  const float *smoothing = 0;
#endif
#ifndef HAS_BLOCK_SCALES
  const float *block_scales = 0;
#endif
#ifdef AMX
  amx_configure();
#endif

  for (long chunk = 0; chunk < CHUNKS; chunk++) {
    for (long r = 0, row = first - PADDING; r < tiles * MR + REACH; r++, row++)
      OWN(stage)(&staged[r], row >= 0 && row < rows ? x + row * K : 0, chunk, frequency, amplitude, smoothing);

    for (long panel = PANELS * share / shares; panel < PANELS * (share + 1) / shares; panel++) {
      const long place = (item * CHUNKS + chunk) * PANELS + panel;
#ifdef GGML_KIND  // Here the weights are [CHUNKS][PANELS][blocks][words of a block][NR], and one panel at a time is widened.
      stored weights[PANEL] __attribute__((aligned(64)));
      const shorts *blocks = (const shorts *)w + place * (KC / GGML_VALUES * GGML_WORDS * NV);
      widen_panel((words *)weights, blocks, GGML_KIND, KC / GGML_VALUES, GGML_VALUES, GGML_WORDS, NV, PACKED);
      const char *ahead = (const char *)weights;
      const long pace = 0;
#else
      const stored *weights = (const stored *)w + place * PANEL;
      // The tiles fetch the next panel from memory between them, so that none of them waits for it.
      const char *ahead = (const char *)(weights + PANEL);
      const long pace = CEIL_DIV(TAP / STEPS * sizeof(stored), tiles);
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
        _Pragma("nounroll") for (long tap = 0; tap < TAPS; tap++) {
          const floats *units = (const floats *)block_scales + (place * TAPS + tap) * BLOCKS * NV;
          OWN(tile)(sums, &staged[tile * MR + tap * DILATION], weights + tap * TAP, units, &ahead, pace);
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
            const long to = N % NR ? N - n : LANES;
            floats g = done[i][j], up = done[i][NV / 2 + j];
#ifdef HAS_BIAS
            g += load(bias + n, 0, to), up += load(bias + N + n, 0, to);
#endif
            store(out + m * N + n, 0, to, g / (1 + exp2v(g * -1.44269504f)) * up);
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
#ifdef AMX
  TILE(tilerelease);
#endif
}
