// What a table of dtypes cannot see about a call: a shape, an option, or a gradient to come.
#pragma once

#include "call.h"

namespace amp::casting {

// Whether Python has to look at the call. It decides; this only spares it the plain cases.
class Concerns {
 public:
  Concerns(const Torch& torch, const Concern& concern, const Call& call)
      : torch_(torch), concern_(concern), call_(call) {}

  // `narrows`: the lists would round an fp32 operand. `has_half`: there is a half one.
  bool any(bool narrows, bool has_half) const {
    switch (concern_.kind) {
      case Concern::kNarrowing:
        return narrows;
      case Concern::kColumn:
        return narrows && may_be_column(argument());
      case Concern::kUnitSize:
        return narrows && may_have_unit_size();
      case Concern::kOption:
        return has_half && !is_harmless(argument());
      case Concern::kGradient:
        return has_half && is_tensor(argument()) && may_need_gradient();
      default:
        return false;
    }
  }

 private:
  // The one that the concern names, or null.
  PyObject* argument() const {
    const Py_ssize_t position = concern_.position;
    const Py_ssize_t i = position < call_.positional() ? position : call_.find(concern_.keyword);
    return i < 0 ? nullptr : call_.values[i];
  }

  bool is_tensor(PyObject* value) const { return value && torch_.is_plain(value); }

  // Where a transform is watching, a size may be a symbol.
  bool may_be_column(PyObject* value) const {
    if (!is_tensor(value) || torch_.is_watched()) return true;
    const int64_t rank = torch_.rank(value);
    return rank < 1 || torch_.length(value, rank - 1) == 1;
  }

  bool may_have_unit_size() const {
    return torch_.is_watched() || !all_tensors(torch_, call_, [&](PyObject* tensor) {
      for (int64_t dim = torch_.rank(tensor) - 1; dim >= 0; --dim) {
        if (torch_.length(tensor, dim) == 1) return false;
      }
      return true;
    });
  }

  bool is_harmless(PyObject* value) const {
    if (!value || value == Py_None) return true;
    const bool simple = PyLong_Check(value) || PyFloat_Check(value) || PyUnicode_Check(value);
    return simple && concern_.harmless.contains(py::handle(value));
  }

  bool may_need_gradient() const {
    return torch_.is_watched() || !all_tensors(torch_, call_, [&](PyObject* tensor) {
      return !torch_.requires_grad(tensor);
    });
  }

  const Torch& torch_;
  const Concern& concern_;
  const Call& call_;
};

}  // namespace amp::casting
