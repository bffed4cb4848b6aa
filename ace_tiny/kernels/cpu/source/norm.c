// out[t, :] = x[t, :] / rms(x[t, :]) * gain + shift
KERNEL NAME(BUFFERS, long job, long jobs, long rows, long unused) {
  for (long t = rows * job / jobs; t < rows * (job + 1) / jobs; t++) {
    const float scale = inverse_rms(x + t * WIDTH, WIDTH, EPSILON);
    for (long c = 0; c < WIDTH; c += LANES) {
      floats v = load(x + t * WIDTH + c, 0, WIDTH - c) * scale * load(gain + c, 0, WIDTH - c);
#ifdef HAS_SHIFT
      v += load(shift + c, 0, WIDTH - c);
#endif
      store(out + t * WIDTH + c, 0, WIDTH - c, v);
    }
  }
}
