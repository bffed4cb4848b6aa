// out[t, h, :] = softmax over s of (q[h, t] . k[h / SHARING, s] / sqrt(HEAD)) times v[h / SHARING, s]
// for keys s < length with -BEHIND <= s - t <= AHEAD. A query that sees no key gives zeros.
// The rows may be several sequences, one after another, each with `queries`, `keys` and a length of its own.
//
// A job is NR queries of the heads that share a key head. They lie along the lanes, so the softmax needs no sum across lanes.
// Only the keys in reach are visited, SPAN at a time, so memory is constant. A word holds PACKED factors: one FP32, or two BF16.
#define NR (NV * LANES)
#define SPAN 64
#define DEPTH CEIL_DIV(HEAD, PACKED * LANES)  // vectors of words in a query or key
#define MIX_ROWS (2 * NV)                     // The second matmul's tile is as large as the first's, and lies the other way.
#define MIX_VECTORS (MR / 2)
#define WIDTH (CEIL_DIV(HEAD, MIX_VECTORS * LANES) * MIX_VECTORS)

#if PACKED == 2
#define WORDS(a, b) ((((words)(a) + 0x8000) >> 16) | (((words)(b) + 0x8000) & 0xffff0000u))
#define DOT dot_bf16
#else
#define WORDS(a, b) (words)(a)
#define DOT(sum, a, b) ((sum) + (floats)(a) * (floats)(b))
#endif

INLINE floats part(const float *row, long i) { return i * LANES < HEAD ? load(row + i * LANES, 0, HEAD - i * LANES) : 0; }

// What one head's NR queries have gathered so far
typedef struct __attribute__((aligned(64))) {
  words query[DEPTH * LANES][NV];
  floats mixed[NR][WIDTH], top[NV], total[NV];
} head_state;

INLINE void gather(head_state *h, words key[SPAN][DEPTH], words value[SPAN / PACKED][WIDTH], long first, long count, long start, long span, long end) {
  __attribute__((aligned(64))) floats scores[SPAN][NV], peak[NV], fade[NV];
  __attribute__((aligned(64))) words share[SPAN / PACKED][NV];
  for (long s = 0; s < span; s += MR) {
    floats sums[MR][NV];
    EACH(i, MR) EACH(j, NV) sums[i][j] = 0;
    _Pragma("nounroll") for (long d = 0; d < DEPTH * LANES; d++) EACH(i, MR) EACH(j, NV)
      sums[i][j] = DOT(sums[i][j], h->query[d][j], (words)((unsigned *)key[s + i])[d]);
    EACH(i, MR) EACH(j, NV) scores[s + i][j] = sums[i][j];
  }

  if (start + span > end || start + span - 1 - first > AHEAD || start - (first + NR - 1) < -BEHIND) {
    ints lane;
    EACH(i, LANES) lane[i] = i;
    for (long s = 0; s < span; s++) EACH(j, NV) {
      const ints gap = (int)((start + s < end ? start + s : 1 << 30) - first - j * LANES) - lane;
      scores[s][j] = choose((gap <= AHEAD) & (gap >= -BEHIND), scores[s][j], -1e30f);
    }
  }
  floats total[NV];
  EACH(j, NV) peak[j] = h->top[j];
  for (long s = 0; s < span; s++) EACH(j, NV) peak[j] = larger(scores[s][j], peak[j]);
  EACH(j, NV) fade[j] = exp2v(h->top[j] - peak[j]), total[j] = h->total[j] * fade[j];
  for (long s = 0; s < span; s += PACKED) EACH(j, NV) {
    floats weights[2] = {0};
    EACH(i, PACKED) total[j] += weights[i] = exp2v(scores[s + i][j] - peak[j]);
    share[s / PACKED][j] = WORDS(weights[0], weights[1]);
  }
  EACH(j, NV) h->top[j] = peak[j], h->total[j] = total[j];

  for (long d = 0; d < WIDTH; d += MIX_VECTORS)
    for (long t = 0; t < count; t += MIX_ROWS) {
      floats sums[MIX_ROWS][MIX_VECTORS];
      EACH(i, MIX_ROWS) EACH(j, MIX_VECTORS) sums[i][j] = h->mixed[t + i][d + j] * ((float *)fade)[t + i];
      _Pragma("nounroll") for (long s = 0; s < span / PACKED; s++) EACH(i, MIX_ROWS) EACH(j, MIX_VECTORS)
        sums[i][j] = DOT(sums[i][j], value[s][d + j], (words)((unsigned *)share[s])[t + i]);
      EACH(i, MIX_ROWS) EACH(j, MIX_VECTORS) h->mixed[t + i][d + j] = sums[i][j];
    }
}

KERNEL NAME(BUFFERS, long job, long jobs, long queries, long keys) {
  const long blocks = CEIL_DIV(queries, NR), first = job % blocks * NR, count = MIN(NR, queries - first);
  const long sequences = jobs / (blocks * (HEADS / SHARING)), group = job / blocks / sequences, sequence = job / blocks % sequences;
  const long begin = MAX(0, first - BEHIND), end = MIN(length[sequence], first + count + AHEAD);
  k += job / blocks * keys * HEAD;
  v += job / blocks * keys * HEAD;

  head_state heads[SHARING];
  const float to_log2 = 1.44269504f / __builtin_sqrtf(HEAD);
  _Pragma("nounroll") for (long h = 0; h < SHARING; h++) {
    __attribute__((aligned(64))) words rows[NR][DEPTH];
    for (long t = 0; t < NR; t++) {
      const float *row = q + (((group * SHARING + h) * sequences + sequence) * queries + first + MIN(t, count - 1)) * HEAD;
      EACH(i, DEPTH) rows[t][i] = WORDS(part(row, PACKED * i) * to_log2, part(row, PACKED * i + 1) * to_log2);
      EACH(i, WIDTH) heads[h].mixed[t][i] = 0;
    }
    _Pragma("nounroll") for (long d = 0; d < DEPTH * LANES; d++) EACH(t, NR)
      ((volatile unsigned *)heads[h].query[d])[t] = ((unsigned *)rows[t])[d];
    EACH(j, NV) heads[h].top[j] = -1e29f, heads[h].total[j] = 0;
  }

  for (long start = begin; start < end; start += SPAN) {
    __attribute__((aligned(64))) words key[SPAN][DEPTH], value[SPAN / PACKED][WIDTH];
    const long span = CEIL_DIV(MIN(SPAN, end - start), MR) * MR;  // The last key is repeated to fill a tile, and masked.
    for (long s = 0; s < span; s++) {
      const long at = MIN(start + s, end - 1) * HEAD, next = MIN(start + s + 1, end - 1) * HEAD;
      EACH(i, DEPTH) key[s][i] = WORDS(part(k + at, PACKED * i), part(k + at, PACKED * i + 1));
      if (s % PACKED == 0) EACH(i, WIDTH) value[s / PACKED][i] = WORDS(part(v + at, i), part(v + next, i));
    }
    _Pragma("nounroll") for (long h = 0; h < SHARING; h++) gather(&heads[h], key, value, first, count, start, span, end);
  }

  for (long t = 0; t < count; t++)
    for (long h = 0; h < SHARING; h++) {
      const float sum = ((float *)heads[h].total)[t], scale = sum == 0 ? 0 : 1 / sum;
      float *row = out + ((sequence * queries + first + t) * HEADS + group * SHARING + h) * HEAD;
      EACH(i, CEIL_DIV(HEAD, LANES)) store(row + i * LANES, 0, HEAD - i * LANES, heads[h].mixed[t][i] * scale);
    }
}
