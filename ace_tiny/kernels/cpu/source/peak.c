// The matmul kernel's arithmetic with nothing to load: as many independent sums as its tile has, ROUNDS times over.
KERNEL NAME(BUFFERS, long job, long jobs, long unused, long also_unused) {
  floats sums[SUMS], a = *(const floats *)x, b = a;
  EACH(i, SUMS) sums[i] = a + i;
  _Pragma("nounroll") for (long round = 0; round < ROUNDS; round++) {
#if PACKED == 1
    EACH(i, SUMS) sums[i] += a * b;
#elif defined(INT16)
    EACH(i, SUMS) sums[i] = (floats)dot_int16((ints)sums[i], (words)a, (words)b);
#elif defined(NARROW)
    EACH(i, SUMS) sums[i] = (floats)dot_int8_narrow((words)sums[i], (words)a, (words)b);
#elif defined(I8MM)
    EACH(i, SUMS) sums[i] = (floats)matmul_int8((ints)sums[i], (words)a, (words)b);
#elif PACKED == 2
    EACH(i, SUMS) sums[i] = dot_bf16(sums[i], (words)a, (words)b);
#else
    EACH(i, SUMS) sums[i] = (floats)dot_int8((ints)sums[i], (words)a, (words)b);
#endif
  }
  EACH(i, SUMS) a += sums[i];
  ((floats *)out)[job] = a;
}
