// The first part of a matmul: a chunk of one row of its input, after Snake and smoothing, in the type of the arithmetic.
// A word of it holds PACKED inputs. Integers come in blocks of BLOCK inputs, each with what one level is worth.
#define BLOCKS (KC / BLOCK)
#define STRIDE (sizeof(OWN(row)) / 4)

typedef struct __attribute__((aligned(64))) {
  unsigned words[KC / PACKED];
#ifdef HAS_BLOCK_SCALES
  float unit[BLOCKS];
#endif
#if PACKED == 4
  int start[KC / 4 / RUN];  // of the sum over each RUN words: it takes away what OFFSET adds
#endif
  char spacer;  // keeps the rows of a tile out of each other's L1 set
} OWN(row);

// `x` is null for a row of padding.
INLINE void OWN(stage)(OWN(row) *row, const float *x, long chunk, const float *frequency, const float *amplitude, const float *smoothing) {
  _Pragma("nounroll") for (long block = 0; block < BLOCKS; block++) {
    floats v[BLOCK / LANES], squares[2] = {0};
    _Pragma("unroll 8") for (long i = 0; i < BLOCK / LANES; i++) {
      const long k = chunk * KC + block * BLOCK + i * LANES, to = K == CHUNKS * KC ? LANES : K - k;
      v[i] = x ? load(x + k, 0, to) : 0;
#ifdef HAS_FREQUENCY
      v[i] = snake(v[i], load(frequency + k, 0, to), load(amplitude + k, 0, to));
#endif
#ifdef HAS_SMOOTHING
      v[i] *= load(smoothing + k, 0, to);
#endif
      squares[i % 2] += v[i] * v[i];
    }
    void *to = &row->words[block * BLOCK / PACKED];

#if PACKED == 1
    EACH(i, BLOCK / LANES) ((floats *)to)[i] = v[i];
#elif defined(STORE_BF16)
    EACH(i, BLOCK / LANES) ((shorts *)to)[i] = to_bf16(v[i]);
#elif defined(STORE_INT16)
    // A dot product is at most the product of two norms, so with both norms limited no sum can leave 32 bits.
    const float norm = __builtin_sqrtf(sum_of(squares[0] + squares[1]) + 1e-30f), scale = INPUT_NORM / norm;
    _Pragma("unroll 8") for (long i = 0; i < BLOCK / LANES; i++) ((shorts *)to)[i] = __builtin_convertvector(levels_of(v[i] * scale), shorts);
    row->unit[block] = norm * (1.f / INPUT_NORM);
#else
    floats peaks = 0;
    EACH(i, BLOCK / LANES) peaks = larger_magnitude(peaks, v[i]);
#if RUN * 4 < BLOCK
    // Sums of 16 bits. A pair of bytes times 255 must not saturate, and each lane's 8 inputs of a run have a limited norm.
    EACH(i, BLOCK / LANES) peaks = larger_magnitude(peaks, v[i] + ACROSS(v[i], 1));
    floats norms = 0;
    for (int i = 0; i < BLOCK / LANES; i += 16 / LANES) {
      floats run = v[i] * v[i];
      run += LANES == 8 ? v[i + (LANES == 8)] * v[i + (LANES == 8)] : ACROSS(run, LANES / 2);
      run += ACROSS(run, 4);
      norms = larger_magnitude(norms, run + ACROSS(run, 1));
    }
    peaks = larger_magnitude(peaks, __builtin_sqrtf(largest_of(norms)) * (127.f / INPUT_NORM));
#endif
    const float peak = largest_of(peaks) + 1e-30f, scale = 127 / peak;
    ints levels[BLOCK / LANES], sums = 0;
    EACH(i, BLOCK / LANES) {
      sums += levels[i] = levels_of(v[i] * scale);
      ((bytes *)to)[i] = __builtin_convertvector(levels[i], bytes);
    }
    row->unit[block] = peak * (1.f / 127);
#if RUN * 4 < BLOCK
    EACH(run, BLOCK / 16) {
      ints halves = levels[run * 16 / LANES];
      halves += LANES == 8 ? levels[run * 16 / LANES + (LANES == 8)] : ACROSS(halves, LANES / 2);
      halves += ACROSS(halves, 4);
      halves = (halves + ACROSS(halves, 1)) * -OFFSET;
      row->start[block * (BLOCK / 16) + run] = (halves[0] & 0xffff) | (unsigned)halves[2] << 16;
    }
#else
    row->start[block] = -OFFSET * __builtin_reduce_add(sums);
#endif
#endif
  }
}
