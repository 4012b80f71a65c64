#pragma once

#include <immintrin.h>

namespace amp::AMP_TARGET {
constexpr int kWidth = 16;
}

#include "vector.h"

namespace amp::AMP_TARGET {

// The unmasked intrinsics trip GCC 12's -Wuninitialized; a full mask compiles to the same code.
constexpr __mmask16 kAll = 0xffff;

// `b` if `a` is NaN. Written as a comparison, this becomes a chain that outlasts the loads.
AMP_INLINE Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(kAll, a, b); }
AMP_INLINE Floats smaller(Floats a, Floats b) { return _mm512_maskz_min_ps(kAll, a, b); }
AMP_INLINE Floats larger_of_pairs(Floats a, Floats b) {
  const Bits even = lane_numbers() * 2u;
  return larger(_mm512_permutex2var_ps(a, (__m512i)even, b),
                _mm512_permutex2var_ps(a, (__m512i)(even + 1u), b));
}
AMP_INLINE void stream(float* to, Floats value) { _mm512_stream_ps(to, value); }
AMP_INLINE void end_streams() { _mm_sfence(); }
AMP_INLINE Floats root(Floats value) { return _mm512_maskz_sqrt_ps(kAll, value); }
AMP_INLINE Bits extend(Shorts shorts) {
  return (Bits)_mm512_maskz_cvtepu16_epi32(kAll, (__m256i)shorts);
}
AMP_INLINE Shorts truncate(Bits bits) {
  return (Shorts)_mm512_maskz_cvtepi32_epi16(kAll, (__m512i)bits);
}
AMP_INLINE Bits load_bytes(const uint8_t* from) {
  return (Bits)_mm512_maskz_cvtepu8_epi32(kAll, _mm_loadu_si128((const __m128i*)from));
}
AMP_INLINE void store_bytes(uint8_t* to, Bits bytes) {
  _mm_storeu_si128((__m128i*)to, _mm512_maskz_cvtepi32_epi8(kAll, (__m512i)bytes));
}
AMP_INLINE Floats from_fp16(Shorts half) { return _mm512_maskz_cvtph_ps(kAll, (__m256i)half); }
AMP_INLINE Shorts to_fp16(Floats value) {
  return (Shorts)_mm512_maskz_cvtps_ph(kAll, value, _MM_FROUND_TO_NEAREST_INT);
}
AMP_INLINE Doubles low_doubles(Floats value) {
  return _mm512_maskz_cvtps_pd(0xff, _mm512_extractf32x8_ps(value, 0));
}
AMP_INLINE Doubles high_doubles(Floats value) {
  return _mm512_maskz_cvtps_pd(0xff, _mm512_extractf32x8_ps(value, 1));
}
AMP_INLINE Doubles plus_square(Doubles sum, Doubles value) {
  return _mm512_fmadd_pd(value, value, sum);
}

}  // namespace amp::AMP_TARGET
