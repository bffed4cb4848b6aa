// Attention through a cache, which this kernel writes although it comes as an input. `spans` holds each row's first cell
// and its own. Row t's key and value go to its own cell, and then out[t, h, :] attends to the cells from the first to that one.
//
// A job is one key head and a share of the rows. A row may need those before it, so a job stores them all itself: jobs that
// overlap write the same bytes. Keys lie as [cell / SPAN][HEAD][SPAN], so that scores run along the lanes, and values as rows.
#define NV 4
#define SPAN (NV * LANES)
#define DV CEIL_DIV(HEAD, LANES)

#if VALUE_BYTES == 4
typedef float kept;
#define READ(p) (*(const floats *)(p))
#define KEEP(x) (x)
#else
typedef __fp16 kept;
#define READ(p) __builtin_convertvector(*(const halves *)(p), floats)
#define KEEP(x) ((x) > 65504.f ? 65504.f : (x) < -65504.f ? -65504.f : (x))
#endif

KERNEL NAME(BUFFERS, long job, long jobs, long rows, long cells) {
  const long group = job % GROUPS, share = job / GROUPS, shares = jobs / GROUPS, last = rows * (share + 1) / shares;
  kept *keys = (kept *)cache + group * cells * (HEAD + DV * LANES), *values = keys + cells * HEAD;
  for (long t = 0; t < last; t++) {
    const long own = spans[2 * t + 1], at = (group * rows + t) * HEAD;
    _Pragma("clang loop vectorize(disable) unroll(disable)") for (long d = 0; d < HEAD && own >= 0; d++) {
      keys[(own / SPAN * HEAD + d) * SPAN + own % SPAN] = KEEP(k[at + d]);
      values[own * DV * LANES + d] = KEEP(v[at + d]);
    }
  }

  ints lane;
  EACH(i, LANES) lane[i] = i;
  for (long t = rows * share / shares; t < last; t++) {
    const long end = spans[2 * t + 1] + 1;
    const float *query = q + (group * SHARING * rows + t) * HEAD;
    floats mixed[SHARING][DV], total[SHARING];
    float top[SHARING];
    EACH(h, SHARING) {
      EACH(j, DV) mixed[h][j] = 0;
      total[h] = 0, top[h] = -1e29f;
    }

    for (long start = spans[2 * t]; start < end; start += SPAN) {
      floats scores[SHARING][NV], weights[SHARING][NV];
      EACH(h, SHARING) EACH(j, NV) scores[h][j] = 0;
      _Pragma("nounroll") for (long d = 0; d < HEAD; d++) EACH(h, SHARING) EACH(j, NV)
        scores[h][j] += query[h * rows * HEAD + d] * READ(keys + start * HEAD + d * SPAN + j * LANES);

      EACH(h, SHARING) {
        floats peaks = top[h];
        EACH(j, NV) {
          scores[h][j] = choose(lane < (int)(end - start - j * LANES), scores[h][j] * (1.44269504f / __builtin_sqrtf(HEAD)), -1e30f);
          peaks = larger(scores[h][j], peaks);
        }
        float peak = peaks[0];
        EACH(i, LANES) peak = MAX(peak, peaks[i]);
        const floats fade = exp2v(top[h] - peak);
        top[h] = peak;
        total[h] *= fade;
        EACH(j, NV) total[h] += weights[h][j] = exp2v(scores[h][j] - peak);
        EACH(j, DV) mixed[h][j] *= fade;
      }

      _Pragma("nounroll") for (long s = 0; s < MIN(SPAN, end - start); s++) EACH(j, DV) EACH(h, SHARING)
        mixed[h][j] += ((float *)weights[h])[s] * READ(values + ((start + s) * DV + j) * LANES);
    }

    EACH(h, SHARING) {
      float sum = 0, *row = out + ((t * GROUPS + group) * SHARING + h) * HEAD;
      EACH(i, LANES) sum += total[h][i];
      EACH(j, DV) store(row + j * LANES, 0, HEAD - j * LANES, mixed[h][j] * (sum == 0 ? 0 : 1 / sum));
    }
  }
}
