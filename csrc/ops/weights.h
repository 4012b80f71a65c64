// The ways a weight is stored. Updates see an fp32 value, whichever it is.
//
//   param   companion
//   any     absent      a plain weight, rounded to nearest or stochastically
//   fp32    a float     a master and the model's copy of it
//   bf16    int16       a compact master: the weight, and what its fp32 bits differ by
#pragma once

#include "gradients.h"

namespace amp::AMP_TARGET {

// Column 0 is the gradient in an update, and the fp32 value in the ops below.
constexpr int kParam = 1, kCompanion = 2;

template <class Cursor>
AMP_INLINE Floats load_weight(Cursor& at) {
  const Floats param = at.load(kParam);
  if (!at.has(kCompanion)) return param;
  const Floats companion = at.load(kCompanion);
  if (at.dtype(kCompanion) != DType::kInt16) {
    // A copy that is not the rounded master was written by the user, and wins.
    return nearest(at.dtype(kCompanion), param) == companion ? param : companion;
  }
  const Bits remainder = ((bits_of(companion) >> 16) ^ 0x8000u) - 0x8000u;
  const Floats joined = from_bits(bits_of(param) + remainder);
  // A zero or inf written over the weight would turn into NaN with the old remainder.
  return joined == joined ? joined : param;
}

template <class Cursor>
AMP_INLINE Bits noise_at(Cursor& at, const Noise& noise, int slice) {
  return noise.slice(at.index(), slice);
}

// Stores in any float column, and returns what a load will give.
template <class Cursor>
AMP_INLINE Floats store_rounded(Cursor& at, int column, Floats value, const Noise& noise,
                                int slice) {
  const DType dtype = at.dtype(column);
  if (noise.has_slice(slice) && dtype != DType::kFloat32) {
    value = stochastic(dtype, value, noise_at(at, noise, slice));
    at.store_exact(column, value);
  } else {
    at.store(column, value);
  }
  return nearest(dtype, value);
}

template <class Cursor>
AMP_INLINE void store_weight(Cursor& at, Floats value, const Noise& noise) {
  if (!at.has(kCompanion)) {
    store_rounded(at, kParam, value, noise, 0);
  } else if (at.dtype(kCompanion) == DType::kInt16) {
    // Ties go away from zero: to even, the remainder would need a 17th bit.
    const Floats weight = from_bits((bits_of(value) + 0x8000u) & kHighHalf);
    at.store_exact(kParam, unless_nan(value, weight));
    at.store(kCompanion, from_bits(bits_of(value) << 16));
  } else {
    at.store(kParam, value);
    at.store(kCompanion, value);
  }
}

struct ReadWeights : NoRowWork {
  static constexpr Signature signature() { return {3, 3, 0b011, 0b110, 0b001, 0b100}; }

  AMP_INLINE ReadWeights(const Launch&, const Row&, int64_t) {}

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    at.store(0, load_weight(at));
  }
};

struct WriteWeights : NoRowWork {
  static constexpr Signature signature() { return {3, 3, 0b011, 0b001, 0b110, 0b100}; }

  Noise noise;

  AMP_INLINE WriteWeights(const Launch& launch, const Row& row, int64_t begin)
      : noise(launch, row, begin) {}

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    store_weight(at, at.load(0), noise);
  }
};

// Moves a running average a share of the way to the weight.
struct Average : NoRowWork {
  static constexpr Signature signature() { return {3, 3, 0b011, 0b111, 0b001, 0b100}; }

  float share;

  AMP_INLINE Average(const Launch& launch, const Row&, int64_t) : share(float(launch.numbers[0])) {}

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    const Floats average = at.load(0), weight = load_weight(at);
    // A mask of -inf, or a minimum that starts at inf, must not become NaN.
    const Floats blend = average + (weight - average) * share;
    at.store(0, average - average == 0.0f ? blend : weight);
  }
};

}  // namespace amp::AMP_TARGET
