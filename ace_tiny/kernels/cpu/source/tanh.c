// out[t, :] = tanh(x[t, :] * slope) * gain + shift, where those three are the rows of `terms`
KERNEL NAME(BUFFERS, long job, long jobs, long rows, long unused) {
  for (long t = rows * job / jobs; t < rows * (job + 1) / jobs; t++)
    for (long c = 0; c < WIDTH; c += LANES) {
      const floats v = tanhv(load(x + t * WIDTH + c, 0, WIDTH - c) * load(terms + c, 0, WIDTH - c));
      store(out + t * WIDTH + c, 0, WIDTH - c, v * load(terms + WIDTH + c, 0, WIDTH - c) + load(terms + 2 * WIDTH + c, 0, WIDTH - c));
    }
}
