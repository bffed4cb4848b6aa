// The gradient of silu(gate) * up. In `factors` and `out` each panel holds HALF gates, and then the values that they multiply.
KERNEL NAME(BUFFERS, long job, long jobs, long rows, long unused) {
  for (long t = rows * job / jobs; t < rows * (job + 1) / jobs; t++)
    for (long n = 0; n < PANELS * HALF; n += LANES) {
      const long at = (t * PANELS + n / HALF) * 2 * HALF + n % HALF;
      const floats gate = *(const floats *)(factors + at), up = *(const floats *)(factors + at + HALF);
      const floats sigmoid = 1 / (1 + exp2v(gate * -1.44269504f)), d = load(dy + t * WIDTH + n, 0, WIDTH - n) * sigmoid;
      *(floats *)(out + at) = d * up * (1 + gate * (1 - sigmoid));
      *(floats *)(out + at + HALF) = d * gate;
    }
}
