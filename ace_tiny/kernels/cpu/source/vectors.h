// What every kernel shares. Written with clang's portable vectors of LANES floats, so one source serves AVX-512, AVX2 and NEON.
// The loader jumps to the first byte of the object, so each file holds one function and its helpers are always inlined.
#define INLINE static inline __attribute__((always_inline, min_vector_width(LANES * 32)))
#ifdef WINDOWS_ABI  // The object is ELF there too, so a long has 64 bits.
#define KERNEL __attribute__((ms_abi, min_vector_width(LANES * 32))) void
#else
#define KERNEL __attribute__((min_vector_width(LANES * 32))) void
#endif
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)
#define VECTOR(name, type) typedef type name __attribute__((ext_vector_type(LANES), aligned(1), may_alias))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

VECTOR(floats, float);
VECTOR(halves, __fp16);
VECTOR(ints, int);
VECTOR(words, unsigned);
VECTOR(shorts, unsigned short);
VECTOR(bytes, signed char);

// Lanes [from, to) of the vector at p. The others read as zero, and their memory is not touched.
INLINE floats load(const float *p, long from, long to) {
  if (__builtin_expect(from <= 0 && to >= LANES, 1)) return *(const floats *)p;
  float part[LANES] = {0};
  _Pragma("clang loop vectorize(disable) unroll(disable)") for (long i = MAX(from, 0); i < MIN(to, LANES); i++) part[i] = p[i];
  return *(floats *)part;
}

INLINE void store(float *p, long from, long to, floats v) {
  if (__builtin_expect(from <= 0 && to >= LANES, 1)) {
    *(floats *)p = v;
    return;
  }
  float part[LANES];
  *(floats *)part = v;
  _Pragma("clang loop vectorize(disable) unroll(disable)") for (long i = MAX(from, 0); i < MIN(to, LANES); i++) p[i] = part[i];
}

INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }

// Lane i takes the value of lane i ^ n.
#define LANE_PAIRS_4(n, i) (i) ^ n, (i + 1) ^ n, (i + 2) ^ n, (i + 3) ^ n
#if LANES == 4
#define ACROSS(v, n) __builtin_shufflevector(v, v, LANE_PAIRS_4((n) % 4, 0))
#elif LANES == 8
#define ACROSS(v, n) __builtin_shufflevector(v, v, LANE_PAIRS_4((n) % 8, 0), LANE_PAIRS_4((n) % 8, 4))
#else
#define ACROSS(v, n) __builtin_shufflevector(v, v, LANE_PAIRS_4(n, 0), LANE_PAIRS_4(n, 4), LANE_PAIRS_4(n, 8), LANE_PAIRS_4(n, 12))
#endif

INLINE float sum_of(floats v) {
  if (LANES > 8) v += ACROSS(v, 8);
  if (LANES > 4) v += ACROSS(v, 4);
  v += ACROSS(v, 2);
  return v[0] + v[1];
}

// Magnitudes order as their bits do, and a NaN, being the largest, is kept.
INLINE floats larger_magnitude(floats peaks, floats v) { return (floats)__builtin_elementwise_max((ints)peaks, (ints)v & 0x7fffffff); }
INLINE float largest_of(floats peaks) { return __builtin_bit_cast(float, __builtin_reduce_max((ints)peaks)); }

// Adding 1.5 * 2^23 leaves no bits for the fraction. Right for magnitudes under 2^22.
INLINE floats nearest(floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
INLINE ints levels_of(floats x) { return (ints)((words)(x + 0x1.8p23f) - 0x4b400000); }

// 2^x to 1e-7, as 2^whole * series(rest). Under 2^-100 it is exactly zero, since denormals are very slow.
INLINE floats exp2v(floats x) {
  x = choose(x > 126.f, 126.f, x);
  floats shifted = x + 0x1.8p23f, f = x - (shifted - 0x1.8p23f);
  floats series = 1 + f * (0.69314718f + f * (0.24022651f + f * (0.05550327f + f * (0.00961806f + f * (0.00134004f + f * 0.00015461f)))));
  return choose(x < -100.f, 0.f, series * (floats)(((words)shifted + 127) << 23));
}

// tanh(x), to 2e-7 of its range
INLINE floats tanhv(floats x) { return 1 - 2 / (1 + exp2v(x * 2.88539008f)); }

// x + amplitude * sin(frequency * x)^2. The square is right to 1e-7, by a series on the nearest half turn.
INLINE floats snake(floats x, floats frequency, floats amplitude) {
  floats turns = x * (frequency * 0.318309886f), r = turns - nearest(turns), z = r * r;
  floats series = 9.86960292f + z * (-32.4695811f + z * (42.7253848f + z * (-30.0859531f + z * (12.9907302f + z * -3.27294571f))));
  return x + amplitude * z * series;
}

// 1 / sqrt(mean(x^2) + EPSILON)
INLINE float inverse_rms(const float *x, long n, float epsilon) {
  floats squares = 0;
  for (long c = 0; c < n; c += LANES) {
    floats v = load(x + c, 0, n - c);
    squares += v * v;
  }
  return 1 / __builtin_sqrtf(sum_of(squares) / n + epsilon);
}
