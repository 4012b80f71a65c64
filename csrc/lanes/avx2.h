#pragma once

#include <immintrin.h>

namespace amp::AMP_TARGET {
constexpr int kWidth = 8;
}

#include "vector.h"

namespace amp::AMP_TARGET {

// `b` if `a` is NaN. Written as a comparison, this becomes a chain that outlasts the loads.
AMP_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
AMP_INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
AMP_INLINE Floats larger_of_pairs(Floats a, Floats b) {
  const Floats by_halves = larger(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd));
  return (Floats)_mm256_permute4x64_pd((__m256d)by_halves, 0xd8);
}
AMP_INLINE void stream(float* to, Floats value) { _mm256_stream_ps(to, value); }
AMP_INLINE void end_streams() { _mm_sfence(); }
AMP_INLINE Floats root(Floats value) { return _mm256_sqrt_ps(value); }
AMP_INLINE Bits extend(Shorts shorts) { return (Bits)_mm256_cvtepu16_epi32((__m128i)shorts); }
AMP_INLINE Shorts truncate(Bits bits) {
  const __m256i low = (__m256i)(bits & 0xffff);
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
AMP_INLINE Bits load_bytes(const uint8_t* from) {
  return (Bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
}
AMP_INLINE void store_bytes(uint8_t* to, Bits bytes) {
  const __m128i shorts = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)bytes),
                                          _mm256_extracti128_si256((__m256i)bytes, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packus_epi16(shorts, shorts));
}
AMP_INLINE Floats from_fp16(Shorts half) { return _mm256_cvtph_ps((__m128i)half); }
AMP_INLINE Shorts to_fp16(Floats value) {
  return (Shorts)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}
AMP_INLINE Doubles low_doubles(Floats value) {
  return _mm256_cvtps_pd(_mm256_castps256_ps128(value));
}
AMP_INLINE Doubles high_doubles(Floats value) {
  return _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1));
}
AMP_INLINE Doubles plus_square(Doubles sum, Doubles value) {
  return _mm256_fmadd_pd(value, value, sum);
}

}  // namespace amp::AMP_TARGET
