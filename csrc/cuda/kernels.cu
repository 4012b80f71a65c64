// The CUDA kernels and their launches. Nothing here allocates, copies or waits.
#include <cuda_runtime.h>

#include <new>
#include <stdexcept>
#include <string>

#include "backend.h"
#include "body.h"
#include "table.h"

namespace amp::cuda {
namespace {

constexpr int kWarp = 32;
static_assert(kTableRows <= kThreads, "one block advances a whole table");
static_assert(sizeof(Table) + sizeof(Launch) + 32 <= (CUDART_VERSION < 12010 ? 4096 : 32764),
              "a table must fit in a kernel's arguments");

// A fixed tree with no atomics, so that every run gives the same bits. Thread 0 gets the result.
// Call it once per kernel, from every thread.
__device__ Partial reduce_block(Partial mine, bool second_is_max) {
  __shared__ Partial of_warp[kThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const Partial other{__shfl_down_sync(0xffffffffu, mine.sum, distance),
                        __shfl_down_sync(0xffffffffu, mine.second, distance),
                        __shfl_down_sync(0xffffffffu, mine.bad, distance)};
    mine = merged(mine, other, second_is_max);
  }
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = mine;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int w = 1; w < kThreads / kWarp; ++w) mine = merged(mine, of_warp[w], second_is_max);
  }
  return mine;
}

__device__ Partial reduce_range(const Partial* partials, int64_t count, bool second_is_max) {
  Partial mine{};
  for (int64_t i = threadIdx.x; i < count; i += kThreads) {
    mine = merged(mine, partials[i], second_is_max);
  }
  return reduce_block(mine, second_is_max);
}

// A launch of its own, so that every chunk of a row sees the same step count.
template <class Op>
__global__ void advance_rows(const __grid_constant__ Launch launch,
                             const __grid_constant__ Table table) {
  if (static_cast<int>(threadIdx.x) >= table.count || launch.skips(table.rows[threadIdx.x])) return;
  Op::advance(launch, table.rows[threadIdx.x]);
}

// One block per chunk. Each early return is taken by a whole block, so no barrier is left waiting.
template <class Op, bool kSums>
__global__ void __launch_bounds__(kThreads, 2)
    apply_chunks(const __grid_constant__ Launch launch, const __grid_constant__ Table table,
                 Partial* of_chunk) {
  constexpr Signature kSignature = Op::signature();
  const int r = table.row_of(blockIdx.x);
  const int64_t begin = table.begin_of(r, blockIdx.x);
  const Row& row = table.rows[r];
  if (launch.skips(row)) return;

  // One thread works out the op's constants: they take double-precision powers.
  __shared__ alignas(Op) unsigned char storage[sizeof(Op)];
  __shared__ uint32_t bins[kSignature.counts ? kHistogramBins : 1];
  if (threadIdx.x == 0) new (storage) Op(launch, row, begin);
  if constexpr (kSignature.counts) {
    for (int bin = threadIdx.x; bin < kHistogramBins; bin += kThreads) bins[bin] = 0;
  }
  __syncthreads();

  const Op op = *reinterpret_cast<const Op*>(storage);
  [[maybe_unused]] const Partial mine = walk<kSums>(op, row, begin, threadIdx.x, bins);

  if constexpr (kSums) {
    const Partial all = reduce_block(mine, kSignature.second_is_max);
    if (threadIdx.x == 0) of_chunk[blockIdx.x] = all;
  }
  if constexpr (kSignature.counts) {
    __syncthreads();
    if (!launch.histogram) return;
    auto* out = reinterpret_cast<unsigned long long*>(launch.histogram) +
                int64_t{row.index} * kHistogramBins;
    for (int bin = threadIdx.x; bin < kHistogramBins; bin += kThreads) {
      if (bins[bin]) atomicAdd(out + bin, static_cast<unsigned long long>(bins[bin]));
    }
  }
}

// One block per row.
__global__ void sum_rows(const __grid_constant__ Launch launch, const __grid_constant__ Table table,
                         const Partial* of_chunk, Partial* of_row, bool second_is_max) {
  if (launch.skipped()) return;
  const Row& row = table.rows[blockIdx.x];
  const Partial whole =
      reduce_range(of_chunk + table.first_block[blockIdx.x], row.chunks(), second_is_max);
  if (threadIdx.x != 0) return;
  of_row[blockIdx.x] = whole;
  if (launch.sums) {
    launch.sums[2 * row.index] = whole.sum;
    launch.sums[2 * row.index + 1] = whole.second;
  }
}

// One block.
__global__ void sum_all(const __grid_constant__ Launch launch, const Partial* of_row,
                        int64_t count) {
  if (launch.skipped()) return;
  const Partial whole = reduce_range(of_row, count, false);
  if (threadIdx.x != 0) return;
  if (launch.total) *launch.total += whole.sum;
  if (launch.found_inf && whole.bad != 0) *launch.found_inf = 1;
}

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed for it
  throw std::runtime_error(std::string("CUDA failed to ") + what + ": " +
                           cudaGetErrorString(status));
}

template <class Op>
void run(const Launch& launch, const Row* rows, size_t count, Partial* scratch,
         cudaStream_t stream) {
  constexpr Signature kSignature = Op::signature();
  const bool sums = launch.wants_sums();
  // Tables run one after another on the stream, so they share the space for their chunks.
  Partial* of_chunk = sums ? scratch + count : nullptr;
  Partial* of_row = scratch;

  for_each_table(rows, count, [&](const Table& table) {
    if constexpr (Op::signature().advances) {
      advance_rows<Op><<<1, kThreads, 0, stream>>>(launch, table);
      check(cudaGetLastError(), "launch the per-tensor kernel");
    }
    if (table.blocks() > 0) {
      const auto kernel = sums ? apply_chunks<Op, true> : apply_chunks<Op, false>;
      kernel<<<table.blocks(), kThreads, 0, stream>>>(launch, table, of_chunk);
      check(cudaGetLastError(), "launch the elementwise kernel");
    }
    if (sums) {
      sum_rows<<<table.count, kThreads, 0, stream>>>(launch, table, of_chunk, of_row,
                                                     kSignature.second_is_max);
      check(cudaGetLastError(), "launch the per-tensor sum");
      of_row += table.count;
    }
  });
  if (count && (launch.total || launch.found_inf)) {
    sum_all<<<1, kThreads, 0, stream>>>(launch, scratch, static_cast<int64_t>(count));
    check(cudaGetLastError(), "launch the total sum");
  }
}

}  // namespace
}  // namespace amp::cuda

namespace amp {

Signature cuda_signature(OpId op) {
  constexpr Signature kSignatures[] = {
#define AMP_SIGNATURE(name, Op) cuda::Op::signature(),
      AMP_FOR_EACH_OP(AMP_SIGNATURE)
#undef AMP_SIGNATURE
  };
  return kSignatures[static_cast<int>(op)];
}

void run_on_cuda(OpId op, const Launch& launch, const Row* rows, size_t count, Partial* scratch,
                 int device, uintptr_t stream) {
  // The caller holds torch's device guard. This binds the device's context to a thread that has
  // not used CUDA yet.
  cuda::check(cudaSetDevice(device), "select the device");
  const auto queue = reinterpret_cast<cudaStream_t>(stream);
  switch (op) {
#define AMP_RUN(name, Op) \
  case OpId::name:        \
    return cuda::run<cuda::Op>(launch, rows, count, scratch, queue);
    AMP_FOR_EACH_OP(AMP_RUN)
#undef AMP_RUN
  }
}

}  // namespace amp
