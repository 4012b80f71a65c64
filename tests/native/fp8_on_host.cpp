// Runs every CUDA thread of the cast on buffers of their exact size, against a search of all codes.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "fp8/body.h"

using namespace amp;
using namespace amp::fp8;

static uint8_t nearest_code(float value, bool e5m2) {
  const int bits = e5m2 ? 2 : 3, bias = e5m2 ? 15 : 7, count = e5m2 ? 124 : 127;
  const auto size = [=](int code) {
    const int exponent = code >> bits, mantissa = code % (1 << bits);
    return exponent ? std::ldexp(mantissa + (1 << bits), exponent - bias - bits)
                    : std::ldexp(mantissa, 1 - bias - bits);
  };
  int low = 0, high = count - 1;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (size(middle) <= std::fabs(value) ? low : high) = middle;
  }
  const double beyond = std::fabs(value) - (size(low) + size(high)) / 2;
  return (beyond > 0 || (beyond == 0 && low % 2) ? high : low) | std::signbit(value) << 7;
}

static bool is_right(DType dtype, bool e5m2, int64_t rows, int64_t cols) {
  const int64_t count = rows * cols, padded = (rows + 15) / 16 * 16;
  const bool wide = dtype == DType::kFloat32;
  std::vector<Words> x(count / (wide ? 4 : 8)), plain(count / 16), turned(cols * padded / 16);
  std::vector<float> values(count);
  float largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const float value = nearest(dtype, std::ldexp(rand() % 4001 - 2000, -(rand() % 32)));
    const Shorts half = encode(dtype, value);
    char* bytes = reinterpret_cast<char*>(x.data());
    wide ? memcpy(bytes + 4 * i, &value, 4) : memcpy(bytes + 2 * i, &half, 2);
    largest = std::fmax(largest, std::fabs(values[i] = value));
  }
  memset(turned.data(), 0xff, cols * padded);

  State state{};
  const Job job{x.data(), reinterpret_cast<uint8_t*>(plain.data()),
                reinterpret_cast<uint8_t*>(turned.data()), &state, rows, cols, dtype, e5m2, false};
  for (int thread = 7; thread--;) {
    state.now = merged(state.now, survey_packs(job, thread, 7, packs_of(job)));
  }
  for (uint32_t block = blocks_of(job); block--;) {
    for (int thread = kThreads; thread--;) AMP_FP8_INSTANCE(cast_tile, job)(job, block, thread);
  }

  const float top = e5m2 ? 57344 : 448;
  bool right = state.inverse == largest / top;
  right &= state.now.print == survey_packs(job, 0, 1, packs_of(job)).print;
  for (int64_t i = 0; i < padded * cols; ++i) {
    const uint8_t code = i < count ? nearest_code(values[i] * (top / largest), e5m2) : 0;
    right &= job.turned[i % cols * padded + i / cols] == code;
    right &= i >= count || job.plain[i] == code;
  }
  return right;
}

int main() {
  const int64_t shapes[][2] = {{1, 16}, {15, 48}, {16, 128}, {256, 16}, {265, 144}, {513, 32}};
  for (DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    for (bool e5m2 : {false, true}) {
      bool right = true;
      for (const auto& [rows, cols] : shapes) right &= is_right(dtype, e5m2, rows, cols);
      puts(right ? "ok" : "wrong");
    }
  }
}
