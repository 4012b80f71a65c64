// 8-bit state on the CPU. A tile of it is decoded and updated, waits in the first-level cache
// until its groups' scales are known, and is encoded again. Memory sees one pass.
#pragma once

#include "../ops/codes.h"

namespace amp::AMP_TARGET {

// The hardware's own prefetcher stops at the end of each page.
AMP_INLINE void prefetch([[maybe_unused]] const void* current) {
#ifdef __GNUC__
  if (kWidth > 1) __builtin_prefetch(static_cast<const char*>(current) + 2048);
#endif
}

// So many groups fill whole vectors, in which their noise and their scales are worked out.
constexpr int kTileGroups = 16, kTile = kTileGroups * kGroup;
static_assert(kChunk % kTile == 0 && kTileGroups % kWidth == 0 && kGroup % kWidth == 0);

template <int kMoments>
class Tile {
 public:
  // Elements `first` to `end` of a row, or as many as fit.
  AMP_NO_INLINE Tile(const Row& row, const Noise noise, int64_t first, int64_t end)
      : size_(end - first < kTile ? end - first : kTile), groups_((size_ + kGroup - 1) / kGroup) {
    for (int m = 0; m < kMoments; ++m) {
      codes_[m] = home_[m].codes = row.bytes(kFirstMoment + m) + first;
      scales_[m] = home_[m].scales = row.bytes(kFirstMoment + kMoments + m) + first / kGroup;
      if (size_ < kTile) pad(m);
    }
    for (int g = 0; g < kTileGroups; g += kWidth) {
      const Bits index = (lane_numbers() + static_cast<uint32_t>(g)) * uint32_t{kGroup};
      put(noise_ + g, noise_of_group(noise, index + static_cast<uint32_t>(first)));
      for (int m = 0; m < kMoments; ++m) put(units_[m] + g, load_bytes(scales_[m] + g) << 23);
    }
  }

  AMP_INLINE bool is_ragged() const { return size_ % kGroup != 0; }

  // `cursor_at(offset)` gives the other columns of the vector that begins there. kFast spends
  // compile time on the loops.
  template <bool kFast, class Op, class CursorAt>
  AMP_INLINE void update(const Op& op, const CursorAt& cursor_at) {
    using Moments = Decoded<decltype(cursor_at(0)), kMoments>;
    const int64_t groups = groups_;
    const uint8_t* const codes[] = {codes_[0], codes_[kMoments - 1]};
    for (int64_t g = 0; g < groups; ++g) {
      Floats largest[kMoments] = {};
      for_each_vector<kFast>(g, [&](int64_t v, Bits noise) AMP_LAMBDA {
        auto at = cursor_at(v * kWidth);
        Moments decoded{at, noise, {}};
        for (int m = 0; m < kMoments; ++m) {
          decoded.moments[m] = Code{m}.decode(load_bytes(codes[m] + v * kWidth), unit(m, g));
        }
        op.update_moments(decoded);
        for (int m = 0; m < kMoments; ++m) {
          moments_[m][v] = decoded.moments[m];
          largest[m] = larger(Code{m}.size_of(at.unpadded(moments_[m][v])), largest[m]);
        }
      });
      for (int m = 0; m < kMoments; ++m) {
        largest_[m][g] = largest[m];
        prefetch(codes[m] + g * kGroup);
      }
    }
    for (int64_t g = 0; g < groups; ++g) {
      for_each_vector<kFast>(g, [&](int64_t v, Bits noise) AMP_LAMBDA {
        auto at = cursor_at(v * kWidth);
        Moments decoded{at, noise, {}};
        for (int m = 0; m < kMoments; ++m) decoded.moments[m] = moments_[m][v];
        op.update_weight(decoded);
      });
    }
    encode();
  }

 private:
  static constexpr int kVectors = kGroup / kWidth;  // of a group

  template <bool kFast, class Work>
  AMP_INLINE void for_each_vector(int64_t group, const Work& work) const {
    const Bits first = noise_in_group(Bits{} + noise_[group], lane_numbers());
    const auto one = [&](uint32_t own) AMP_LAMBDA {
      work(group * kVectors + own, noise_in_group(first, Bits{} + own * kWidth));
    };
    if constexpr (kFast && kVectors == 2) {
      one(0), one(1);
    } else {
#ifdef __GNUC__
#pragma GCC unroll 1
#endif
      for (uint32_t own = 0; own < kVectors; ++own) one(own);
    }
  }

  AMP_INLINE void find_scales() {
    for (int m = 0; m < kMoments; ++m) {
      // Each round halves the lanes that a group takes up.
      for (int count = kTileGroups / 2; count >= kTileGroups / kWidth; count /= 2) {
        for (int v = 0; v < count; ++v) {
          largest_[m][v] = larger_of_pairs(largest_[m][2 * v], largest_[m][2 * v + 1]);
        }
      }
      for (int g = 0; g < kTileGroups; g += kWidth) {
        const Bits scales = Code{m}.scale_for(largest_[m][g / kWidth]);
        store_bytes(scales_[m] + g, scales);
        put(units_[m] + g, scales << 23);
      }
    }
  }

  AMP_NO_INLINE void encode() {
    find_scales();
    uint8_t* const codes[] = {codes_[0], codes_[kMoments - 1]};
    for (int64_t g = 0, groups = groups_; g < groups; ++g) {
      for_each_vector<true>(g, [&](int64_t v, Bits noise) AMP_LAMBDA {
        for (int m = 0; m < kMoments; ++m) {
          store_bytes(codes[m] + v * kWidth, Code{m}.encode(moments_[m][v], unit(m, g), noise));
        }
      });
    }
    for (int m = 0; m < kMoments && size_ < kTile; ++m) {
      memcpy(home_[m].codes, codes_[m], size_);
      memcpy(home_[m].scales, scales_[m], groups_);
    }
  }

  // A row's last tile is worked on in a copy that is filled up with zeros.
  AMP_INLINE void pad(int m) {
    memset(&padded_[m], 0, sizeof padded_[m]);
    memcpy(codes_[m] = padded_[m].codes, home_[m].codes, size_);
    memcpy(scales_[m] = padded_[m].scales, home_[m].scales, groups_);
    for (Floats& largest : largest_[m]) largest = Floats{};
  }

  AMP_INLINE Bits unit(int moment, int64_t group) const { return Bits{} + units_[moment][group]; }
  static AMP_INLINE void put(uint32_t* to, Bits value) { memcpy(to, &value, sizeof value); }

  Floats moments_[kMoments][kTile / kWidth], largest_[kMoments][kTileGroups];
  uint32_t noise_[kTileGroups], units_[kMoments][kTileGroups];
  uint8_t *codes_[kMoments], *scales_[kMoments];
  struct { uint8_t *codes, *scales; } home_[kMoments];
  struct { uint8_t codes[kTile], scales[kTileGroups]; } padded_[kMoments];
  int64_t size_, groups_;
};

}  // namespace amp::AMP_TARGET
