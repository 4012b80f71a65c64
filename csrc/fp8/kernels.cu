// The CUDA kernels of a cast, and their launches. Nothing here allocates, copies or waits.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "body.h"

namespace amp::fp8 {
namespace {

// Four blocks for each multiprocessor of an H100.
constexpr int kSurveyThreads = 512, kSurveyBlocks = 528, kSurveyPacks = kInFlight * kSurveyThreads;
constexpr int kWarp = 32;

__global__ void begin(State* state) { begin_survey(*state); }

__global__ void __launch_bounds__(kSurveyThreads) survey(const Job job) {
  const int64_t first = blockIdx.x * int64_t{kSurveyThreads} + threadIdx.x;
  Survey mine = survey_packs(job, first, gridDim.x * int64_t{kSurveyThreads}, packs_of(job));
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    mine = merged(mine, {__shfl_down_sync(0xffffffffu, mine.print, distance),
                         __shfl_down_sync(0xffffffffu, mine.largest, distance)});
  }
  __shared__ Survey of_warp[kSurveyThreads / kWarp];
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = mine;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int w = 1; w < kSurveyThreads / kWarp; ++w) mine = merged(mine, of_warp[w]);
  atomicAdd(&job.state->now.print, mine.print);
  atomicMax(&job.state->now.largest, mine.largest);
}

template <DType kDType, bool kE5M2>
__global__ void __launch_bounds__(kThreads) cast(const Job job) {
  cast_tile<kDType, kE5M2>(job, blockIdx.x, threadIdx.x);
}

}  // namespace

void cast_on_cuda(const Job& job, int device, uintptr_t stream) {
  // The caller holds torch's device guard. This gives a new thread the device's context.
  if (cudaSetDevice(device) == cudaSuccess) {
    const auto queue = reinterpret_cast<cudaStream_t>(stream);
    const int64_t wanted = (packs_of(job) + kSurveyPacks - 1) / kSurveyPacks;
    const int blocks = wanted < kSurveyBlocks ? static_cast<int>(wanted) : kSurveyBlocks;
    const auto kernel = AMP_FP8_INSTANCE(cast, job);
    begin<<<1, 1, 0, queue>>>(job.state);
    survey<<<blocks, kSurveyThreads, 0, queue>>>(job);
    kernel<<<blocks_of(job), kThreads, 0, queue>>>(job);
  }
  if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed to cast to fp8: ") +
                             cudaGetErrorString(status));
  }
}

}  // namespace amp::fp8
