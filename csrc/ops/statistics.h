// Guards the running statistics of batch norm.
#pragma once

#include "formats.h"

namespace amp::AMP_TARGET {

// Each row is one layer. If its first number in `stats` is finite, the layer's statistics are
// copied to the spare ones, and otherwise back from them.
struct KeepFinite {
  enum Column { kMean, kVariance, kSpareMean, kSpareVariance, kCount, kSpareCount };
  static constexpr Signature signature() {
    return {4, 6, 0b111111, 0b1111, 0b111111, 0b110000, false, true, false, DType::kInt64};
  }

  bool keeps;

  static AMP_INLINE bool is_finite(const Launch& launch, const Row& row) {
    const double sum = launch.stats ? launch.stats[2 * row.index] : 0;
    return sum - sum == 0;
  }

  static AMP_INLINE void advance(const Launch& launch, const Row& row) {
    int64_t &count = row.scalar<int64_t>(kCount), &spare = row.scalar<int64_t>(kSpareCount);
    count = spare = is_finite(launch, row) ? count : spare;
  }

  AMP_INLINE KeepFinite(const Launch& launch, const Row& row, int64_t)
      : keeps(is_finite(launch, row)) {}

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    choose(at, kMean, kSpareMean);
    choose(at, kVariance, kSpareVariance);
  }

  template <class Cursor>
  AMP_INLINE void choose(Cursor& at, int own, int spare) const {
    const Floats fresh = at.load(own), kept = at.load(spare);
    at.store(own, keeps ? fresh : kept);
    at.store(spare, keeps ? fresh : kept);
  }
};

}  // namespace amp::AMP_TARGET
