// Number formats over the vocabulary of lanes/: conversions, rounding, and its noise.
#pragma once

namespace amp::AMP_TARGET {

constexpr uint32_t kSignBit = 0x80000000u, kHighHalf = 0xffff0000u;

AMP_INLINE Floats splat(float value) { return value - Floats{}; }
AMP_INLINE Floats magnitude(Floats value) { return from_bits(bits_of(value) & ~kSignBit); }

// Rounding by the bits could turn a NaN into anything. This one is a NaN in every dtype.
AMP_INLINE Floats unless_nan(Floats value, Floats rounded) {
  return value == value ? rounded : from_bits(Bits{} + 0x7fc00000u);
}

AMP_INLINE Floats nearest_bf16(Floats value) {
#ifdef __CUDA_ARCH__
  return from_bits(extend(__bfloat16_as_ushort(__float2bfloat16_rn(value))) << 16);
#else
  const Bits bits = bits_of(value);
  const Floats rounded = from_bits((bits + 0x7fffu + (bits >> 16 & 1u)) & kHighHalf);
  return unless_nan(value, rounded);
#endif
}

// An int16 travels in the high half of a float's bits and never meets arithmetic.
AMP_INLINE Floats decode(DType dtype, Shorts shorts) {
  return dtype == DType::kFloat16 ? from_fp16(shorts) : from_bits(extend(shorts) << 16);
}

AMP_INLINE Shorts encode(DType dtype, Floats value) {
  if (dtype == DType::kFloat16) return to_fp16(value);
  return truncate(bits_of(dtype == DType::kBFloat16 ? nearest_bf16(value) : value) >> 16);
}

// The value that storing in `dtype` and loading again gives.
AMP_INLINE Floats nearest(DType dtype, Floats value) {
  if (dtype == DType::kFloat16) return from_fp16(to_fp16(value));
  return dtype == DType::kBFloat16 ? nearest_bf16(value) : value;
}

// Rounds away from zero with the probability that makes the result unbiased, by adding the low
// 16 bits of `noise` below the last kept place.
AMP_INLINE Floats stochastic(DType dtype, Floats value, Bits noise) {
  if (dtype == DType::kFloat32) return value;
  Floats rounded;
  if (dtype == DType::kBFloat16) {
    rounded = from_bits((bits_of(value) + (noise & 0xffffu)) & kHighHalf);
  } else {
    // Lifted by the smallest normal, fp16's subnormals have their last place at bit 13 too.
    const Floats size = magnitude(value);
    const Floats lift = size < 0x1p-14f ? splat(0x1p-14f) : Floats{};
    const Floats cut = from_bits((bits_of(size + lift) + (noise & 0x1fffu)) & ~0x1fffu);
    rounded = from_bits(bits_of(cut - lift) | (bits_of(value) & kSignBit));
  }
  return unless_nan(value, rounded);
}

// A bijection in which every input bit reaches every output bit (MurmurHash3's constants).
template <class T>
AMP_INLINE T scramble(T x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// Counter-based: the noise depends on seed, step, row and element alone.
struct Noise {
  bool for_weights, for_state;
  uint32_t offset, mask;

  AMP_INLINE Noise(const Launch& launch, const Row& row, int64_t begin)
      : for_weights(launch.rounding != nullptr),
        for_state(launch.rounding || launch.state_rounding),
        offset(0),
        mask(0) {
    if (!for_state) return;
    const int64_t* source = for_weights ? launch.rounding : launch.state_rounding;
    absorb(source[0]);
    absorb(source[0] >> 32);
    absorb(source[1]);
    absorb(row.key);
    absorb(begin >> 32);
  }

  AMP_INLINE void absorb(int64_t word) {
    offset = scramble(offset + static_cast<uint32_t>(word) + 0x9e3779b9u);
    mask = scramble(mask ^ offset);
  }

  AMP_INLINE Bits word(Bits index) const { return scramble((index * 0x9e3779b9u + offset) ^ mask); }

  // Four independent 16-bit slices per element, the first for its weight. The compiler shares the
  // common work.
  AMP_INLINE Bits slice(Bits index, int which) const {
    const Bits both = which < 2 ? word(index) : scramble(word(index) + mask);
    return which % 2 ? both >> 16 : both;
  }
  AMP_INLINE bool has_slice(int which) const { return which == 0 ? for_weights : for_state; }
};

// 0: zero; 1: below 2^-126; e + 128: in [2^e, 2^(e+1)); 256: inf or NaN.
AMP_INLINE Bits exponent_bin(Floats value) {
  const Bits size = bits_of(value) & ~kSignBit;
  return size == 0u ? Bits{} : (size >> 23) + 1u;
}

}  // namespace amp::AMP_TARGET
