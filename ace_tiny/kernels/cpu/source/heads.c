// out[h, t, :] = rotate(norm(x[t, FIRST + h, :])), for HEADS heads out of the ALL_HEADS in a row
#define HALF (HEAD / 2)

KERNEL NAME(BUFFERS, long job, long jobs, long rows, long unused) {
  for (long t = rows * job / jobs; t < rows * (job + 1) / jobs; t++)
    for (long h = 0; h < HEADS; h++) {
      const float *from = x + (t * ALL_HEADS + FIRST + h) * HEAD;
      float *to = out + (h * rows + t) * HEAD;
#ifdef HAS_GAIN
      const float scale = inverse_rms(from, HEAD, EPSILON);
#endif
      for (long c = 0; c < HALF; c += LANES) {
        floats a = load(from + c, 0, HALF - c), b = load(from + HALF + c, 0, HALF - c);
#ifdef HAS_GAIN
        a *= scale * load(gain + c, 0, HALF - c);
        b *= scale * load(gain + HALF + c, 0, HALF - c);
#endif
#ifdef HAS_ROPE
        const floats cosine = load(rope + t * HEAD + c, 0, HALF - c), sine = load(rope + t * HEAD + HALF + c, 0, HALF - c);
        const floats turned = a * cosine - b * sine;
        b = b * cosine + a * sine;
        a = turned;
#endif
        store(to + c, 0, HALF - c, a);
        store(to + HALF + c, 0, HALF - c, b);
      }
    }
}
