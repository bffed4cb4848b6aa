// Intel's AMX: eight registers of 16 rows by 64 bytes. Four hold 32 x 32 sums, two hold inputs and two hold weights.
// Its weights are laid out as those of the vector dot products are, so both read the same panels.
#define TILE(instruction, ...) __builtin_ia32_##instruction(__VA_ARGS__)

// Each thread has its own registers, and they must be given their shapes before use.
INLINE void amx_configure(void) {
  struct __attribute__((aligned(64))) { char palette, start_row, reserved[14]; short row_bytes[16]; char rows[16]; } config;
  *(words *)&config = 0;
  config.palette = 1;
  EACH(t, 8) config.row_bytes[t] = 64, config.rows[t] = 16;
  TILE(tile_loadconfig, &config);
}

// 32 rows by 2 vectors of sums, over `steps` words of each row of `a`. The rows of `sums` and of `w` are `vectors` apart.
INLINE void amx_multiply(void *sums, long vectors, const unsigned *a, long stride, const words *w, long steps, int is_int8, const char **ahead, long pace) {
  TILE(tilezero, 0); TILE(tilezero, 1); TILE(tilezero, 2); TILE(tilezero, 3);
  _Pragma("nounroll") for (long step = 0; step < steps; step += 16, *ahead += 16 * pace) {
    _Pragma("nounroll") for (long line = 0; line < 16 * pace; line += 64) __builtin_prefetch(*ahead + line, 0, 2);
    TILE(tileloadd64, 4, a + step, 4 * stride); TILE(tileloadd64, 6, w + step * vectors, 64 * vectors);
    TILE(tileloadd64, 7, w + step * vectors + 1, 64 * vectors); TILE(tileloadd64, 5, a + 16 * stride + step, 4 * stride);
    if (is_int8) {
      TILE(tdpbsud, 0, 4, 6); TILE(tdpbsud, 1, 4, 7); TILE(tdpbsud, 2, 5, 6); TILE(tdpbsud, 3, 5, 7);
    } else {
      TILE(tdpbf16ps, 0, 4, 6); TILE(tdpbf16ps, 1, 4, 7); TILE(tdpbf16ps, 2, 5, 6); TILE(tdpbf16ps, 3, 5, 7);
    }
  }
  words *to = sums;
  TILE(tilestored64, 0, to, 64 * vectors); TILE(tilestored64, 1, to + 1, 64 * vectors);
  TILE(tilestored64, 2, to + 16 * vectors, 64 * vectors); TILE(tilestored64, 3, to + 16 * vectors + 1, 64 * vectors);
}
