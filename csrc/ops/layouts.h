// The combinations of dtypes that training spends its time on.
//
// Asking for each column's dtype at every element costs more instructions than a processor can
// issue while it streams at full bandwidth. So these get a loop of their own, answers built in.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "codes.h"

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
constexpr DType kI16 = DType::kInt16, kU8 = DType::kUInt8, kNone = DType::kAbsent;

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

template <class... First, class... Second>
Layouts<First..., Second...> operator+(Layouts<First...>, Layouts<Second...>);

// Updates have the columns grad, param and companion, and then their state.
template <DType... kState>
using Leanest = Layouts<Layout<kBF16, kBF16, kNone, kState...>,  // O3
                        Layout<kBF16, kBF16, kI16, kState...>,   // compact
                        Layout<kF32, kF32, kNone, kState...>>;   // O0, O1, shards

template <DType... kState>
using Recipes = decltype(Leanest<kState...>{} +
                         Layouts<Layout<kF32, kBF16, kI16, kState...>,  // compact, added up
                                 Layout<kF32, kF32, kF16, kState...>,   // O2
                                 Layout<kF32, kF32, kBF16, kState...>,
                                 Layout<kF16, kF32, kF16, kState...>,
                                 Layout<kBF16, kF32, kBF16, kState...>>{});

template <>
struct Common<Sgd> : decltype(Recipes<kF32>{} + Leanest<kBF16>{}) {};
template <>
struct Common<Adam> : decltype(Recipes<kF32, kF32>{} + Recipes<kBF16, kBF16>{}) {};
template <>
struct Common<SgdCoded> : Leanest<kU8> {};
template <>
struct Common<AdamCoded> : Recipes<kU8, kU8> {};

// Each loop takes time to compile, and training never asks an update for sums.
template <class Op, bool kSums>
using Specialised =
    std::conditional_t<kSums && std::is_base_of_v<Update, Op>, Layouts<>, Common<Op>>;

}  // namespace amp::AMP_TARGET
