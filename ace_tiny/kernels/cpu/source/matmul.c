// Every linear layer and direct convolution. A job takes a block of rows small enough to stay in L2, and a share of the outputs.
// With a second matmul, which is pointwise, the job takes all outputs of the first, and they never leave the cache.
// With several ITEMS, each has its own input, weights and output.
KERNEL NAME(BUFFERS, long job, long jobs, long rows, long block_rows) {
  const long out_rows = rows + GROWTH, blocks = CEIL_DIV(out_rows, block_rows), shares = jobs / ITEMS / blocks;
  const long item = job / shares / blocks, first = job / shares % blocks * block_rows, count = MIN(block_rows, out_rows - first);
#ifdef SECOND_ARGUMENTS
  float between[BLOCK_ROWS * FIRST_OUTPUTS] __attribute__((aligned(64)));
  float *middle = between - first * FIRST_OUTPUTS;
  first_matmul(middle, x, FIRST_ARGUMENTS, 0, first, count, 0, 1, rows);
  second_matmul(out, middle, SECOND_ARGUMENTS, 0, first, count, 0, 1, first + count);
#else
  out += item * (rows * FIRST_OUTPUTS + SPACER), x += item * (rows * FIRST_INPUTS + SPACER);
  first_matmul(out, x, FIRST_ARGUMENTS, item, first, count, job % shares, shares, rows);
#endif
}
