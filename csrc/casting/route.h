// What to do with a call of one kind of op. amp/casting/routes.py fills it in from the rules.
#pragma once

#include <array>
#include <optional>

#include "torch.h"

namespace amp::casting {

enum class Action : uint8_t {
  kPython,  // hand the call to the Python treatment
  kCall,    // call the op as it is
  kToFloat32,
  kToFloat16,
  kToBFloat16,
  kAddDtype,  // call the op with dtype=torch.float32
};

// What a table tells apart.
struct Case {
  enum Place : uint8_t { kSmallOnCpu, kOnCpu, kElsewhere };

  Place place;
  Precision half;   // of the lists; kNone where they are off, kFloat32 where "auto" has no half
  Precision lead;   // of the operand in the route's slot, or kNone
  unsigned others;  // a bit for the precision of each other operand
};

class Table {
 public:
  Table() = default;

  // `decide(on_cpu, small, half, lead, others)` returns an Action. `dtypes` are the castable ones.
  Table(const py::function& decide, const py::tuple& dtypes) {
    const auto dtype = [&](Precision p) { return p == kNone ? py::object(py::none()) : dtypes[p]; };
    for (unsigned others = 0; others < 1u << kCastable; ++others) {
      py::list members;
      for (const Precision p : {kFloat32, kFloat16, kBFloat16}) {
        if (others & bit(p)) members.append(dtype(p));
      }
      const py::frozenset set(members);
      for (const Case::Place place : {Case::kSmallOnCpu, Case::kOnCpu, Case::kElsewhere}) {
        for (const Precision half : {kNone, kFloat32, kFloat16, kBFloat16}) {
          for (const Precision lead : {kNone, kFloat32, kFloat16, kBFloat16}) {
            const bool on_cpu = place != Case::kElsewhere, small = place == Case::kSmallOnCpu;
            actions_[index({place, half, lead, others})] =
                decide(on_cpu, small, dtype(half), dtype(lead), set).cast<Action>();
          }
        }
      }
    }
  }

  Action operator[](const Case& c) const { return actions_[index(c)]; }

 private:
  static constexpr size_t kChoices = kCastable + 1;

  static size_t index(const Case& c) {
    const auto choice = [](Precision p) -> size_t { return p == kNone ? kCastable : int{p}; };
    return ((c.place * kChoices + choice(c.half)) * kChoices + choice(c.lead)) << kCastable |
           c.others;
  }

  std::array<Action, (3 * kChoices * kChoices << kCastable)> actions_{};
};

// The sizes of number that an op may be given for a half result. Zero and infinity always fit.
struct Limits {
  double smallest, largest;
};

// See concern.h, and amp/casting/concerns.py.
struct Concern {
  enum Kind : uint8_t {
    kNothing,
    kNarrowing,  // the lists would round an operand
    kColumn,     // the same, and the argument's last size is 1
    kUnitSize,   // the same, and any size is 1
    kOption,     // an operand is half, and the argument has none of the harmless values
    kGradient,   // an operand is half, one needs a gradient, and the argument is a tensor
  };

  Kind kind;
  Py_ssize_t position;
  py::str keyword;
  py::tuple harmless;
};

struct Route {
  Table table;
  // The operand that the table asks about by itself.
  Py_ssize_t lead_position;
  py::str lead_keyword;
  // For an op that takes numbers from that position on: fp16's limits, then bf16's.
  std::optional<std::array<Limits, 2>> limits;
  Py_ssize_t first_number;
  // Whether torch has an autocast kernel that would make the casts of the half list.
  bool autocasts;
  // None, or a function of the first argument that says whether the lists apply.
  py::object is_listed;
  Concern concern;
};

}  // namespace amp::casting
