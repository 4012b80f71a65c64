// Chooses an instruction set, and shares the chunks of a call between threads.
#include <algorithm>
#include <array>
#include <atomic>
#include <iterator>
#include <mutex>
#include <thread>
#include <vector>

#include "backend.h"

namespace amp {
namespace {

// A run of chunks that one thread takes at a time. It may span many small rows.
struct Task {
  size_t row;
  int64_t begin;
  size_t first_chunk, chunks;
};

// Setting a chunk up costs about as much as this many elements.
constexpr int64_t kChunkOverhead = 256;

// An fp32 output larger than this will have left the caches before anyone reads it.
constexpr int64_t kCachedElements = int64_t{1} << 23;

std::vector<Task> make_tasks(const Row* rows, size_t count, int threads) {
  int64_t elements = 0;
  for (size_t r = 0; r < count; ++r) elements += rows[r].size + kChunkOverhead;
  // Long enough to keep the prefetchers streaming, short enough to even out a busy core.
  const int64_t target = std::clamp(elements / (8 * threads), 2 * kChunk, 32 * kChunk);

  std::vector<Task> tasks;
  size_t chunk = 0;
  int64_t filled = target;
  for (size_t r = 0; r < count; ++r) {
    for (int64_t begin = 0; begin < rows[r].size; begin += kChunk, ++chunk) {
      if (filled >= target) {
        tasks.push_back({r, begin, chunk, 0});
        filled = 0;
      }
      ++tasks.back().chunks;
      filled += std::min(kChunk, rows[r].size - begin) + kChunkOverhead;
    }
  }
  return tasks;
}

template <class Work>
void on_threads(int threads, const Work& work) {
  if (threads <= 1) return work();
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  work();
#else
  std::vector<std::thread> others;
  for (int t = 1; t < threads; ++t) others.emplace_back(work);
  work();
  for (std::thread& other : others) other.join();
#endif
}

void publish_sums(const Signature& signature, const Launch& launch, const Row* rows, size_t count,
                  const Partial* partial) {
  for (const Row* row = rows; row != rows + count; ++row) {
    Partial whole{};
    for (int64_t c = 0; c < row->chunks(); ++c) {
      whole = merged(whole, *partial++, signature.second_is_max);
    }
    if (launch.sums) {
      launch.sums[2 * row->index] = whole.sum;
      launch.sums[2 * row->index + 1] = whole.second;
    }
    if (launch.total) *launch.total += whole.sum;
    if (launch.found_inf && whole.bad != 0) *launch.found_inf = 1;
  }
}

}  // namespace

const CpuBackend* cpu_backends() {
  static const std::vector<CpuBackend> backends = [] {
    std::vector<CpuBackend> found;
#if defined(AMP_WITH_X86)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", avx512::kKernels});
    }
    // Every CPU with these two has F16C, which older compilers cannot ask about.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back({"avx2", avx2::kKernels});
    }
#elif defined(AMP_WITH_NEON)
    found.push_back({"neon", neon::kKernels});
#endif
    found.push_back({"scalar", scalar::kKernels});
    found.push_back({nullptr, nullptr});
    return found;
  }();
  return backends.data();
}

void run_on_cpu(const CpuKernel& kernel, const Launch& given, const Row* rows, size_t count,
                int threads) {
  if (given.skipped()) return;
  std::vector<Row> kept;
  if (given.norms) {
    std::copy_if(rows, rows + count, std::back_inserter(kept),
                 [&](const Row& row) { return !given.skips(row); });
    rows = kept.data();
    count = kept.size();
  }
  int64_t elements = 0;
  for (size_t r = 0; r < count; ++r) elements += rows[r].size;
  Launch launch = given;
  launch.outgrows_cache = elements > kCachedElements;
  if (kernel.signature.advances) {
    for (size_t r = 0; r < count; ++r) kernel.advance(launch, rows[r]);
  }

  const std::vector<Task> tasks = make_tasks(rows, count, threads);
  std::vector<Partial> partials(tasks.empty() ? 0 : tasks.back().first_chunk + tasks.back().chunks);
  std::atomic<size_t> next{0};
  std::mutex histogram_lock;

  // All of torch's threads or one: OpenMP rebuilds its pool whenever the team changes size.
  on_threads(tasks.size() > 1 ? threads : 1, [&] {
    std::array<int64_t, kHistogramBins> bins{};
    for (size_t t = next++; t < tasks.size(); t = next++) {
      const Row* row = rows + tasks[t].row;
      int64_t begin = tasks[t].begin;
      for (size_t c = 0; c < tasks[t].chunks; ++c, begin += kChunk) {
        for (; begin >= row->size; ++row) begin = 0;
        const int64_t end = std::min(begin + kChunk, row->size);
        partials[tasks[t].first_chunk + c] = kernel.chunk(launch, *row, begin, end, bins.data());
        if (kernel.signature.counts && launch.histogram) {
          const std::lock_guard<std::mutex> guard(histogram_lock);
          int64_t* out = launch.histogram + int64_t{row->index} * kHistogramBins;
          for (int bin = 0; bin < kHistogramBins; ++bin) out[bin] += bins[bin];
          bins.fill(0);
        }
      }
    }
  });
  if (launch.wants_sums()) publish_sums(kernel.signature, launch, rows, count, partials.data());
}

}  // namespace amp
