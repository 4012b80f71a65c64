#pragma once

#include <arm_neon.h>

namespace amp::AMP_TARGET {
constexpr int kWidth = 4;
}

#include "vector.h"

namespace amp::AMP_TARGET {

AMP_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
AMP_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
AMP_INLINE Floats larger_of_pairs(Floats a, Floats b) {
  return (Floats)vpmaxq_f32((float32x4_t)a, (float32x4_t)b);
}
AMP_INLINE void stream(float* to, Floats value) { memcpy(to, &value, sizeof value); }
AMP_INLINE void end_streams() {}
AMP_INLINE Floats root(Floats value) { return (Floats)vsqrtq_f32((float32x4_t)value); }
AMP_INLINE Bits extend(Shorts shorts) { return (Bits)vmovl_u16((uint16x4_t)shorts); }
AMP_INLINE Shorts truncate(Bits bits) { return (Shorts)vmovn_u32((uint32x4_t)bits); }
AMP_INLINE Bits load_bytes(const uint8_t* from) {
  uint32_t four;
  memcpy(&four, from, sizeof four);
  return (Bits)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}
AMP_INLINE void store_bytes(uint8_t* to, Bits bytes) {
  const uint16x4_t shorts = vmovn_u32((uint32x4_t)bytes);
  const uint8x8_t twice = vmovn_u16(vcombine_u16(shorts, shorts));
  memcpy(to, &twice, kWidth);
}
AMP_INLINE Floats from_fp16(Shorts half) { return (Floats)vcvt_f32_f16((float16x4_t)half); }
AMP_INLINE Shorts to_fp16(Floats value) { return (Shorts)vcvt_f16_f32((float32x4_t)value); }
AMP_INLINE Doubles low_doubles(Floats value) {
  return (Doubles)vcvt_f64_f32(vget_low_f32((float32x4_t)value));
}
AMP_INLINE Doubles high_doubles(Floats value) {
  return (Doubles)vcvt_high_f64_f32((float32x4_t)value);
}
AMP_INLINE Doubles plus_square(Doubles sum, Doubles value) {
  return (Doubles)vfmaq_f64((float64x2_t)sum, (float64x2_t)value, (float64x2_t)value);
}

}  // namespace amp::AMP_TARGET
