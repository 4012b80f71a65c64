// One float at a time: the portable CPU back end, and each CUDA thread's view of an element.
//
// Every header in this folder gives namespace amp::AMP_TARGET the same vocabulary: Floats and
// Bits with C++'s own operators (?: included), and the functions below.
#pragma once

#include <math.h>
#include <string.h>

#include "../launch.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace amp::AMP_TARGET {

constexpr int kWidth = 1;
using Floats = float;
using Bits = uint32_t;

AMP_INLINE Bits bits_of(Floats value) {
  Bits bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

AMP_INLINE Floats from_bits(Bits bits) {
  Floats value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Both give `b` if `a` is NaN.
#ifdef __CUDA_ARCH__
AMP_INLINE Floats larger(Floats a, Floats b) { return fmaxf(a, b); }
AMP_INLINE Floats smaller(Floats a, Floats b) { return fminf(a, b); }
#else
AMP_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
AMP_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
#endif
// Of each two neighbours in `a` and then `b`, neither NaN.
AMP_INLINE Floats larger_of_pairs(Floats a, Floats b) { return larger(a, b); }
AMP_INLINE void stream(float* to, Floats value) { memcpy(to, &value, sizeof value); }
AMP_INLINE void end_streams() {}
AMP_INLINE Floats root(Floats value) { return sqrtf(value); }
AMP_INLINE Bits lane_numbers() { return 0; }

// Shorts are 16-bit patterns as they lie in memory.
using Shorts = uint16_t;
AMP_INLINE Bits extend(Shorts shorts) { return shorts; }
AMP_INLINE Shorts truncate(Bits bits) { return static_cast<Shorts>(bits); }

AMP_INLINE Bits load_bytes(const uint8_t* from) { return *from; }
AMP_INLINE void store_bytes(uint8_t* to, Bits bytes) { *to = static_cast<uint8_t>(bytes); }

AMP_INLINE Floats from_fp16(Shorts half) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(half));
#else
  const Bits sign = Bits{half & 0x8000u} << 16, rest = half & 0x7fffu;
  if (rest >= 0x7c00) return from_bits(sign | 0x7f800000 | rest << 13);
  if (rest < 0x0400) return from_bits(sign | bits_of(static_cast<float>(rest) * 0x1p-24f));
  return from_bits(sign | ((rest << 13) + ((127 - 15) << 23)));
#endif
}

AMP_INLINE Shorts to_fp16(Floats value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const Bits sign = bits_of(value) >> 16 & 0x8000, rest = bits_of(value) & 0x7fffffff;
  const float size = from_bits(rest);
  if (size != size) return truncate(sign | 0x7e00);
  if (size >= 65520.0f) return truncate(sign | 0x7c00);
  if (size < 0x1p-14f) return truncate(sign | static_cast<Bits>(nearbyintf(size * 0x1p24f)));
  const Bits rebiased = rest - ((127 - 15) << 23);
  return truncate(sign | (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13);
#endif
}

struct SquareSum {
  double sum = 0;
  AMP_INLINE void add(Floats value) {
#ifdef __CUDA_ARCH__
    // The same bits, since the square is exact, and most GPUs are short of double arithmetic.
    sum = fma(double{value}, double{value}, sum);
#else
    sum = sum + double{value} * double{value};
#endif
  }
  AMP_INLINE double total() const { return sum; }
};

}  // namespace amp::AMP_TARGET
