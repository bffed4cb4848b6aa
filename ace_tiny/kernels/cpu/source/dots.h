// The narrow dot products. Where a processor lacks the instruction, the same sums come from wider ones.
#ifndef OFFSET
#define OFFSET 0
#endif
#if (defined(__AVX512BW__) && LANES == 16) || (defined(__AVX2__) && LANES == 8)
#define WIDE_MADD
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
#else
  EACH(g, 4) sum += (OFFSET ? (ints)(w >> 8 * g & 255) : (ints)(w << (24 - 8 * g)) >> 24) * ((ints)(a << (24 - 8 * g)) >> 24);
#endif
  return sum;
}

// sum += w0 a0 + w1 a1, over the two 16-bit integers of each word
INLINE ints dot_int16(ints sum, words w, words a) {
#if defined(__AVX512VNNI__) && LANES == 16
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(a));
#elif defined(__AVXVNNI__) && LANES == 8
  __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(a));
#elif defined(WIDE_MADD)
  ints product;  // One statement, or the compiler gathers the products first and runs out of registers.
  __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(w), "v"(a));
#else
  sum += ((ints)(w << 16) >> 16) * ((ints)(a << 16) >> 16) + ((ints)w >> 16) * ((ints)a >> 16);
#endif
  return sum;
}

#ifdef WIDE_MADD
// For x86 without VNNI: each half of a word of `sum` += w0 a0 + w1 a1, over its own two bytes. The pair saturates, and the sum wraps.
INLINE words dot_int8_narrow(words sum, words w, words a) {
  words product;
  __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(w), "v"(a));
  return sum;
}
#endif

#ifdef __ARM_FEATURE_MATMUL_INT8
// Two rows of 8 bytes times two outputs of 8 bytes. The sums are the first row's two, and then the second's.
INLINE ints matmul_int8(ints sum, words a, words w) {
  __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(w));
  return sum;
}
#endif
