// What one multi_tensor_apply call works on. Plain data, shared by the host and every back end.
#pragma once

#include <cstdint>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "amp has to see inf and NaN: build it without -ffast-math"
#endif

#if defined(__CUDACC__)
#define AMP_INLINE __host__ __device__ __forceinline__
#elif defined(_MSC_VER)
#define AMP_INLINE __forceinline
#else
// Always inlined, so the linker can never hand AVX-512 code to another back end.
#define AMP_INLINE inline __attribute__((always_inline))
#endif

#ifdef _MSC_VER
#define AMP_NO_INLINE __declspec(noinline)
#define AMP_LAMBDA
#else
#define AMP_NO_INLINE __attribute__((noinline))
#define AMP_LAMBDA __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define AMP_UNROLL _Pragma("unroll")
#define AMP_NO_UNROLL _Pragma("unroll 1")
#else
#define AMP_UNROLL
#define AMP_NO_UNROLL
#endif

namespace amp {

enum class DType : uint8_t {
  kAbsent, kFloat32, kFloat16, kBFloat16, kInt16, kInt32, kInt64, kUInt8, kOther
};

constexpr int kMaxColumns = 8;
constexpr int kMaxNumbers = 11;
constexpr int kHistogramBins = 257;

// Sums are formed per chunk and then added in order, so no thread count can change them.
constexpr int64_t kChunk = 16384;

// So many neighbours among 8-bit codes share a scale.
constexpr int kGroup = 32;

// The i-th tensor of every list. Dense columns hold `size` elements in the same memory order.
struct Row {
  void* data[kMaxColumns];
  int64_t size;
  uint32_t index;  // position in the caller's lists
  uint32_t key;    // names the row's stream of rounding noise
  DType dtype[kMaxColumns];

  AMP_INLINE bool has(int column) const { return dtype[column] != DType::kAbsent; }
  AMP_INLINE int64_t chunks() const { return (size + kChunk - 1) / kChunk; }
  AMP_INLINE int64_t groups() const { return (size + kGroup - 1) / kGroup; }
  AMP_INLINE uint8_t* bytes(int column) const { return static_cast<uint8_t*>(data[column]); }
  template <class T>
  AMP_INLINE T& scalar(int column) const {
    return *static_cast<T*>(data[column]);
  }
};

// Everything that changes from step to step is read through a pointer, on the device, so that
// the host never has to wait for a value. Each pointer may be null.
struct Launch {
  double numbers[kMaxNumbers];  // named by each op
  const float* scale;           // inputs are divided by it
  const int32_t* skip;          // non-zero: touch nothing
  const double* sum_sq;         // the squared global norm of the gradients
  const double* norms;          // by key, each row's own `sum_sq`; not finite: leave the row
  const float* lr;              // replaces the learning rate among the numbers
  const int64_t* rounding;      // {seed, step}: round half results stochastically
  const int64_t* state_rounding;  // the same, but not for weights
  const double* stats;          // [rows, 2], the `sums` of an earlier pass
  double* sums;                 // [rows, 2], written
  double* total;                // the first sum of every row is added to it
  int32_t* found_inf;           // set if a checked value is not finite
  int64_t* histogram;           // [rows, kHistogramBins], added to
  bool outgrows_cache = false;  // set by the CPU driver

  AMP_INLINE bool skipped() const { return skip && *skip; }
  AMP_INLINE bool skips(const Row& row) const {
    return skipped() || (norms && norms[row.key] - norms[row.key] != 0);
  }
  AMP_INLINE bool wants_sums() const { return sums || total || found_inf; }
};

// What a stretch of elements adds up to. Squares of floats cannot overflow a double.
struct Partial {
  double sum;
  double second;  // another sum, or the largest magnitude
  double bad;     // NaN once a checked value was not finite, else 0
};

// How an op uses its columns: bit i speaks of column i.
struct Signature {
  int dense;               // columns below this are elementwise, the rest one number per row
  int columns;
  unsigned required;
  unsigned reads;          // of the dense columns
  unsigned writes;
  unsigned integers = 0;   // dense: may be int16; per row: must be `integer`
  bool second_is_max = false;
  bool advances = false;   // has work to do once per row, before the elements
  bool counts = false;     // fills the histogram
  DType integer = DType::kInt32;
  int coded = 0;  // so many last dense columns are 8-bit codes, and as many after them their scales

  constexpr bool holds_codes(int column) const { return dense - coded <= column && column < dense; }
  constexpr bool holds_scales(int column) const { return holds_codes(column - coded); }
  int64_t size_of(int column, const Row& row) const {
    return column < dense ? row.size : holds_scales(column) ? row.groups() : 1;
  }
};

AMP_INLINE Partial merged(Partial a, Partial b, bool second_is_max) {
  const double larger = a.second > b.second ? a.second : b.second;
  return {a.sum + b.sum, second_is_max ? larger : a.second + b.second, a.bad + b.bad};
}

AMP_INLINE constexpr int bytes_of(DType dtype) {
  if (dtype == DType::kInt64) return 8;
  if (dtype == DType::kUInt8) return 1;
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 2;
}

// name in Python, struct in ops/
#define AMP_FOR_EACH_OP(X)       \
  X(scale, Scale)                \
  X(axpby, Axpby)                \
  X(histogram, Histogram)        \
  X(read_weights, ReadWeights)   \
  X(write_weights, WriteWeights) \
  X(average, Average)            \
  X(adam, Adam)                  \
  X(sgd, Sgd)                    \
  X(adam_coded, AdamCoded)       \
  X(sgd_coded, SgdCoded)         \
  X(adagrad, Adagrad)            \
  X(lamb_moments, LambMoments)   \
  X(lamb_apply, LambApply)       \
  X(novograd, NovoGrad)          \
  X(update_scale, UpdateScale)   \
  X(note_pass, NotePass)         \
  X(count_passes, CountPasses)   \
  X(keep_finite, KeepFinite)     \
  X(fingerprint, Fingerprint)    \
  X(copy_where, CopyWhere)

enum class OpId {
#define AMP_ENUMERATE(name, Op) name,
  AMP_FOR_EACH_OP(AMP_ENUMERATE)
#undef AMP_ENUMERATE
};

}  // namespace amp
