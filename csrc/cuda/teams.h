// 8-bit state on a GPU. The neighbouring threads that hold one group of codes are a team: each
// updates its own elements in registers, and then they meet to find the group's new scale.
#pragma once

#include "../ops/codes.h"

namespace amp::cuda {

// The state of kCount neighbours, 1 or 8, in one thread's registers.
template <int kMomentCount, int kCount>
struct Moments {
  static constexpr int kMoments = kMomentCount, kTeam = kGroup / kCount;
  using Codes = std::conditional_t<kCount == 1, uint8_t, uint64_t>;

  float values[kCount][kMoments] = {}, largest[kMoments] = {};
  Bits noise = 0;  // of the first

  AMP_INLINE void decode(const Row& row, const Noise& source, int64_t position) {
    const auto index = static_cast<Bits>(position);
    noise = noise_in_group(noise_of_group(source, index), index % kGroup);
    AMP_UNROLL
    for (int m = 0; m < kMoments; ++m) {
      const Codes codes = codes_at(row, m, position);
      const Bits unit = Bits{scale_at(row, m, position)} << 23;
      AMP_UNROLL
      for (int lane = 0; lane < kCount; ++lane) {
        const auto four = static_cast<Bits>(codes >> lane / 4 * 32);
        values[lane][m] = Code{m}.decode(four >> lane % 4 * 8 & 0xffu, unit);
      }
    }
  }

  template <class Op, class Cursor>
  AMP_INLINE void update(const Op& op, Cursor& at, int lane) {
    Decoded<Cursor, kMoments> decoded{at, noise_in_group(noise, lane), {}};
    AMP_UNROLL
    for (int m = 0; m < kMoments; ++m) decoded.moments[m] = values[lane][m];
    op.update_moments(decoded);
    op.update_weight(decoded);
    AMP_UNROLL
    for (int m = 0; m < kMoments; ++m) {
      values[lane][m] = decoded.moments[m];
      largest[m] = larger(Code{m}.size_of(values[lane][m]), largest[m]);
    }
  }

  // Once the team has met, so that every member has read the old scale.
  AMP_INLINE void encode(const Row& row, int64_t position) const {
    AMP_UNROLL
    for (int m = 0; m < kMoments; ++m) {
      const uint32_t scale = Code{m}.scale_for(largest[m]);
      Bits fours[2] = {};
      AMP_UNROLL
      for (int lane = 0; lane < kCount; ++lane) {
        const Bits code = Code{m}.encode(values[lane][m], scale << 23, noise_in_group(noise, lane));
        fours[lane / 4] += code << lane % 4 * 8;
      }
      codes_at(row, m, position) = static_cast<Codes>(uint64_t{fours[1]} << 32 | fours[0]);
      if (position % kGroup == 0) scale_at(row, m, position) = static_cast<uint8_t>(scale);
    }
  }

 private:
  static AMP_INLINE Codes& codes_at(const Row& row, int moment, int64_t position) {
    return *reinterpret_cast<Codes*>(row.bytes(kFirstMoment + moment) + position);
  }
  static AMP_INLINE uint8_t& scale_at(const Row& row, int moment, int64_t position) {
    return row.bytes(kFirstMoment + kMoments + moment)[static_cast<uint64_t>(position) / kGroup];
  }
};

// The members that one caller plays: itself on a GPU. The host runs one thread after another, so
// there a team's first thread plays them all.
template <class Member>
struct Team {
#ifdef __CUDA_ARCH__
  static constexpr int kMembers = 1;
#else
  static constexpr int kMembers = Member::kTeam;
#endif

  Member members[kMembers];

  // Gives every member the largest sizes of all.
  AMP_INLINE void meet() {
    AMP_UNROLL
    for (int m = 0; m < Member::kMoments; ++m) {
      AMP_UNROLL
      for (int distance = 1; distance < Member::kTeam; distance *= 2) {
        AMP_UNROLL
        for (int own = 0; own < kMembers; ++own) {
          float& largest = members[own].largest[m];
#ifdef __CUDA_ARCH__
          largest = larger(__shfl_xor_sync(0xffffffffu, largest, distance), largest);
#else
          largest = larger(members[own ^ distance].largest[m], largest);
#endif
        }
      }
    }
  }
};

}  // namespace amp::cuda
