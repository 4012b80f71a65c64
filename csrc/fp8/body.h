// One CUDA thread's share of a cast. The CPU back end runs the same threads, one after another.
//
// A first pass finds the largest magnitude. In the second, a thread scales a tile of 16 x 8 and
// turns it in registers, so there is no shared memory and no barrier.
#pragma once

#include "backend.h"

#define AMP_TARGET fp8
#include "../lanes/scalar.h"
// The lanes come first: the formats are written in their terms.
#include "../ops/formats.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#define AMP_CONVERTS_FP8
#include <cuda_fp8.h>
#endif

namespace amp::fp8 {

#ifdef __CUDACC__
using Words = uint4;
using Pair = uint2;
#else
struct alignas(16) Words {
  uint32_t x, y, z, w;
};
struct alignas(8) Pair {
  uint32_t x, y;
};
#endif

AMP_INLINE uint32_t higher(uint32_t a, uint32_t b) { return a > b ? a : b; }

AMP_INLINE Words load(const Words* from) {
#ifdef __CUDA_ARCH__
  return __ldg(from);
#else
  return *from;
#endif
}

// ---- the first pass ----

constexpr int kInFlight = 4;  // loads of 16 bytes, or packs, for each thread

AMP_INLINE int64_t packs_of(const Job& job) {
  return job.rows * job.cols / (job.dtype == DType::kFloat32 ? 4 : 8);
}

AMP_INLINE Survey merged(Survey a, Survey b) {
  return {a.print + b.print, higher(a.largest, b.largest)};
}

AMP_INLINE void begin_survey(State& state) {
  state.before = state.now;
  state.now = {};
}

// Magnitudes are compared as integers: NaN is then the largest, and is not lost as in fmaxf.
AMP_INLINE Survey survey_pack(const Job& job, Words p, int64_t index) {
  const uint32_t low = job.dtype == DType::kFloat32 ? 0 : ~kSignBit;
  const auto size = [low](uint32_t word) { return higher(word & ~kSignBit, word << 16 & low); };
  // Products of words that are offset by keys of their place, as in the NH hash.
  const uint32_t key = scramble(static_cast<uint32_t>(index) + 1);
  const uint64_t a = p.x + key, b = p.y + key * 0x9e3779b9u;
  const uint64_t c = p.z + key * 0x85ebca6bu, d = p.w + key * 0xc2b2ae35u;
  return {a * b + c * d, higher(higher(size(p.x), size(p.y)), higher(size(p.z), size(p.w)))};
}

// Of every `stride`-th pack from `index` on.
AMP_INLINE Survey survey_packs(const Job& job, int64_t index, int64_t stride, int64_t end) {
  const Words* x = static_cast<const Words*>(job.x);
  Survey found{};
  AMP_NO_UNROLL
  for (; index + (kInFlight - 1) * stride < end; index += kInFlight * stride) {
    Words p[kInFlight];
    AMP_UNROLL
    for (int k = 0; k < kInFlight; ++k) p[k] = load(x + index + k * stride);
    AMP_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      found = merged(found, survey_pack(job, p[k], index + k * stride));
    }
  }
  AMP_NO_UNROLL
  for (; index < end; index += stride) {
    found = merged(found, survey_pack(job, load(x + index), index));
  }
  return found;
}

// ---- the formats ----

template <bool kE5M2>
struct Format {
  static constexpr int kMantissa = kE5M2 ? 2 : 3, kBias = kE5M2 ? 15 : 7;
  static constexpr float kTop = kE5M2 ? 57344.f : 448.f, kLeastNormal = kE5M2 ? 0x1p-14f : 0x1p-6f;

  // To nearest, ties to even, and no further than kTop.
  static AMP_INLINE uint32_t one(float value) {
    constexpr int kDropped = 23 - kMantissa;
    constexpr float kLift = kLeastNormal * (1 << kDropped);  // its last place is a subnormal's
    const float size = magnitude(value) < kTop ? magnitude(value) : kTop;
    const uint32_t rebiased = bits_of(size) - ((127 - kBias) << 23);
    const uint32_t nudge = (1 << (kDropped - 1)) - 1 + (rebiased >> kDropped & 1);
    const uint32_t code = size < kLeastNormal ? bits_of(size + kLift) - bits_of(kLift)
                                              : (rebiased + nudge) >> kDropped;
    return value == value ? code | (bits_of(value) >> 24 & 0x80) : 0x7f;
  }

  static AMP_INLINE uint32_t two(float first, float second) {
#ifdef AMP_CONVERTS_FP8
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, kE5M2 ? __NV_E5M2 : __NV_E4M3);
#else
    return one(first) | one(second) << 8;
#endif
  }
};

template <DType kDType>
AMP_INLINE float high_value(uint32_t word) {
  if constexpr (kDType == DType::kFloat16) return from_fp16(truncate(word >> 16));
  else return from_bits(kDType == DType::kFloat32 ? word : word & kHighHalf);
}

// The codes of the four values in two words of halves, or in four of floats.
template <DType kDType, class To>
AMP_INLINE uint32_t four(const uint32_t* words, float scale) {
  const auto scaled = [=](int i) {
    if constexpr (kDType == DType::kFloat32) return from_bits(words[i]) * scale;
    else return high_value<kDType>(i % 2 ? words[i / 2] : words[i / 2] << 16) * scale;
  };
  return To::two(scaled(0), scaled(1)) | To::two(scaled(2), scaled(3)) << 16;
}

// ---- the second pass ----

// A block is 16 x 16 threads, and a warp 4 down and 8 across.
constexpr int kThreads = 256, kTileRows = kMultiple, kTileCols = 8;
constexpr int kBlockRows = 16 * kTileRows, kBlockCols = 16 * kTileCols;

AMP_INLINE uint32_t blocks_across(const Job& job) {
  return static_cast<uint32_t>((job.cols + kBlockCols - 1) / kBlockCols);
}

AMP_INLINE uint32_t blocks_of(const Job& job) {
  return static_cast<uint32_t>((job.rows + kBlockRows - 1) / kBlockRows) * blocks_across(job);
}

// Byte `c` of each of four words.
AMP_INLINE uint32_t column(const uint32_t* r, int c) {
#ifdef __CUDA_ARCH__
  const uint32_t pick = c | (c + 4) << 4;
  return __byte_perm(__byte_perm(r[0], r[1], pick), __byte_perm(r[2], r[3], pick), 0x5410);
#else
  const auto byte = [=](int i) { return (r[i] >> 8 * c & 0xff) << 8 * i; };
  return byte(0) | byte(1) | byte(2) | byte(3);
#endif
}

template <DType kDType, bool kE5M2>
AMP_INLINE void cast_tile(const Job& job, uint32_t block, int thread) {
  using To = Format<kE5M2>;
  const Survey &now = job.state->now, &before = job.state->before;
  if (job.again && now.print == before.print && now.largest == before.largest) return;

  const int lane = thread % 32, warp = thread / 32;
  const uint32_t across = blocks_across(job);
  const int64_t col = (block % across * int64_t{16} + warp % 2 * 8 + lane % 8) * kTileCols;
  const int64_t row = (block / across * int64_t{16} + warp / 2 * 4 + lane / 8) * kTileRows;
  if (row >= job.rows || col >= job.cols) return;
  const int height = job.rows - row < kTileRows ? static_cast<int>(job.rows - row) : kTileRows;

  // The cast saturates, so inf and NaN reach the product through `inverse`.
  const float largest = high_value<kDType>(now.largest);
  const float bound = largest < 1e-12f ? 1e-12f : largest, scale = To::kTop / bound;
  if (block == 0 && thread == 0) job.state->inverse = bound / To::kTop;

  // Sixteen loads are in flight together: all rows of halves, or half of the rows of floats.
  constexpr int kPacks = kDType == DType::kFloat32 ? 2 : 1, kAtOnce = kTileRows / kPacks;
  const int64_t start = row * job.cols + col, pitch = job.cols / kTileCols;
  const Words* from = static_cast<const Words*>(job.x) + start / kTileCols * kPacks;
  uint32_t codes[2][kTileRows];
  AMP_UNROLL
  for (int first = 0; first < kTileRows; first += kAtOnce) {
    uint32_t in[kAtOnce][4 * kPacks];
    AMP_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      const int r = first + i / kPacks;
      const Words p = r < height ? load(from + r * pitch * kPacks + i % kPacks) : Words{};
      uint32_t* to = in[i / kPacks] + i % kPacks * 4;
      to[0] = p.x, to[1] = p.y, to[2] = p.z, to[3] = p.w;
    }
    AMP_UNROLL
    for (int r = first; r < first + kAtOnce; ++r) {
      codes[0][r] = four<kDType, To>(in[r - first], scale);
      codes[1][r] = four<kDType, To>(in[r - first] + 2 * kPacks, scale);
    }
  }
  AMP_UNROLL
  for (int r = 0; r < kTileRows; ++r) {
    if (job.plain && r < height) {
      reinterpret_cast<Pair*>(job.plain + start)[r * pitch] = {codes[0][r], codes[1][r]};
    }
  }
  if (!job.turned) return;
  AMP_UNROLL
  for (int c = 0; c < kTileCols; ++c) {
    const uint32_t* h = codes[c / 4];
    *reinterpret_cast<Words*>(job.turned + (col + c) * job.padded_rows() + row) = {
        column(h, c % 4), column(h + 4, c % 4), column(h + 8, c % 4), column(h + 12, c % 4)};
  }
}

// The instance of a function template that serves `job`.
#define AMP_FP8_FORMAT(f, job, dtype) (job.e5m2 ? f<DType::dtype, true> : f<DType::dtype, false>)
#define AMP_FP8_INSTANCE(f, job)                                     \
  (job.dtype == DType::kFloat32   ? AMP_FP8_FORMAT(f, job, kFloat32) \
   : job.dtype == DType::kFloat16 ? AMP_FP8_FORMAT(f, job, kFloat16) \
                                  : AMP_FP8_FORMAT(f, job, kBFloat16))

}  // namespace amp::fp8
