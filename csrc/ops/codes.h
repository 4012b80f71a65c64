// Optimizer state in 8 bits: small floats, of which each 32 neighbours share a power of two.
//
// A code has 4 bits of mantissa, and above them a sign and 3 bits of exponent for a first moment,
// or 4 bits of exponent for a second. Exponent 0 is subnormal. A scale is the fp32 exponent field
// of its group's `unit`, the smallest normal value. Every grid lies within those of smaller units,
// so a value that has been stored is stored again without loss.
#pragma once

#include "optimizers.h"

namespace amp::AMP_TARGET {

// The bits of an fp32 mantissa that a code lacks.
constexpr int kDropped = 19;
constexpr uint32_t kDroppedBits = (1u << kDropped) - 1;

// Keeps decoded values clear of fp32's subnormals, on which a CPU is slow.
constexpr uint32_t kLeastScale = 8;

// The codes of moment 0, which has a sign, or of moment 1.
struct Code {
  int moment;

  AMP_INLINE bool is_signed() const { return moment == 0; }

  // Inf and NaN saturate. The update has used them as they are, so the weight shows them.
  // A first moment stops at the root of where a second does, or their quotient would be huge.
  AMP_INLINE Floats size_of(Floats value) const {
    return smaller(magnitude(value), splat(is_signed() ? 0x1p63f : 0x1p126f));
  }

  // The top exponent must hold the group's `largest` size, even if that rounds up.
  AMP_INLINE Bits scale_for(Floats largest) const {
    const uint32_t below = is_signed() ? 6 : 14;
    const Bits top = (bits_of(largest) + kDroppedBits) >> 23, least = Bits{} + kLeastScale + below;
    return (top > least ? top : least) - below;
  }

  // Doubling the normal sizes and adding the unit to the others lines both up with fp32's own
  // bits. Rounding is then an integer sum and a shift.
  AMP_INLINE Bits encode(Floats value, Bits unit, Bits noise) const {
    const Floats size = size_of(value), lifted = size + larger(size, from_bits(unit));
    const Bits dither = is_signed() ? noise >> (32 - kDropped) : noise & kDroppedBits;
    const Bits code = (bits_of(lifted) - unit + dither) >> kDropped;
    if (is_signed()) return value < 0.0f ? code | 0x80u : code;
    // A second moment of zero beside a first that is not would make a huge step.
    const Bits one = Bits{} + 1u, least = bits_of(size) < one ? bits_of(size) : one;
    return code > least ? code : least;
  }

  AMP_INLINE Floats decode(Bits code, Bits unit) const {
    const Floats lifted = from_bits(((is_signed() ? code & 0x7fu : code) << kDropped) + unit);
    const Floats size = smaller(lifted - from_bits(unit), lifted * 0.5f);
    return is_signed() ? from_bits(bits_of(size) | (code << 24 & kSignBit)) : size;
  }
};

// One hash serves a group, and each element adds a constant of its own. For any one element the
// noise is still uniform, and independent from step to step.
AMP_INLINE Bits noise_of_group(const Noise& noise, Bits index) {
  return noise.word(index & ~uint32_t{kGroup - 1});
}
AMP_INLINE Bits noise_in_group(Bits of_group, Bits place) { return of_group + place * 0x9e3779b9u; }

constexpr int kFirstMoment = 3;

// Shows an op the moments as columns of fp32. Its back end encodes what the op leaves there.
template <class Cursor, int kMoments>
struct Decoded {
  Cursor& at;
  Bits noise;
  Floats moments[kMoments];

  static AMP_INLINE bool is_own(int column) { return column >= kFirstMoment; }
  static AMP_INLINE int place(int column) { return (column - kFirstMoment) % kMoments; }

  AMP_INLINE bool has(int column) const {
    return is_own(column) ? column < kFirstMoment + kMoments : at.has(column);
  }
  AMP_INLINE DType dtype(int column) const {
    return is_own(column) ? DType::kFloat32 : at.dtype(column);
  }
  AMP_INLINE Floats load(int column) const {
    return is_own(column) ? moments[place(column)] : at.load(column);
  }
  AMP_INLINE void store(int column, Floats value) {
    if (is_own(column)) moments[place(column)] = value;
    else at.store(column, value);
  }
  AMP_INLINE void store_exact(int column, Floats value) { at.store_exact(column, value); }
  AMP_INLINE void add_square(Floats value) { at.add_square(value); }
};

template <class Cursor, int kMoments>
AMP_INLINE Bits noise_at(Decoded<Cursor, kMoments>& at, const Noise&, int) {
  return at.noise;
}

constexpr Signature with_codes(Signature signature, int moments) {
  signature.coded = moments;
  return signature;
}

// These ops come in two halves, for a CPU to run in two loops. In one, the chain from a code
// through root and quotient to the weight is longer than it can look ahead.

// Columns: grad, param, companion, the codes of both moments, their scales, step.
struct AdamCoded : Adam {
  enum { kStep = 7 };
  static constexpr Signature signature() {
    return with_codes({5, 8, 0b11111011, 0b11111, 0b11111110, 0b100, false, true}, 2);
  }

  static AMP_INLINE void advance(const Launch&, const Row& row) { row.scalar<float>(kStep) += 1; }

  AMP_INLINE AdamCoded(const Launch& launch, const Row& row, int64_t begin)
      : Adam(launch, row, begin, kStep) {}

  template <class Cursor>
  AMP_INLINE void update_moments(Cursor& at) const {
    Floats grad = gradient(at), mean, square;
    if (!decoupled) grad = plus_decay(grad, load_weight(at), true);
    average(at, grad, mean, square);
  }

  template <class Cursor>
  AMP_INLINE void update_weight(Cursor& at) const {
    descend(at, load_weight(at), at.load(kFirstMoment), at.load(kFirstMoment + 1));
  }
};

// Columns: grad, param, companion, the codes of the momentum, their scales.
struct SgdCoded : Sgd {
  static constexpr Signature signature() {
    return with_codes({4, 5, 0b11011, 0b1111, 0b11110, 0b100}, 1);
  }

  AMP_INLINE SgdCoded(const Launch& launch, const Row& row, int64_t begin)
      : Sgd(launch, row, begin) {}

  template <class Cursor>
  AMP_INLINE void update_moments(Cursor& at) const {
    (*this)(at);
  }

  template <class Cursor>
  AMP_INLINE void update_weight(Cursor&) const {}
};

}  // namespace amp::AMP_TARGET
