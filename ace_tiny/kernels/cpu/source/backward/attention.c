// The gradient of ../attention.c. out[h] holds that of the queries, and then this head's share of those of the keys and values.
// `shape` is the number of keys that are not padding.
//
// A job is one head, so each sum has one order. It takes NR queries at a time along the lanes, and computes their weights again.
#define NR (NV * LANES)
#define WIDE (CEIL_DIV(HEAD, NR) * NV)  // vectors in a padded row
#define DIMS (CEIL_DIV(HEAD, MR) * MR)

// to[s, t] = rows[s, :] . lanes[:, t]
INLINE void dots(floats (*to)[NV], const float *rows, long span, floats (*lanes)[NV]) {
  for (long s = 0; s < span; s += MR) {
    floats sums[MR][NV];
    const float *row[MR];
    EACH(i, MR) row[i] = rows + MIN(s + i, span - 1) * HEAD;
    EACH(i, MR) EACH(j, NV) sums[i][j] = 0;
    _Pragma("nounroll") for (long d = 0; d < HEAD; d++) EACH(i, MR) EACH(j, NV) sums[i][j] += row[i][d] * lanes[d][j];
    EACH(i, MR) EACH(j, NV) to[s + i][j] = sums[i][j];
  }
}

// to[s, :] += sum over t of shares[s, t] * rows[t, :]
INLINE void gather(float *to, floats (*shares)[NV], long span, floats (*rows)[WIDE], long count) {
  for (long s = 0; s < span; s += MR)
    _Pragma("nounroll") for (long c = 0; c < WIDE; c += NV) {
      floats sums[MR][NV], done[MR][NV];
      EACH(i, MR) EACH(j, NV) sums[i][j] = 0;
      _Pragma("nounroll") for (long t = 0; t < count; t++) EACH(i, MR) EACH(j, NV)
        sums[i][j] += ((float *)shares[s + i])[t] * rows[t][c + j];
      EACH(i, MR) EACH(j, NV) done[i][j] = sums[i][j];
      _Pragma("nounroll") for (long i = 0; i < MIN(MR, span - s); i++) EACH(j, NV) {
        float *at = to + (s + i) * HEAD + (c + j) * LANES;
        const long left = HEAD % NR ? HEAD - (c + j) * LANES : LANES;
        store(at, 0, left, load(at, 0, left) + done[i][j]);
      }
    }
}

KERNEL NAME(BUFFERS, long head, long jobs, long queries, long keys) {
  out += head * (queries + 2 * keys) * HEAD;
  k += head / SHARING * keys * HEAD;
  v += head / SHARING * keys * HEAD;
  for (long c = 0; c < (queries + 2 * keys) * HEAD; c += LANES) store(out + c, 0, (queries + 2 * keys) * HEAD - c, 0);

  // Index 0 is the queries and what leads to the keys' gradient. Index 1 is dy and what leads to the values'.
  floats lanes[2][DIMS][NV] __attribute__((aligned(64))), rows[2][NR][WIDE] __attribute__((aligned(64)));
  floats shares[2][MIN(keys, NR + BEHIND + AHEAD) + MR][NV] __attribute__((aligned(64)));
  const float scale = 1 / __builtin_sqrtf(HEAD);
  ints position[NV];

  for (long first = 0; first < queries; first += NR) {
    const long count = MIN(NR, queries - first), begin = MAX(0, first - BEHIND), span = MIN(*shape, first + count + AHEAD) - begin;
    if (span <= 0) break;
    _Pragma("nounroll") for (long side = 0; side < 2; side++) {
      for (long t = 0; t < NR; t++) {
        const long at = first + MIN(t, count - 1);
        const float *row = side ? dy + (at * HEADS + head) * HEAD : q + (head * queries + at) * HEAD;
        _Pragma("nounroll") for (long c = 0; c < WIDE; c++) rows[side][t][c] = load(row + c * LANES, 0, HEAD - c * LANES);
        _Pragma("clang loop vectorize(disable) unroll_count(4)") for (long d = 0; d < HEAD; d++) ((float *)lanes[side][d])[t] = row[d];
        ((int *)position)[t] = first + t;
      }
      dots(shares[1 - side], (side ? v : k) + begin * HEAD, span, lanes[side]);
    }

    _Pragma("nounroll") for (long j = 0; j < NV; j++) {
      floats peak = -1e29f, total = 0, mean = 0;
      for (long s = 0; s < span; s++) {
        const ints gap = (int)(begin + s) - position[j];
        shares[1][s][j] = choose((gap <= AHEAD) & (gap >= -BEHIND), shares[1][s][j] * (scale * 1.44269504f), -1e30f);
        peak = larger(shares[1][s][j], peak);
      }
      for (long s = 0; s < span; s++) {
        total += shares[1][s][j] = exp2v(shares[1][s][j] - peak);
        mean += shares[1][s][j] * shares[0][s][j];
      }
      const floats inverse = choose(total == 0, 0, 1 / total);
      for (long s = 0; s < span; s++) {
        shares[1][s][j] *= inverse;
        shares[0][s][j] = shares[1][s][j] * (shares[0][s][j] - mean * inverse) * scale;
      }
    }

    _Pragma("nounroll") for (long side = 0; side < 2; side++)
      gather(out + (queries + side * keys + begin) * HEAD, shares[side], span, rows[side], count);

    _Pragma("nounroll") for (long d = 0; d < HEAD; d += MR) {
      floats sums[MR][NV];
      EACH(i, MR) EACH(j, NV) sums[i][j] = 0;
      _Pragma("nounroll") for (long s = 0; s < span; s++) EACH(i, MR) EACH(j, NV)
        sums[i][j] += k[(begin + s) * HEAD + (HEAD % MR ? MIN(d + i, HEAD - 1) : d + i)] * shares[0][s][j];
      EACH(i, MR) EACH(j, NV) lanes[0][d + i][j] = sums[i][j];
    }
    for (long t = 0; t < count; t++)
      _Pragma("clang loop vectorize(disable) unroll_count(4)") for (long d = 0; d < HEAD; d++)
        out[(first + t) * HEAD + d] = ((float *)lanes[0][d])[t];
  }
}
