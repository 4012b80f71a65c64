// A cast of one matrix to fp8, as the bindings see it.
#pragma once

#include "../launch.h"

namespace amp::fp8 {

// What a pass over the matrix finds. Both are integers, so the order of the threads cannot matter.
struct Survey {
  unsigned long long print;  // changes when a value or its place does
  uint32_t largest;          // the largest magnitude's bits; those of a half are in the high 16
};

// It lives on the device, beside the fp8 values.
struct State {
  float inverse;  // multiplies them back
  Survey now, before;
};

// Columns are a multiple of it, and so are the rows of `turned`, with zeros after the last.
constexpr int kMultiple = 16;

struct Job {
  const void* x;    // [rows, cols], 16-byte aligned like the two below
  uint8_t* plain;   // [rows, cols], or null
  uint8_t* turned;  // [cols, padded_rows()], or null
  State* state;
  int64_t rows, cols;
  DType dtype;
  bool e5m2;   // or else e4m3
  bool again;  // the outputs hold an earlier cast, which stays if the values are the same

  AMP_INLINE int64_t padded_rows() const { return (rows + kMultiple - 1) / kMultiple * kMultiple; }
};

void cast_on_cpu(const Job& job, int device, uintptr_t threads);

// Queues the work on `stream` and returns at once; throws on any CUDA error.
void cast_on_cuda(const Job& job, int device, uintptr_t stream);

}  // namespace amp::fp8
