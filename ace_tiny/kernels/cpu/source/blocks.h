// ggml's blocks, widened to a panel of ordinary weights. Each lane is one output: word i of a block holds bytes 2i and 2i + 1
// of that output's block in the file. So these are ggml's own formulas, two inputs at a time.
#define WORD(i) __builtin_convertvector(from[(i) * vectors], ints)
#define HALF(i) __builtin_convertvector(((const halves *)from)[(i) * vectors], floats)
#define BYTE(i) (WORD((i) / 2) >> (i) % 2 * 8 & 255)
#define REAL(x) __builtin_convertvector(x, floats)
#define LOOP(i, n) _Pragma("nounroll") for (int i = 0; i < (n); i++)

enum { Q8_0, Q4_K, Q5_K, Q6_K };

// Inputs 2 * pair and the next, as two vectors of floats or as one of BF16 pairs
INLINE void put(words *to, int vectors, int packed, int pair, floats even, floats odd) {
  if (packed == 2) to[pair * vectors] = ((words)even + 0x8000) >> 16 | (((words)odd + 0x8000) & 0xffff0000u);
  else to[2 * pair * vectors] = (words)even, to[(2 * pair + 1) * vectors] = (words)odd;
}

INLINE void widen_block(words *to, const shorts *from, int kind, int vectors, int packed) {
  if (kind == Q8_0) {  // a scale, then 32 signed levels
    const floats unit = HALF(0);
    EACH(i, 16) {
      const words pair = (words)WORD(1 + i);
      put(to, vectors, packed, i, REAL((ints)(pair << 24) >> 24) * unit, REAL((ints)(pair << 16) >> 24) * unit);
    }
  } else if (kind == Q6_K) {  // low nibbles, high pairs of bits, a signed multiplier for each 16 levels, and a scale
    LOOP(run, 16) {
      const floats unit = HALF(104) * REAL((BYTE(192 + run) ^ 128) - 128);
      EACH(i, 8) {
        const ints low = WORD(run / 8 * 32 + run % 4 * 8 + i) >> run % 8 / 4 * 4 & 0x0f0f;
        const ints pair = low | (WORD(64 + run / 8 * 16 + run % 2 * 8 + i) >> run % 8 / 2 * 2 & 0x0303) << 4;
        put(to, vectors, packed, run * 8 + i, REAL((pair & 255) - 32) * unit, REAL((pair >> 8) - 32) * unit);
      }
    }
  } else {  // two scales, a 6-bit multiplier of each for each 32 levels, in Q5_K the high bits, and then nibbles
    LOOP(run, 8) {
      const ints times = run < 4 ? BYTE(4 + run) & 63 : (BYTE(8 + run) & 15) | BYTE(run) >> 6 << 4;
      const ints less = run < 4 ? BYTE(8 + run) & 63 : BYTE(8 + run) >> 4 | BYTE(4 + run) >> 6 << 4;
      const floats unit = HALF(0) * REAL(times), least = HALF(1) * REAL(less);
      EACH(i, 16) {
        ints pair = WORD((kind == Q5_K ? 24 : 8) + run / 2 * 16 + i) >> run % 2 * 4 & 0x0f0f;
        if (kind == Q5_K) pair |= (WORD(8 + i) >> run & 0x0101) << 4;
        put(to, vectors, packed, run * 16 + i, REAL(pair & 255) * unit - least, REAL(pair >> 8) * unit - least);
      }
    }
  }
}

// `count` blocks of `values` weights in `size` words. Meanwhile the next panel comes from memory.
INLINE void widen_panel(words *to, const shorts *from, int kind, int count, int values, int size, int vectors, int packed) {
  LOOP(block, count) {
    const char *ahead = (const char *)(from + (count + block) * size * vectors);
    LOOP(j, vectors) {
      LOOP(line, (int)CEIL_DIV(size * sizeof(shorts), 64)) __builtin_prefetch(ahead + j * size * sizeof(shorts) + 64 * line, 0, 2);
      widen_block(to + block * values / packed * vectors + j, from + block * size * vectors + j, kind, vectors, packed);
    }
  }
}
