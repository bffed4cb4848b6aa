// out[m, n] = onto[m, n] + sum over k of a[m, k] * b[k, n], in FP32, for the thin factors of adapters and their gradients.
// `shape` is the depth, the steps of a along m and along k, and whether b lies transposed.
#define NR (NV * LANES)
#define KC 192  // rows of b that are staged at a time, and stay in L1

KERNEL NAME(BUFFERS, long job, long jobs, long rows, long columns) {
  const long depth = shape[0], row_step = shape[1], depth_step = shape[2], across = CEIL_DIV(columns, NC);
  const long top = job / across * MC, bottom = MIN(top + MC, rows), left = job % across * NC;
  floats staged[KC][NV] __attribute__((aligned(64)));

  for (long first = 0; first < depth; first += KC)
    for (long n = left; n < MIN(left + NC, columns); n += NR) {
      const long count = MIN(KC, depth - first);
      if (shape[3])
        for (long c = 0; c < NR; c++) {
          const float *column = b + MIN(n + c, columns - 1) * depth + first;
          _Pragma("clang loop vectorize(disable)") for (long k = 0; k < count; k++) ((float *)staged[k])[c] = column[k];
        }
      else
        _Pragma("nounroll") for (long k = 0; k < count; k++) EACH(j, NV)
          staged[k][j] = load(b + (first + k) * columns + n + j * LANES, 0, columns - n - j * LANES);

      for (long m = top; m < bottom; m += MR) {
        floats sums[MR][NV], done[MR][NV];
        const float *row[MR];
        EACH(i, MR) row[i] = a + MIN(m + i, rows - 1) * row_step + first * depth_step;
        EACH(i, MR) EACH(j, NV) sums[i][j] = 0;
        _Pragma("nounroll") for (long k = 0; k < count; k++) EACH(i, MR) EACH(j, NV)
          sums[i][j] += row[i][k * depth_step] * staged[k][j];
        EACH(i, MR) EACH(j, NV) done[i][j] = sums[i][j];
        _Pragma("nounroll") for (long i = 0; i < MIN(MR, bottom - m); i++) EACH(j, NV) {
          const long at = (m + i) * columns + n + j * LANES, to = columns - n - j * LANES;
          if (first) done[i][j] += load(out + at, 0, to);
#ifdef HAS_ONTO
          else done[i][j] += load(onto + at, 0, to);
#endif
          store(out + at, 0, to, done[i][j]);
        }
      }
    }
}
