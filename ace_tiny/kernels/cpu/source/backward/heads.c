// The gradient of ../heads.c, which is zero for the heads that it leaves out. One head as wide as the row is ../norm.c.
#define HALF (HEAD / 2)

KERNEL NAME(BUFFERS, long job, long jobs, long rows, long unused) {
  for (long t = rows * job / jobs; t < rows * (job + 1) / jobs; t++)
    for (long h = -FIRST; h < ALL_HEADS - FIRST; h++) {
      const int chosen = h >= 0 && h < HEADS;
      const float *from = dy + (h * rows + t) * HEAD;
      float *to = out + (t * ALL_HEADS + FIRST + h) * HEAD;
      _Pragma("nounroll") for (long c = 0; c < HEAD; c += LANES) store(to + c, 0, HEAD - c, chosen ? load(from + c, 0, HEAD - c) : 0);
      if (!chosen) continue;
#ifdef HAS_ROPE
      for (long c = 0; c < HALF; c += LANES) {
        const floats a = load(from + c, 0, HALF - c), b = load(from + HALF + c, 0, HALF - c);
        const floats cosine = load(rope + t * HEAD + c, 0, HALF - c), sine = load(rope + t * HEAD + HALF + c, 0, HALF - c);
        store(to + c, 0, HALF - c, a * cosine + b * sine);
        store(to + HALF + c, 0, HALF - c, b * cosine - a * sine);
      }
#endif
#ifdef HAS_GAIN  // With g = dy * gain and s = 1 / rms(x), the gradient is s * (g - x * s^2 * mean(g * x)).
      const float *input = x + (to - out), scale = inverse_rms(input, HEAD, EPSILON);
      floats products = 0;
      for (long c = 0; c < HEAD; c += LANES)
        products += load(to + c, 0, HEAD - c) * load(gain + c, 0, HEAD - c) * load(input + c, 0, HEAD - c);
      float along = 0;
      EACH(i, LANES) along += products[i];
      along *= scale * scale / HEAD;
      for (long c = 0; c < HEAD; c += LANES) {
        const floats g = load(to + c, 0, HEAD - c) * load(gain + c, 0, HEAD - c);
        store(to + c, 0, HEAD - c, scale * (g - load(input + c, 0, HEAD - c) * along));
      }
#endif
    }
}
