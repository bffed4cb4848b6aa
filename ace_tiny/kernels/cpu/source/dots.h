// The narrow dot products. Where a processor lacks the instruction, the same sums come from wider ones.
#ifndef OFFSET
#define OFFSET 0
#endif

// The nearest BF16 values
INLINE shorts to_bf16(floats v) {
#if defined(__AVX512BF16__) && LANES == 16
  shorts narrow;
  __asm__("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(v));
  return narrow;
#else
  return __builtin_convertvector(((words)v + 0x7fff + ((words)v >> 16 & 1)) >> 16, shorts);
#endif
}

// sum += a0 b0 + a1 b1, over the two BF16 values of each word
INLINE floats dot_bf16(floats sum, words a, words b) {
#if defined(__AVX512BF16__) && LANES == 16
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__ARM_FEATURE_BF16)
  __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
#else
  sum += (floats)(a << 16) * (floats)(b << 16);
  sum += (floats)(a & 0xffff0000u) * (floats)(b & 0xffff0000u);
#endif
  return sum;
}

// sum += w0 a0 + ... + w3 a3, over the four bytes of each word. x86 wants w unsigned, so there it is stored plus OFFSET.
INLINE ints dot_int8(ints sum, words w, words a) {
#if defined(__AVX512VNNI__) && LANES == 16
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(a));
#elif defined(__AVXVNNI__) && LANES == 8
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(a));
#elif defined(__ARM_FEATURE_DOTPROD)
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(a));
#elif defined(__AVX512BW__) || (defined(__AVX2__) && LANES == 8)
  typedef short pairs __attribute__((ext_vector_type(2 * LANES)));
  ints even, odd;
  __asm__("vpmaddwd %2, %1, %0" : "=v"(even) : "v"(w & 0x00ff00ffu), "v"((pairs)a << 8 >> 8));
  __asm__("vpmaddwd %2, %1, %0" : "=v"(odd) : "v"(w >> 8 & 0x00ff00ffu), "v"((pairs)a >> 8));
  sum += even + odd;
#else
  EACH(g, 4) sum += (OFFSET ? (ints)(w >> 8 * g & 255) : (ints)(w << (24 - 8 * g)) >> 24) * ((ints)(a << (24 - 8 * g)) >> 24);
#endif
  return sum;
}
