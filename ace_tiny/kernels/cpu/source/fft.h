// A convolution of 7 taps by overlap-save: a real FFT turns 16 rows into PRODUCTS rows, each of those meets its own matrix, and
// the inverse gives HOP rows. That is 23 multiplies in place of 70. cpu/fft.py transforms the weights, and explains the products.
//
// A dilated convolution is DILATION plain ones, interleaved, so that many consecutive segments cover HOP * DILATION rows together.
#define HOP 10
#define PRODUCTS 23
#define ROOT_3 1.73205081f
#define FIRST_ROW(segment) ((segment) / FFT_DILATION * (HOP * FFT_DILATION) + (segment) % FFT_DILATION)

// sum + v cos(sixteenths of a turn). The angle is a constant, so the compiler is left with an add, a multiply-add or nothing.
INLINE floats turned(floats sum, floats v, int sixteenths) {
  const int from_axis = MIN(sixteenths & 15, -sixteenths & 15), angle = MIN(from_axis, 8 - from_axis);
  const float cosine = angle == 0 ? 1 : angle == 1 ? 0.92387953f : angle == 2 ? 0.70710678f : 0.38268343f;
  return angle == 4 ? sum : sum + v * (from_axis > 4 ? -cosine : cosine);
}

// One segment of x, after Snake, into the same row of PRODUCTS matrices that lie `apart` floats from each other
INLINE void forward_fft(float *restrict to, long apart, const float *x, long rows, long segment, const float *frequency, const float *amplitude) {
  const long top = FIRST_ROW(segment) - FFT_PADDING, next = FIRST_ROW(segment + 1) - FFT_PADDING;
  const int inside = top >= 0 && top + 15 * FFT_DILATION < rows;
  _Pragma("nounroll") for (long c = 0; c < FFT_INPUTS; c += LANES, to += LANES) {
    floats v[16];
    EACH(n, 16) __builtin_prefetch(x + (next + n * FFT_DILATION) * FFT_INPUTS + c, 0, 2);
    if (__builtin_expect(inside, 1)) {
      EACH(n, 16) v[n] = *(const floats *)(x + (top + n * FFT_DILATION) * FFT_INPUTS + c);
    } else {
      floats edge[16];
      _Pragma("nounroll") for (long n = 0, row = top; n < 16; n++, row += FFT_DILATION)
        edge[n] = row >= 0 && row < rows ? *(const floats *)(x + row * FFT_INPUTS + c) : 0;
      EACH(n, 16) v[n] = edge[n];
    }
#ifdef HAS_FFT_FREQUENCY
    EACH(n, 16) v[n] = snake(v[n], *(const floats *)(frequency + c), *(const floats *)(amplitude + c));
#endif
    EACH(odd, 2) {  // Even frequencies see the sum of the two halves and odd ones their difference, and each half is mirrored.
      floats half[8], cosines[4], sines[4];
      EACH(n, 8) half[n] = odd ? v[n] - v[n + 8] : v[n] + v[n + 8];
      EACH(n, 3) {
        const floats plus = half[n + 1] + half[7 - n], minus = half[n + 1] - half[7 - n];
        cosines[n] = odd ? minus : plus, sines[n] = odd ? plus : minus;
      }
      cosines[3] = sines[3] = half[4];
      EACH(pair, 5 - odd) {
        const int k = 2 * pair + odd;
        floats real = half[0], imaginary = -0.f;
        EACH(n, 4) real = turned(real, cosines[n], k * (n + 1)), imaginary = turned(imaginary, sines[n], k * (n + 1) + 4);
        *(floats *)(to + MAX(3 * k - 2, 0) * apart) = real;
        if (k % 8) {
          *(floats *)(to + (3 * k - 1) * apart) = real - imaginary * ROOT_3;
          *(floats *)(to + 3 * k * apart) = -real - imaginary * ROOT_3;
        }
      }
    }
  }
}

// The rows of one segment from its products, plus the bias and the residual. Rows from `rows` on are dropped.
INLINE void inverse_fft(float *restrict out, long rows, long segment, const float *from, long apart, const float *bias, const float *residual) {
  _Pragma("nounroll") for (long c = 0; c < FFT_OUTPUTS; c += LANES, from += LANES) {
    const long to = FFT_OUTPUTS % LANES ? FFT_OUTPUTS - c : LANES;
    floats cosines[6], sines[6], y[HOP];
    EACH(n, 6) cosines[n] = *(const floats *)from + (bias ? load(bias + c, 0, to) : -0.f), sines[n] = -0.f;
    EACH(j, 8) {
      const int k = j + 1;
      floats real = *(const floats *)(from + (3 * k - 2) * apart);
      if (k < 8) {
        const floats second = *(const floats *)(from + (3 * k - 1) * apart), third = *(const floats *)(from + 3 * k * apart);
        real -= second + third;
        EACH(n, 6) sines[n] = turned(sines[n], (third - second) * ROOT_3, k * n - 4);
      }
      EACH(n, 6) cosines[n] = turned(cosines[n], real, k * n);
    }
    EACH(m, HOP) y[m] = m < 4 ? cosines[4 - m] + sines[4 - m] : m == 4 ? cosines[0] : cosines[m - 4] - sines[m - 4];
    EACH(m, HOP) {
      const long row = FIRST_ROW(segment) + m * FFT_DILATION, at = row * FFT_OUTPUTS + c;
      if (row < rows) store(out + at, 0, to, residual ? y[m] + load(residual + at, 0, to) : y[m]);
    }
  }
}
