// The CPU's cast. It serves emulation, so it values the GPU's exact steps above speed.
#include <algorithm>

#include "body.h"

#ifdef _OPENMP
#define AMP_OMP(directive) _Pragma(directive)
#else
#define AMP_OMP(directive)
#endif

namespace amp::fp8 {
namespace {

template <DType kDType, bool kE5M2>
void cast_block(const Job& job, uint32_t block) {
  for (int thread = 0; thread < kThreads; ++thread) cast_tile<kDType, kE5M2>(job, block, thread);
}

}  // namespace

void cast_on_cpu(const Job& job, int, [[maybe_unused]] uintptr_t threads) {
  const int64_t packs = packs_of(job), blocks = blocks_of(job);
  const auto cast = AMP_FP8_INSTANCE(cast_block, job);
  begin_survey(*job.state);
  AMP_OMP("omp parallel num_threads(threads) if (blocks > 1)")
  {
    Survey mine{};
    AMP_OMP("omp for nowait")
    for (int64_t first = 0; first < packs; first += kChunk) {
      mine = merged(mine, survey_packs(job, first, 1, std::min(first + kChunk, packs)));
    }
    AMP_OMP("omp critical")
    job.state->now = merged(job.state->now, mine);
    AMP_OMP("omp barrier")
    AMP_OMP("omp for")
    for (int64_t block = 0; block < blocks; ++block) cast(job, static_cast<uint32_t>(block));
  }
}

}  // namespace amp::fp8
