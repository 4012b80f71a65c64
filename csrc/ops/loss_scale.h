// The loss-scale state machine, and the bookkeeping around it. These ops have no elements.
#pragma once

#include "formats.h"

namespace amp::AMP_TARGET {

struct NoElements {
  AMP_INLINE NoElements(const Launch&, const Row&, int64_t) {}

  template <class Cursor>
  AMP_INLINE void operator()(Cursor&) const {}
};

// What the ops that move a scale share: their first columns and numbers. Each row is one scaler.
struct Schedule : NoElements {
  using NoElements::NoElements;
  enum { kScale, kClean, kStrikes, kOverflow };
  enum { kGrowth, kBackoff, kInterval, kHysteresis, kFloor, kCeiling, kForgive, kOwnNumbers };

  static AMP_INLINE void count(const Launch& launch, const Row& row, bool overflow, bool bad_loss) {
    const double* number = launch.numbers;
    float& scale = row.scalar<float>(kScale);
    int32_t &clean = row.scalar<int32_t>(kClean), &strikes = row.scalar<int32_t>(kStrikes);
    if (overflow) {
      clean = 0;
      if (++strikes < number[kHysteresis]) return;
      // No scale helps a loss that was not finite to begin with, so it may not go below 1.
      const double floor = bad_loss ? fmax(number[kFloor], 1.0) : number[kFloor];
      scale = fminf(scale, float(fmax(scale * number[kBackoff], floor)));
      return;
    }
    if (number[kForgive] != 0) strikes = 0;
    if (clean < INT32_MAX) ++clean;
    if (clean < number[kInterval]) return;
    clean = strikes = 0;
    const float grown = float(fmin(scale * number[kGrowth], number[kCeiling]));
    if (grown - grown == 0) scale = grown;
  }
};

AMP_INLINE bool holds_non_finite(const Row& row, int column) {
  const float value = row.has(column) ? row.scalar<float>(column) : 0.0f;
  return value - value != 0;
}

// Counts one backward pass.
struct UpdateScale : Schedule {
  using Schedule::Schedule;
  enum { kStreak = 4, kLoss };
  static constexpr Signature signature() {
    return {0, 6, 0b001111, 0, 0b010111, 0b011110, false, true};
  }

  static AMP_INLINE void advance(const Launch& launch, const Row& row) {
    const bool overflow = row.scalar<int32_t>(kOverflow) != 0;
    if (row.has(kStreak)) {
      int32_t& streak = row.scalar<int32_t>(kStreak);
      streak = overflow ? streak + 1 : 0;
    }
    count(launch, row, overflow, holds_non_finite(row, kLoss));
  }
};

// Adds what one backward pass has found to a scaler's account, and clears `found` for the next.
struct NotePass : NoElements {
  using NoElements::NoElements;
  enum { kFound, kOverflow, kBadLoss, kLoss, kSkip, kLatest };
  static constexpr Signature signature() {
    return {0, 6, 0b000111, 0, 0b110111, 0b110111, false, true};
  }

  static AMP_INLINE void advance(const Launch&, const Row& row) {
    int32_t &found = row.scalar<int32_t>(kFound), &overflow = row.scalar<int32_t>(kOverflow);
    overflow = overflow || found;
    found = 0;
    if (holds_non_finite(row, kLoss)) row.scalar<int32_t>(kBadLoss) = 1;
    if (row.has(kSkip) && overflow) row.scalar<int32_t>(kSkip) = 1;
    if (row.has(kLatest)) row.scalar<int32_t>(kLatest) = overflow;
  }
};

// Tells a scaler of the passes in an account, of which the last takes the blame for an overflow.
// The account is cleared. `history` (1: an overflow, 2: a bad loss) and `after` are for the record.
struct CountPasses : Schedule {
  using Schedule::Schedule;
  enum { kBadLoss = 4, kHistory, kAfter };
  enum { kDynamic = kOwnNumbers, kPasses };
  static constexpr Signature signature() {
    return {0, 7, 0b1111111, 0, 0b1111111, 0b0111110, false, true};
  }

  static AMP_INLINE void advance(const Launch& launch, const Row& row) {
    int32_t &overflow = row.scalar<int32_t>(kOverflow), &bad_loss = row.scalar<int32_t>(kBadLoss);
    const bool backs_off = overflow && launch.numbers[kDynamic] != 0;
    for (int left = static_cast<int>(launch.numbers[kPasses]); left > 0; --left) {
      count(launch, row, left == 1 && backs_off, bad_loss);
    }
    row.scalar<int32_t>(kHistory) |= (overflow ? 1 : 0) | (bad_loss ? 2 : 0);
    row.scalar<float>(kAfter) = row.scalar<float>(kScale);
    overflow = bad_loss = 0;
  }
};

}  // namespace amp::AMP_TARGET
