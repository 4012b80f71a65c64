// Finds tensors that share memory in a way that would make the result depend on timing.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "../launch.h"

namespace amp {

// The column and row of one tensor, then those of the other.
using Overlap = std::array<uint32_t, 4>;

// A written tensor may share memory only with inputs of its own row, element for element.
inline std::optional<Overlap> find_overlap(const Signature& signature,
                                           const std::vector<Row>& rows) {
  struct Span {
    uintptr_t begin, end;
    uint32_t column, row;
    bool written;
  };
  if (!signature.writes) return std::nullopt;

  std::vector<Span> spans;
  spans.reserve(rows.size() * signature.columns);
  for (const Row& row : rows) {
    const size_t first = spans.size();
    for (int c = 0; c < signature.columns; ++c) {
      const int64_t size = signature.size_of(c, row);
      if (!row.has(c) || size == 0) continue;
      const auto begin = reinterpret_cast<uintptr_t>(row.data[c]);
      const Span span{begin, begin + size * bytes_of(row.dtype[c]), static_cast<uint32_t>(c),
                      row.index, (signature.writes >> c & 1) != 0};
      const auto twin = std::find_if(spans.begin() + first, spans.end(), [&](const Span& other) {
        return other.begin == span.begin && other.end == span.end &&
               !(other.written && span.written);
      });
      if (twin == spans.end()) {
        spans.push_back(span);
      } else if (span.written) {
        *twin = span;
      }
    }
  }

  // Training repeats its launches, and sorting is most of the cost of planning one.
  uint64_t fingerprint = 1;
  for (const Span& span : spans) {
    for (const uint64_t word : {uint64_t{span.begin}, uint64_t{span.end} * 2 + span.written}) {
      fingerprint = (fingerprint ^ word) * 0x9e3779b97f4a7c15u;
      fingerprint ^= fingerprint >> 29;
    }
  }
  thread_local std::array<uint64_t, 256> found_apart{};
  uint64_t& remembered = found_apart[fingerprint % found_apart.size()];
  if (remembered == fingerprint) return std::nullopt;

  std::sort(spans.begin(), spans.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  Span furthest{}, furthest_written{};
  for (const Span& span : spans) {
    const Span& rival = span.written ? furthest : furthest_written;
    if (span.begin < rival.end) return Overlap{rival.column, rival.row, span.column, span.row};
    if (span.end > furthest.end) furthest = span;
    if (span.written) furthest_written = span;
  }
  remembered = fingerprint;
  return std::nullopt;
}

}  // namespace amp
