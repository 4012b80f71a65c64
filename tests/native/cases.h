// Seeded inputs for any op, and the comparison of a back end with the scalar one on them.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "cpu/backend.h"

namespace amp::test {

inline std::string context;

#define EXPECT(condition)                                                                     \
  do {                                                                                        \
    if (condition) break;                                                                     \
    std::printf("%s:%d: %s (%s)\n", __FILE__, __LINE__, #condition, test::context.c_str());   \
    std::exit(1);                                                                             \
  } while (false)

// Ends where its elements end, so that AddressSanitizer sees the first byte too many.
struct Buffer {
  std::unique_ptr<char, decltype(&std::free)> memory{nullptr, std::free};
  char* data;
  DType dtype;
  int64_t size;

  Buffer(DType dtype, int64_t size, int offset) : dtype(dtype), size(size) {
    void* start = nullptr;
    EXPECT(posix_memalign(&start, 16, (size + offset) * bytes_of(dtype)) == 0);
    memory.reset(static_cast<char*>(start));
    data = memory.get() + offset * bytes_of(dtype);
  }

  uint64_t bits(int64_t i) const {
    uint64_t word = 0;
    std::memcpy(&word, data + i * bytes_of(dtype), bytes_of(dtype));
    return word;
  }
  void set_bits(int64_t i, uint64_t word) {
    std::memcpy(data + i * bytes_of(dtype), &word, bytes_of(dtype));
  }
  bool is_nan(int64_t i) const {
    if (dtype == DType::kFloat32) return (bits(i) & 0x7fffffff) > 0x7f800000;
    if (dtype == DType::kFloat16) return (bits(i) & 0x7fff) > 0x7c00;
    return dtype == DType::kBFloat16 && (bits(i) & 0x7fff) > 0x7f80;
  }

  // Tame values lie in [1/4, 1). Wild ones are any bit pattern, and every one of a half dtype.
  void fill(std::mt19937& random, bool wild) {
    for (int64_t i = 0; i < size; ++i) {
      const uint32_t word = random();
      if (dtype == DType::kUInt8) set_bits(i, word);
      else if (dtype == DType::kFloat32) set_bits(i, wild ? word : 0x3e800000 + word % 0x1000000);
      else if (wild || dtype == DType::kInt16) set_bits(i, wild ? i : word);
      else if (dtype == DType::kFloat16) set_bits(i, 0x3400 + word % 0x800);
      else if (dtype == DType::kBFloat16) set_bits(i, 0x3e80 + word % 0x100);
      else set_bits(i, word % 2);
    }
  }
};

using DTypes = std::vector<DType>;

// Every way in which the bindings would let the columns be filled.
inline std::vector<DTypes> all_dtypes(const Signature& signature) {
  std::vector<DTypes> found(1);
  for (int c = 0; c < signature.columns; ++c) {
    const bool integer = signature.integers >> c & 1;
    std::vector<DTypes> longer;
    for (const DTypes& start : found) {
      DTypes choices{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
      if (signature.holds_codes(c) || signature.holds_scales(c)) choices = {DType::kUInt8};
      else if (c >= signature.dense) choices = {integer ? signature.integer : DType::kFloat32};
      else if (integer && start.back() == DType::kBFloat16) choices.push_back(DType::kInt16);
      if (!(signature.required >> c & 1)) choices.push_back(DType::kAbsent);
      for (const DType choice : choices) {
        longer.push_back(start);
        longer.back().push_back(choice);
      }
    }
    found = longer;
  }
  return found;
}

struct Case {
  std::vector<Buffer> buffers;
  std::vector<Row> rows;
  std::vector<double> stats, sums;
  std::vector<int64_t> histogram;
  float scale = 4;
  double sum_sq = 9, total = 1;
  int32_t found_inf = 0;
  int64_t rounding[2] = {0x123456789abc, 7};
  Launch launch{{0.01, 0.125, 1, 2, 1, 0.9, 0.99, 1e-3, 1, 1, 0}, &scale, nullptr, &sum_sq, nullptr,
                nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr};

  // A plain case has finite values and wants sums. The other has any values and rounding noise.
  Case(const Signature& signature, bool plain) {
    std::mt19937 random(0);
    const std::vector<DTypes> choices = all_dtypes(signature);
    const auto add = [&](const DTypes& dtypes, int64_t size, int unaligned_column) {
      Row row{};
      row.size = signature.dense ? size : 0;
      row.index = static_cast<uint32_t>(rows.size());
      row.key = random();
      for (int c = 0; c < signature.columns; ++c) {
        if ((row.dtype[c] = dtypes[c]) == DType::kAbsent) continue;
        const bool dense = c < signature.dense;
        buffers.emplace_back(dtypes[c], signature.size_of(c, row), c == unaligned_column);
        buffers.back().fill(random, dense && !plain && size > 19);
        for (int64_t g = 0; signature.holds_scales(c) && g < row.groups(); ++g) {
          buffers.back().set_bits(g, plain ? 110 + random() % 12 : random() % 240);
        }
        row.data[c] = buffers.back().data;
      }
      rows.push_back(row);
    };

    // Codes need a few whole tiles to reach the CPU's specialised loops.
    const int64_t usual = signature.coded ? 1100 : signature.dense > 3 ? 19 : kChunk + 4123;
    for (const DTypes& dtypes : choices) add(dtypes, usual, -1);
    for (const int64_t size : {0, 1, 7, 8, 0, 0, 2047, 2056, 16383, 16384, 16385, 65536, 0}) {
      add(choices[random() % choices.size()], size, -1);
    }
    for (int c = 0; c < signature.dense; ++c) add(choices[0], kChunk + 11, c);
    if (signature.dense <= 3) {
      for (size_t k = 0; k < choices.size(); k += 5) add(choices[k], 65536, -1);
    }

    stats.assign(2 * rows.size(), 2);
    for (size_t r = 0; r < rows.size() && !plain; r += 3) stats[2 * r] = INFINITY;
    sums.assign(2 * rows.size(), -1);
    histogram.assign(kHistogramBins * rows.size(), 1);
    launch.stats = stats.data();
    launch.histogram = histogram.data();
    if (plain) launch.sums = sums.data(), launch.total = &total;
    if (!plain) launch.rounding = rounding;
    if (plain && signature.coded) launch.state_rounding = rounding;
    if (plain || signature.dense <= 3) launch.found_inf = &found_inf;
  }
};

// Sums may be formed in another order.
inline bool close(double a, double b) { return std::abs(a - b) <= 1e-12 * std::abs(b); }

inline void expect_same(const Case& got, const Case& expected) {
  for (size_t b = 0; b < got.buffers.size(); ++b) {
    const Buffer &mine = got.buffers[b], &theirs = expected.buffers[b];
    if (std::memcmp(mine.data, theirs.data, mine.size * bytes_of(mine.dtype)) == 0) continue;
    // The payload of a NaN is the hardware's choice, and a compact remainder holds part of it.
    const Buffer* weight = mine.dtype == DType::kInt16 ? &got.buffers[b - 1] : nullptr;
    for (int64_t i = 0; i < mine.size; ++i) {
      EXPECT(mine.bits(i) == theirs.bits(i) || (mine.is_nan(i) && theirs.is_nan(i)) ||
             (weight && weight->is_nan(i)));
    }
  }
  for (size_t i = 0; i < got.sums.size(); ++i) EXPECT(close(got.sums[i], expected.sums[i]));
  EXPECT(close(got.total, expected.total));
  EXPECT(got.found_inf == expected.found_inf);
  EXPECT(got.histogram == expected.histogram);
}

// `run(launch, rows)` must leave what the scalar back end leaves.
template <class Run>
void compare_with_scalar(OpId op, const char* name, const Run& run) {
  const CpuKernel& kernel = scalar::kKernels[static_cast<int>(op)];
  for (const bool plain : {true, false}) {
    context = std::string(name) + (plain ? ", plain" : ", wild");
    Case got(kernel.signature, plain), expected(kernel.signature, plain);
    run(got.launch, got.rows);
    run_on_cpu(kernel, expected.launch, expected.rows.data(), expected.rows.size(), 1);
    expect_same(got, expected);
  }
  std::printf("%s ok\n", name);
}

}  // namespace amp::test
