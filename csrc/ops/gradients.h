// Ops that scale, combine and measure tensors.
//
// An op is built once per chunk and then called with `at`, a cursor over a few elements of one
// row: has, dtype, load and store by column; index; and the sums (add_square, add_second_square,
// track_max, check, count). cpu/ and cuda/ each supply the cursor.
#pragma once

#include "formats.h"

namespace amp::AMP_TARGET {

AMP_INLINE float inverse_scale(const Launch& launch) {
  return launch.scale ? 1.0f / *launch.scale : 1.0f;
}

// The factor of torch's clip_grad_norm_. A max_norm of zero means no clipping.
AMP_INLINE float clip_factor(const Launch& launch, const Row& row, double max_norm) {
  const double* sum_sq = launch.norms ? launch.norms + row.key : launch.sum_sq;
  if (!sum_sq || max_norm <= 0) return 1.0f;
  const double factor = max_norm / (sqrt(*sum_sq) + 1e-6);
  return factor > 1 ? 1.0f : static_cast<float>(factor);
}

struct NoRowWork {
  static AMP_INLINE void advance(const Launch&, const Row&) {}
};

// out = x * factor / scale * clip + carry. With no `out` it only measures.
// The sums and the check describe the result, but a carry that was not finite is old news.
struct Scale : NoRowWork {
  enum Column { kX, kOut, kCarry };
  enum Number { kFactor, kMaxNorm };
  static constexpr Signature signature() { return {3, 3, 0b001, 0b101, 0b010, 0, true}; }

  float factor;

  AMP_INLINE Scale(const Launch& launch, const Row& row, int64_t)
      : factor(static_cast<float>(launch.numbers[kFactor]) * inverse_scale(launch) *
               clip_factor(launch, row, launch.numbers[kMaxNorm])) {}

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    const Floats fresh = at.load(kX) * factor;
    const Floats carry = at.has(kCarry) ? at.load(kCarry) : Floats{};
    Floats result = at.has(kCarry) ? fresh + carry : fresh;
    if (at.has(kOut)) {
      at.store(kOut, result);
      result = nearest(at.dtype(kOut), result);
    }
    at.check(carry - carry == 0.0f ? result : fresh);
    at.add_square(result);
    at.track_max(result);
  }
};

// out = a * x + b * y
struct Axpby : NoRowWork {
  enum Column { kX, kY, kOut };
  enum Number { kA, kB, kCheckX, kCheckY };
  static constexpr Signature signature() { return {3, 3, 0b111, 0b011, 0b100}; }

  float a, b;
  bool check_x, check_y;

  AMP_INLINE Axpby(const Launch& launch, const Row&, int64_t)
      : a(static_cast<float>(launch.numbers[kA])),
        b(static_cast<float>(launch.numbers[kB])),
        check_x(launch.numbers[kCheckX] != 0),
        check_y(launch.numbers[kCheckY] != 0) {}

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    const Floats x = at.load(kX), y = at.load(kY);
    if (check_x) at.check(x);
    if (check_y) at.check(y);
    at.store(kOut, x * a + y * b);
  }
};

// Counts the elements by binary exponent.
struct Histogram : NoRowWork {
  static constexpr Signature signature() { return {1, 1, 1, 1, 0, 0, false, false, true}; }

  AMP_INLINE Histogram(const Launch&, const Row&, int64_t) {}

  template <class Cursor>
  AMP_INLINE void operator()(Cursor& at) const {
    at.count(exponent_bin(at.load(0)));
  }
};

}  // namespace amp::AMP_TARGET
