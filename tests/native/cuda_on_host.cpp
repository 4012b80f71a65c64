// Runs the CUDA back end's tables and thread bodies on the host, one thread after another.
#include <sys/mman.h>

#include "cases.h"
#include "cuda/body.h"
#include "cuda/table.h"

namespace amp::test {
namespace {

template <class Op>
Partial run_block(const Launch& launch, const Table& table, int32_t block) {
  const int r = table.row_of(block);
  const Row& row = table.rows[r];
  const int64_t begin = table.begin_of(r, block);
  EXPECT(0 <= begin && begin < row.size);
  const Op op(launch, row, begin);
  std::vector<uint32_t> bins(kHistogramBins);
  // Only an update has other loops without sums.
  constexpr bool kSameLoops = !std::is_base_of_v<cuda::Update, Op>;
  Partial whole{};
  for (int thread = 0; thread < cuda::kThreads; ++thread) {
    const Partial mine = kSameLoops || launch.wants_sums()
                             ? cuda::walk<true>(op, row, begin, thread, bins.data())
                             : cuda::walk<kSameLoops>(op, row, begin, thread, bins.data());
    whole = merged(whole, mine, Op::signature().second_is_max);
  }
  for (int bin = 0; Op::signature().counts && bin < kHistogramBins; ++bin) {
    launch.histogram[row.index * kHistogramBins + bin] += bins[bin];
  }
  return whole;
}

template <class Op>
void run_grid(const Launch& launch, const std::vector<Row>& rows) {
  for_each_table(rows.data(), rows.size(), [&](const Table& table) {
    for (int r = 0; Op::signature().advances && r < table.count; ++r) {
      Op::advance(launch, table.rows[r]);
    }
    std::vector<Partial> of_chunk(table.blocks());
    // Backwards, because a GPU promises no order.
    for (int32_t b = table.blocks(); b-- > 0;) of_chunk[b] = run_block<Op>(launch, table, b);
    for (int r = 0; r < table.count; ++r) {
      const Row& row = table.rows[r];
      Partial whole{};
      for (int64_t c = 0; c < row.chunks(); ++c) {
        whole = merged(whole, of_chunk.at(table.first_block[r] + c), Op::signature().second_is_max);
      }
      if (launch.sums) launch.sums[2 * row.index] = whole.sum;
      if (launch.sums) launch.sums[2 * row.index + 1] = whole.second;
      if (launch.total) *launch.total += whole.sum;
      if (launch.found_inf && whole.bad != 0) *launch.found_inf = 1;
    }
  });
}

std::vector<int> rows_per_table(const std::vector<int64_t>& sizes) {
  std::vector<Row> rows(sizes.size());
  for (size_t r = 0; r < rows.size(); ++r) rows[r].size = sizes[r];
  std::vector<int> counts;
  for_each_table(rows.data(), rows.size(), [&](const Table& table) {
    EXPECT(table.first_block[0] == 0 && table.blocks() >= 0);
    counts.push_back(table.count);
  });
  return counts;
}

void tables_close_when_full() {
  context = "tables";
  using Sizes = std::vector<int64_t>;
  EXPECT(rows_per_table({}).empty());
  EXPECT(rows_per_table(Sizes(kTableRows, 0)) == std::vector<int>{kTableRows});
  EXPECT(rows_per_table(Sizes(kTableRows + 1, 5)) == std::vector<int>({kTableRows, 1}));
  EXPECT(rows_per_table({(kMaxBlocks - 1) * kChunk, 1, 1, 1}) == std::vector<int>({2, 2}));
  std::puts("tables ok");
}

// Only the pages that are touched take memory.
template <class T>
T* reserve(int64_t count) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, flags, -1, 0);
  EXPECT(memory != MAP_FAILED);
  return static_cast<T*>(memory);
}

// The chunks on both sides of `edge`, rounded stochastically so that the index matters.
void long_row(int64_t edge) {
  context = "long row";
  const int64_t first = edge - kChunk, size = edge + kChunk + 13, rounding[2] = {1, 2};
  float* values = reserve<float>(size);
  uint16_t *got = reserve<uint16_t>(size), *expected = reserve<uint16_t>(size);
  for (int64_t i = first; i < size; ++i) values[i] = 1 + 0x1p-8f;
  Launch launch{};
  launch.rounding = rounding;

  Row row{{values, got}, size, 0, 0, {DType::kFloat32, DType::kBFloat16}};
  for_each_table(&row, 1, [&](const Table& table) {
    for (int32_t b = first / kChunk; b < table.blocks(); ++b) {
      run_block<cuda::WriteWeights>(launch, table, b);
    }
  });
  row.data[1] = expected;
  const CpuKernel& kernel = scalar::kKernels[static_cast<int>(OpId::write_weights)];
  for (int64_t begin = first; begin < size; begin += kChunk) {
    kernel.chunk(launch, row, begin, std::min(begin + kChunk, size), nullptr);
  }

  for (int64_t i = first; i < size; ++i) {
    EXPECT(got[i] == expected[i] && (got[i] == 0x3f80 || got[i] == 0x3f81));
  }
  EXPECT(got[0] == 0 && got[first - 1] == 0);
  std::printf("row past %lld ok\n", static_cast<long long>(edge));
}

}  // namespace
}  // namespace amp::test

int main() {
  using namespace amp;
#define AMP_COMPARE(op, Op) \
  test::compare_with_scalar(OpId::op, "cuda " #op, test::run_grid<cuda::Op>);
  AMP_FOR_EACH_OP(AMP_COMPARE)
  test::tables_close_when_full();
  test::long_row(int64_t{1} << 31);
  test::long_row(int64_t{1} << 32);
}
