// Every linear layer and convolution. A job takes a block of rows small enough to stay in L2, and a share of the outputs.
// With a second matmul, which is pointwise, the job takes all outputs of the first, and they never leave the cache.
KERNEL NAME(BUFFERS, long job, long jobs, long rows, long block_rows) {
  const long out_rows = rows + GROWTH, shares = jobs / CEIL_DIV(out_rows, block_rows);
  const long first = job / shares * block_rows, count = MIN(block_rows, out_rows - first);
#ifdef SECOND_ARGUMENTS
  float between[BLOCK_ROWS * BETWEEN] __attribute__((aligned(64)));
  float *middle = between - first * BETWEEN;
  first_matmul(middle, x, FIRST_ARGUMENTS, first, count, 0, 1, rows);
  second_matmul(out, middle, SECOND_ARGUMENTS, first, count, 0, 1, first + count);
#else
  first_matmul(out, x, FIRST_ARGUMENTS, first, count, job % shares, shares, rows);
#endif
}
