// One CUDA thread's share of a chunk. It compiles for the host too, which is how CI tests it.
#pragma once

#define AMP_TARGET cuda
#include "../lanes/scalar.h"
// The lanes come first: the ops are written in their terms.
#include "../ops/all.h"
#include "teams.h"

namespace amp::cuda {

constexpr int kThreads = 256;

// Elements that a thread takes at once: one 16-byte access for halves, two for floats.
constexpr int kPack = 8;

// What a thread should have asked of memory before it waits: enough to cover the latency.
constexpr int kBytesInFlight = 64;

#ifdef __CUDACC__
using Words = uint4;
#else
struct alignas(16) Words {
  uint32_t x, y, z, w;
};
#endif

struct ThreadSums {
  SquareSum first, second;
  float largest = 0, bad = 0;

  AMP_INLINE Partial partial() const { return {first.total(), second.total() + largest, bad}; }
};

// kCount elements of every dense column but codes, in registers. All loads are issued before
// any is decoded, so that they are in flight together.
template <class Op, int kCount>
struct Registers {
  static constexpr int kUncoded = Op::signature().dense - Op::signature().coded;
  static constexpr int kColumns = kUncoded ? kUncoded : 1;
  static constexpr unsigned kReads = Op::signature().reads, kWrites = Op::signature().writes;

  uint32_t raw[kColumns][kCount] = {};  // halves lie two to a word
  float results[kColumns][kCount] = {};

  AMP_INLINE void fetch(const Row& row, int64_t position) {
    AMP_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      if (!(kReads >> c & 1) || !row.has(c)) continue;
      const bool wide = row.dtype[c] == DType::kFloat32;
      if constexpr (kCount == 1) {
        raw[c][0] = wide ? static_cast<const uint32_t*>(row.data[c])[position]
                         : static_cast<const uint16_t*>(row.data[c])[position];
      } else {
        const Words* source = words_at(row, c, position);
        spread(source[0], raw[c]);
        if (wide) spread(source[1], raw[c] + 4);
      }
    }
  }

  AMP_INLINE float value(DType dtype, int column, int lane) const {
    if (dtype == DType::kFloat32) return from_bits(raw[column][lane]);
    return decode(dtype, truncate(raw[column][lane / 2] >> (lane % 2 * 16)));
  }

  AMP_INLINE void flush(const Row& row, int64_t position) const {
    AMP_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      if (!(kWrites >> c & 1) || !row.has(c)) continue;
      const DType dtype = row.dtype[c];
      const float* result = results[c];
      if constexpr (kCount == 1) {
        if (dtype == DType::kFloat32) {
          static_cast<float*>(row.data[c])[position] = result[0];
        } else {
          static_cast<uint16_t*>(row.data[c])[position] = encode(dtype, result[0]);
        }
      } else if (dtype == DType::kFloat32) {
        words_at(row, c, position)[0] = floats(result);
        words_at(row, c, position)[1] = floats(result + 4);
      } else {
        *words_at(row, c, position) = Words{pair(dtype, result), pair(dtype, result + 2),
                                            pair(dtype, result + 4), pair(dtype, result + 6)};
      }
    }
  }

 private:
  static AMP_INLINE Words* words_at(const Row& row, int column, int64_t position) {
    char* address = static_cast<char*>(row.data[column]) + position * bytes_of(row.dtype[column]);
    return reinterpret_cast<Words*>(address);
  }
  static AMP_INLINE void spread(Words words, uint32_t* out) {
    out[0] = words.x, out[1] = words.y, out[2] = words.z, out[3] = words.w;
  }
  static AMP_INLINE Words floats(const float* four) {
    return Words{bits_of(four[0]), bits_of(four[1]), bits_of(four[2]), bits_of(four[3])};
  }
  static AMP_INLINE uint32_t pair(DType dtype, const float* two) {
    return extend(encode(dtype, two[0])) | extend(encode(dtype, two[1])) << 16;
  }
};

// One element of the registers, as the ops see it.
template <class Held, bool kSums>
struct Cursor {
  const Row& row;
  Held& held;
  int64_t position;
  int lane;
  ThreadSums& sums;
  uint32_t* bins;

  AMP_INLINE bool has(int column) const { return row.has(column); }
  AMP_INLINE DType dtype(int column) const { return row.dtype[column]; }
  AMP_INLINE Bits index() const { return static_cast<Bits>(position) + lane; }
  AMP_INLINE float load(int column) const { return held.value(dtype(column), column, lane); }
  AMP_INLINE void store(int column, float value) { held.results[column][lane] = value; }
  AMP_INLINE void store_exact(int column, float value) { store(column, value); }

  AMP_INLINE void add_square(float value) {
    if (kSums) sums.first.add(value);
  }
  AMP_INLINE void add_second_square(float value) {
    if (kSums) sums.second.add(value);
  }
  AMP_INLINE void track_max(float value) {
    if (kSums) sums.largest = fmaxf(sums.largest, fabsf(value));
  }
  AMP_INLINE void check(float value) {
    if (kSums) sums.bad += value - value;
  }
  AMP_INLINE void count(Bits bin) {
#ifdef __CUDA_ARCH__
    atomicAdd(bins + bin, 1u);
#else
    ++bins[bin];
#endif
  }
};

// Chunks start at multiples of 16 bytes, so a row is aligned throughout or nowhere.
AMP_INLINE bool aligned(const Row& row, int dense) {
  uintptr_t addresses = 0;
  AMP_UNROLL
  for (int c = 0; c < dense; ++c) addresses |= reinterpret_cast<uintptr_t>(row.data[c]);
  return addresses % sizeof(Words) == 0;
}

// The elements of a row that a block works on, and one thread's part in that.
struct Share {
  int64_t begin;
  int size, thread;
  ThreadSums& sums;
  uint32_t* bins;
};

// A thread takes kCount neighbours at a time, and fetches kDepth such groups before it uses any.
template <int kCount, int kDepth, bool kSums, class Op>
AMP_INLINE void stride_alone(const Op& op, const Row& row, const Share& share) {
  using Held = Registers<Op, kCount>;
  constexpr int kStride = kThreads * kCount;
  AMP_NO_UNROLL
  for (int first = share.thread * kCount; first < share.size; first += kDepth * kStride) {
    Held held[kDepth];
    AMP_UNROLL
    for (int d = 0; d < kDepth; ++d) {
      if (first + d * kStride < share.size) held[d].fetch(row, share.begin + first + d * kStride);
    }
    AMP_UNROLL
    for (int d = 0; d < kDepth; ++d) {
      if (first + d * kStride >= share.size) break;
      const int64_t position = share.begin + first + d * kStride;
      AMP_UNROLL
      for (int lane = 0; lane < kCount; ++lane) {
        Cursor<Held, kSums> at{row, held[d], position, lane, share.sums, share.bins};
        op(at);
      }
      held[d].flush(row, position);
    }
  }
}

// The same over codes. Every thread makes every turn of the loop, since a team has to meet in it.
template <int kCount, bool kSums, class Op>
AMP_INLINE void stride_in_teams(const Op& op, const Row& row, const Share& share) {
  using Held = Registers<Op, kCount>;
  using Own = Moments<Op::signature().coded, kCount>;
  constexpr int kMembers = Team<Own>::kMembers;
  if (share.thread % kMembers != 0) return;
  AMP_NO_UNROLL
  for (int turn = 0; turn < share.size; turn += kThreads * kCount) {
    Team<Own> team;
    const int first = turn + share.thread * kCount;
    AMP_UNROLL
    for (int m = 0; m < kMembers; ++m) {
      if (first + m * kCount >= share.size) break;
      const int64_t position = share.begin + first + m * kCount;
      Held held;
      held.fetch(row, position);
      team.members[m].decode(row, op.noise, position);
      AMP_UNROLL
      for (int lane = 0; lane < kCount; ++lane) {
        Cursor<Held, kSums> at{row, held, position, lane, share.sums, share.bins};
        team.members[m].update(op, at, lane);
      }
      held.flush(row, position);
    }
    team.meet();
    AMP_UNROLL
    for (int m = 0; m < kMembers; ++m) {
      if (first + m * kCount >= share.size) break;
      team.members[m].encode(row, share.begin + first + m * kCount);
    }
  }
}

// On the host the layouts share one copy of it, which compiles far sooner under the sanitizers.
template <int kCount, int kDepth, bool kSums, class Op>
#ifdef __CUDACC__
AMP_INLINE
#else
AMP_NO_INLINE
#endif
void stride_over(const Op& op, const Row& row, const Share& share) {
  if constexpr (Op::signature().coded == 0) {
    stride_alone<kCount, kDepth, kSums>(op, row, share);
  } else {
    stride_in_teams<kCount, kSums>(op, row, share);
  }
}

template <bool kSums, class Op>
AMP_INLINE void stride_over_packs(Layouts<>, const Op& op, const Row& row, const Share& share) {
  stride_over<kPack, 1, kSums>(op, row, share);
}

template <bool kSums, class Op, class First, class... Rest>
AMP_INLINE void stride_over_packs(Layouts<First, Rest...>, const Op& op, const Row& row,
                                  const Share& share) {
  constexpr Signature kSignature = Op::signature();
  constexpr int kPackBytes = kPack * First::bytes_per_element(kSignature.reads);
  constexpr int kDepth = kPackBytes < kBytesInFlight ? kBytesInFlight / kPackBytes : 1;
  if (First::describes(row, kSignature.dense)) {
    stride_over<kPack, kDepth, kSums>(op, First::pinned(row, kSignature.dense), share);
  } else {
    stride_over_packs<kSums>(Layouts<Rest...>{}, op, row, share);
  }
}

// Whole packs where the row is aligned, then the rest one element at a time.
template <bool kSums, class Op>
AMP_INLINE Partial walk(const Op& op, const Row& row, int64_t begin, int thread, uint32_t* bins) {
  const int size = static_cast<int>(row.size - begin < kChunk ? row.size - begin : kChunk);
  constexpr int kWhole = Op::signature().coded ? kGroup : kPack;
  const int packed = aligned(row, Op::signature().dense) ? size - size % kWhole : 0;
  ThreadSums sums;
  stride_over_packs<kSums>(Specialised<Op, kSums>{}, op, row, {begin, packed, thread, sums, bins});
  stride_over<1, 1, kSums>(op, row, {begin + packed, size - packed, thread, sums, bins});
  return sums.partial();
}

}  // namespace amp::cuda
