// The combinations of dtypes that training spends its time on.
//
// Asking for each column's dtype at every element costs more instructions than a processor can
// issue while it streams at full bandwidth. So these get a loop of their own, answers built in.
#pragma once

#include <initializer_list>

#include "optimizers.h"

namespace amp::AMP_TARGET {

// The dtypes of the first dense columns. The other dense columns are absent.
template <DType... kLeading>
struct Layout {
  static AMP_INLINE bool describes(const Row& row, int dense) {
    constexpr DType kDTypes[kMaxColumns] = {kLeading...};
    bool same = true;
    AMP_UNROLL
    for (int c = 0; c < dense; ++c) same &= row.dtype[c] == kDTypes[c];
    return same;
  }

  // The same row, with dtypes that the compiler can see.
  static AMP_INLINE Row pinned(Row row, int dense) {
    constexpr DType kDTypes[kMaxColumns] = {kLeading...};
    AMP_UNROLL
    for (int c = 0; c < dense; ++c) row.dtype[c] = kDTypes[c];
    return row;
  }

  static constexpr int bytes_per_element(unsigned columns) {
    int bytes = 0;
    for (const DType dtype : {kLeading...}) {
      if (columns & 1 && dtype != DType::kAbsent) bytes += bytes_of(dtype);
      columns >>= 1;
    }
    return bytes;
  }
};

template <class... Each>
struct Layouts {};

constexpr DType kF32 = DType::kFloat32, kF16 = DType::kFloat16, kBF16 = DType::kBFloat16;
constexpr DType kI16 = DType::kInt16, kNone = DType::kAbsent;

template <class Op>
struct Common : Layouts<> {};

// x, out, carry: measure, unscale in place, unscale into fp32, accumulate.
template <>
struct Common<Scale>
    : Layouts<Layout<kF32>, Layout<kF16>, Layout<kBF16>,
              Layout<kF32, kF32>, Layout<kF16, kF16>, Layout<kBF16, kBF16>,
              Layout<kF16, kF32>, Layout<kBF16, kF32>,
              Layout<kF32, kF32, kF32>, Layout<kF16, kF32, kF32>, Layout<kBF16, kF32, kF32>> {};

// average, param, companion
template <>
struct Common<Average> : Layouts<Layout<kF32, kF32>, Layout<kF32, kF32, kF16>,
                                 Layout<kF32, kF32, kBF16>, Layout<kF32, kBF16, kI16>> {};

// grad, param, companion, then the optimizer's state in fp32 or in bf16.
template <template <DType, DType, DType, DType> class With>
using Updates = Layouts<With<kF32, kF32, kNone, kF32>,                               // O0, O1
                        With<kF32, kF32, kF16, kF32>, With<kF32, kF32, kBF16, kF32>,  // O2
                        With<kF16, kF32, kF16, kF32>, With<kBF16, kF32, kBF16, kF32>,
                        With<kF32, kBF16, kI16, kF32>, With<kBF16, kBF16, kI16, kF32>,  // compact
                        With<kBF16, kBF16, kNone, kBF16>>;                              // O3

template <DType kGrad, DType kWeight, DType kOther, DType kState>
using OneState = Layout<kGrad, kWeight, kOther, kState>;
template <DType kGrad, DType kWeight, DType kOther, DType kState>
using TwoStates = Layout<kGrad, kWeight, kOther, kState, kState>;

template <>
struct Common<Sgd> : Updates<OneState> {};
template <>
struct Common<Adam> : Updates<TwoStates> {};

}  // namespace amp::AMP_TARGET
