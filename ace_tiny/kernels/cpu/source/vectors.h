// What every kernel shares. Written with clang's portable vectors of LANES floats, so one source serves AVX-512, AVX2 and NEON.
// The loader jumps to the first byte of the object, so each file holds one function and its helpers are always inlined.
#define INLINE static inline __attribute__((always_inline, min_vector_width(LANES * 32)))
#define KERNEL __attribute__((min_vector_width(LANES * 32))) void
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

// Adding 1.5 * 2^23 leaves no bits for the fraction. Right for magnitudes under 2^22.
INLINE floats nearest(floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// 2^x to 1e-7, as 2^whole * series(rest). Under 2^-100 it is exactly zero, since denormals are very slow.
INLINE floats exp2v(floats x) {
  x = choose(x > 126.f, 126.f, x);
  floats shifted = x + 0x1.8p23f, f = x - (shifted - 0x1.8p23f);
  floats series = 1 + f * (0.69314718f + f * (0.24022651f + f * (0.05550327f + f * (0.00961806f + f * (0.00134004f + f * 0.00015461f)))));
  return choose(x < -100.f, 0.f, series * (floats)(((words)shifted + 127) << 23));
}

// sin(x)^2 to 1e-7, by a series on the nearest half turn
INLINE floats sin_squared(floats x) {
  floats turns = x * 0.318309886f, r = turns - nearest(turns), z = r * r;
  floats s = r * (3.14159265f + z * (-5.16771276f + z * (2.55016332f + z * (-0.59925219f + z * (0.08205038f + z * -0.00702836f)))));
  return s * s;
}

// 1 / sqrt(mean(x^2) + EPSILON)
INLINE float inverse_rms(const float *x, long n, float epsilon) {
  floats squares = 0;
  for (long c = 0; c < n; c += LANES) {
    floats v = load(x + c, 0, n - c);
    squares += v * v;
  }
  float sum = 0;
  EACH(i, LANES) sum += squares[i];
  return 1 / __builtin_sqrtf(sum / n + epsilon);
}
