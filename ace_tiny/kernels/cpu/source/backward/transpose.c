// From the packed form of a matrix to that of its transpose. `shape` is the chunks, chunk, panels and columns of each.
//
// Chunks and panels are multiples of LANES, so a square of LANES by LANES values lies within one of each, or wholly in the padding.
// A unit is GROUP inputs of GROUP outputs, which lie together in both forms. A job is one new panel.
#if GROUP == 2
typedef unsigned long unit;
#define TURN(u) (((u) & 0xffff00000000ffff) | ((u) >> 16 & 0xffff0000) | ((u) & 0xffff0000) << 16)
#elif VALUE_BYTES == 2
typedef unsigned short unit;
#define TURN(u) (u)
#else
typedef unsigned unit;
#define TURN(u) (u)
#endif
#define SIDE (LANES / GROUP)

// The unit at which the square of output n and input k begins
INLINE long place(const int *form, long n, long k) {
  const unsigned chunk = form[1], panels = form[2], columns = form[3], input = k, output = n;
  return (((long)(input / chunk * panels + output / columns) * chunk + input % chunk) * columns + output % columns * GROUP) / GROUP / GROUP;
}

KERNEL NAME(BUFFERS, long job, long jobs, long unused, long also_unused) {
  const int *old = shape, *new = shape + 4;
  const long from_step = old[3] / GROUP, to_step = new[3] / GROUP;
  for (long n = 0; n < new[0] * new[1]; n += LANES)
    for (long k = job * new[3]; k < (job + 1) * new[3]; k += LANES) {
      const int inside = n < old[2] * old[3] && k < old[0] * old[1];
      const unit *from = (const unit *)w + (inside ? place(old, n, k) : 0), kept = inside ? -1 : 0;
      const unit *ahead = (const unit *)w + place(old, n + 4 * LANES, k);
      unit *to = (unit *)out + place(new, k, n);
      _Pragma("nounroll") for (long i = 0; i < SIDE; i++) {
        __builtin_prefetch(ahead + i * from_step);
        EACH(j, SIDE) to[i * to_step + j] = TURN(from[j * from_step + i]) & kept;
      }
    }
}
