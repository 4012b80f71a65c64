// The CPU's walk over one chunk, compiled once per instruction set.
#pragma once

#include <type_traits>

#include "../ops/all.h"
#include "backend.h"
#include "tiles.h"

namespace amp::AMP_TARGET {

struct Sums {
  SquareSum first, second;
  Floats largest{}, bad{};
};

// Neighbouring values often share an exponent; spreading them over several tables keeps each
// increment from waiting for the one before.
constexpr int kTables = kWidth < 4 ? kWidth : 4;
using Counts = uint32_t[kTables][kHistogramBins];

// kWidth elements of a row, or with kTail the `valid` ones that are left, padded with zeros.
template <bool kTail, bool kSums>
struct Cursor {
  const Row& row;
  int64_t position;
  int valid;
  Sums& sums;
  Counts& counts;
  bool streams = false;  // column 1 goes to memory, past the caches

  AMP_INLINE bool has(int column) const { return row.has(column); }
  AMP_INLINE DType dtype(int column) const { return row.dtype[column]; }
  AMP_INLINE Bits index() const { return lane_numbers() + static_cast<uint32_t>(position); }

  AMP_INLINE Floats load(int column) const {
    if (dtype(column) == DType::kFloat32) return read<Floats>(column);
    return decode(dtype(column), read<Shorts>(column));
  }

  AMP_INLINE void store(int column, Floats value) const {
    if (dtype(column) != DType::kFloat32) return write(column, encode(dtype(column), value));
    if (column != 1 || !streams) return write(column, value);
    stream(static_cast<float*>(row.data[column]) + position, value);
  }

  // For a value that needs no rounding.
  AMP_INLINE void store_exact(int column, Floats value) const {
    if (dtype(column) != DType::kBFloat16) return store(column, value);
    write(column, truncate(bits_of(value) >> 16));
  }

  AMP_INLINE void add_square(Floats value) {
    if (kSums) sums.first.add(unpadded(value));
  }
  AMP_INLINE void add_second_square(Floats value) {
    if (kSums) sums.second.add(unpadded(value));
  }
  AMP_INLINE void track_max(Floats value) {
    const Floats size = magnitude(unpadded(value));
    if (kSums) sums.largest = larger(size, sums.largest);
  }
  AMP_INLINE void check(Floats value) {
    if (kSums) sums.bad = sums.bad + unpadded(value - value);
  }
  AMP_INLINE void count(Bits bins) {
    uint32_t each[kWidth];
    memcpy(each, &bins, sizeof each);
    const int lanes = kTail ? valid : kWidth;
    for (int lane = 0; lane < lanes; ++lane) ++counts[lane % kTables][each[lane]];
  }

  AMP_INLINE Floats unpadded(Floats value) const {
    if (!kTail) return value;
    return lane_numbers() < static_cast<uint32_t>(valid) ? value : Floats{};
  }

 private:
  template <class T>
  AMP_INLINE T read(int column) const {
    constexpr size_t kBytes = sizeof(T) / kWidth;
    const char* source = static_cast<const char*>(row.data[column]) + position * kBytes;
    prefetch(source);
    T value{};
    memcpy(&value, source, kTail ? valid * kBytes : sizeof(T));
    return value;
  }

  template <class T>
  AMP_INLINE void write(int column, T value) const {
    constexpr size_t kBytes = sizeof(T) / kWidth;
    memcpy(static_cast<char*>(row.data[column]) + position * kBytes, &value,
           kTail ? valid * kBytes : sizeof(T));
  }
};

template <class Op>
AMP_INLINE Partial reduce(const Sums& sums) {
  float largest[kWidth], bad[kWidth];
  memcpy(largest, &sums.largest, sizeof largest);
  memcpy(bad, &sums.bad, sizeof bad);
  Partial partial{sums.first.total(), sums.second.total(), 0};
  for (int lane = 0; lane < kWidth; ++lane) {
    partial = merged(partial, {0, largest[lane], bad[lane]}, Op::signature().second_is_max);
  }
  return partial;
}

// The scalar back end stays general: the others are tested against it.
template <class Op, bool kSums>
using Loops = std::conditional_t<kWidth == 1, Layouts<>, Specialised<Op, kSums>>;

// Takes whole vectors for as long as there are any, and returns where it stopped.
template <bool kSums, class Op>
AMP_INLINE int64_t stride(Layouts<>, const Op& op, const Row& row, int64_t position, int64_t end,
                          Sums& sums, Counts& counts, bool streams) {
  for (; position + kWidth <= end; position += kWidth) {
    Cursor<false, kSums> at{row, position, kWidth, sums, counts, streams};
    op(at);
  }
  return position;
}

template <bool kSums, class Op, class First, class... Rest>
AMP_INLINE int64_t stride(Layouts<First, Rest...>, const Op& op, const Row& row, int64_t position,
                          int64_t end, Sums& sums, Counts& counts, bool streams) {
  constexpr int kDense = Op::signature().dense;
  if (First::describes(row, kDense)) {
    const Row pinned = First::pinned(row, kDense);
    return stride<kSums>(Layouts<>{}, op, pinned, position, end, sums, counts, streams);
  }
  return stride<kSums>(Layouts<Rest...>{}, op, row, position, end, sums, counts, streams);
}

// An ordinary store first reads the line that it overwrites, which is wasted on such an output.
AMP_INLINE bool fills_fresh(const Row& row) {
  const void* out = row.data[Scale::kOut];
  const bool is_input = out == row.data[Scale::kX] || out == row.data[Scale::kCarry];
  return !is_input && reinterpret_cast<uintptr_t>(out) % sizeof(Floats) == 0;
}

template <class Op, bool kSums>
Partial walk(const Launch& launch, const Row& shared_row, int64_t begin, int64_t end,
             int64_t* bins) {
  const Row row = shared_row;  // a local copy cannot be aliased by the stores
  const Op op(launch, row, begin);
  Sums sums;
  Counts counts;
  if (Op::signature().counts) memset(counts, 0, sizeof counts);

  const bool streams = std::is_same_v<Op, Scale> && launch.outgrows_cache && fills_fresh(row);
  const int64_t position =
      stride<kSums>(Loops<Op, kSums>{}, op, row, begin, end, sums, counts, streams);
  if (streams) end_streams();
  if (kWidth > 1 && position < end) {
    Cursor<true, kSums> at{row, position, static_cast<int>(end - position), sums, counts};
    op(at);
  }

  if (Op::signature().counts) {
    for (const auto& table : counts) {
      for (int bin = 0; bin < kHistogramBins; ++bin) bins[bin] += table[bin];
    }
  }
  return kSums ? reduce<Op>(sums) : Partial{};
}

// The layout of any row that has whole groups of 8-bit state, and of any at all.
struct AnyDtypes {
  static AMP_INLINE Row pinned(Row row, int) { return row; }
};
struct AnyRow : AnyDtypes {};

template <class Op>
using TileOf = Tile<Op::signature().coded>;

template <class Op, class Dtypes>
void update_tile(const Op& shared_op, const Row& shared_row, int64_t first, int64_t end,
                 TileOf<Op>& tile, Sums& sums) {
  constexpr bool kAnyRow = std::is_same_v<Dtypes, AnyRow>;
  constexpr bool kFast = !std::is_base_of_v<AnyDtypes, Dtypes>;
  const Row row = Dtypes::pinned(shared_row, Op::signature().dense);
  const Op op = shared_op;
  Counts counts;
  tile.template update<kFast>(op, [&](int64_t offset) AMP_LAMBDA {
    const int64_t position = kAnyRow && first + offset > end ? end : first + offset;
    const int valid = end - position < kWidth ? static_cast<int>(end - position) : kWidth;
    return Cursor<kAnyRow, kAnyRow>{row, position, valid, sums, counts};
  });
}

template <class Op, class... Each>
AMP_INLINE Partial walk_tiles(Layouts<Each...>, const Launch& launch, const Row& row, int64_t begin,
                              int64_t end) {
  auto usual = update_tile<Op, std::conditional_t<kWidth == 1, AnyRow, AnyDtypes>>;
  ((usual = Each::describes(row, Op::signature().dense) ? update_tile<Op, Each> : usual), ...);
  const Op op(launch, row, begin);
  Sums sums;
  for (int64_t first = begin; first < end; first += kTile) {
    TileOf<Op> tile(row, op.noise, first, end);
    const bool is_odd = launch.wants_sums() || tile.is_ragged();
    (is_odd ? update_tile<Op, AnyRow> : usual)(op, row, first, end, tile, sums);
  }
  return reduce<Op>(sums);
}

template <class Op>
Partial chunk(const Launch& launch, const Row& row, int64_t begin, int64_t end, int64_t* bins) {
  if constexpr (Op::signature().coded != 0) {
    return walk_tiles<Op>(Loops<Op, false>{}, launch, row, begin, end);
  } else {
    return (launch.wants_sums() ? walk<Op, true> : walk<Op, false>)(launch, row, begin, end, bins);
  }
}

template <class Op>
void advance(const Launch& launch, const Row& row) {
  Op::advance(launch, row);
}

const CpuKernel kKernels[] = {
#define AMP_KERNEL(name, Op) {Op::signature(), advance<Op>, chunk<Op>},
    AMP_FOR_EACH_OP(AMP_KERNEL)
#undef AMP_KERNEL
};

}  // namespace amp::AMP_TARGET
