// Finds, by value, the writes that torch does not count.
#pragma once

#include "gradients.h"

namespace amp::AMP_TARGET {

// The first sum is that of the squares. The second also changes with a sign or a place.
struct Fingerprint : NoRowWork {
  static constexpr Signature signature() { return {1, 1, 1, 1, 0}; }

  AMP_INLINE Fingerprint(const Launch&, const Row&, int64_t) {}

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    const Floats x = at.load(0);
    const Bits mixed = scramble(at.index() ^ (bits_of(x) & kSignBit));
    at.add_square(x);
    at.add_second_square(x * from_bits((mixed & 0x7fffffu) | 0x3f000000u));
  }
};

// Copies the rows whose first number in `stats` is not zero.
struct CopyWhere : NoRowWork {
  static constexpr Signature signature() { return {2, 2, 0b11, 0b11, 0b10}; }

  bool copies;

  AMP_INLINE CopyWhere(const Launch& launch, const Row& row, int64_t)
      : copies(launch.stats && launch.stats[2 * row.index] != 0) {}

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    at.store(1, copies ? at.load(0) : at.load(1));
  }
};

}  // namespace amp::AMP_TARGET
