// The kernels of a convolution by FFT. A narrow one is a single kernel, whose job keeps its products in the cache.
// A wide one has too many weights for that, so it is a transform, a batch of matmuls and the inverse.
// A vector is read whole, so the matrices of a batch lie SPACER floats apart, which also spreads them over the cache's sets.
KERNEL NAME(BUFFERS, long job, long jobs, long rows, long segments) {
  const long out_rows = rows + 2 * FFT_PADDING - 6 * FFT_DILATION;
#if !INVERSE
  for (long s = segments * job / jobs; s < segments * (job + 1) / jobs; s++)
    forward_fft(out + s * FFT_INPUTS, segments * FFT_INPUTS + SPACER, x, rows, s, FREQUENCY, AMPLITUDE);
#elif !FORWARD
  for (long s = segments * job / jobs; s < segments * (job + 1) / jobs; s++)
    inverse_fft(out, out_rows, s, x + s * FFT_OUTPUTS, segments * FFT_OUTPUTS + SPACER, BIAS, RESIDUAL);
#else
  // Each product takes the place of the input before its own.
  const long first = job * JOB_SEGMENTS, count = MIN(JOB_SEGMENTS, segments - first), apart = JOB_SEGMENTS * FFT_INPUTS + SPACER;
  float spectra[PRODUCTS + 1][JOB_SEGMENTS * FFT_INPUTS + SPACER] __attribute__((aligned(64)));
  for (long s = 0; s < count; s++) forward_fft(spectra[1] + s * FFT_INPUTS, apart, x, rows, first + s, FREQUENCY, AMPLITUDE);
  _Pragma("nounroll") for (long p = 0; p < PRODUCTS; p++) first_matmul(spectra[p], spectra[p + 1], FIRST_ARGUMENTS, p, 0, count, 0, 1, count);

  _Pragma("nounroll") for (long part = 0; part < count; part += PART_SEGMENTS) {
#ifdef SECOND_ARGUMENTS
    const long top = (first + part) * HOP, end = MIN(top + PART_SEGMENTS * HOP, out_rows);
    float between[PART_SEGMENTS * HOP * FFT_OUTPUTS] __attribute__((aligned(64)));
    float *convolved = between - top * FFT_OUTPUTS;
#else
    float *convolved = out;
#endif
    for (long s = part; s < MIN(part + PART_SEGMENTS, count); s++)
      inverse_fft(convolved, out_rows, first + s, spectra[0] + s * FFT_OUTPUTS, apart, BIAS, RESIDUAL);
#ifdef SECOND_ARGUMENTS
    second_matmul(out, convolved, SECOND_ARGUMENTS, 0, top, end - top, 0, 1, end);
#endif
  }
#endif
}
