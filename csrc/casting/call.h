// The arguments of one call: what is among them, and the same with their tensors cast.
#pragma once

#include <cmath>
#include <vector>

#include "route.h"

namespace amp::casting {

// As vectorcall passes them: the values of the keywords follow the positional arguments.
struct Call {
  PyObject* const* values;
  size_t flags;
  PyObject* keywords;

  Py_ssize_t positional() const { return PyVectorcall_NARGS(flags); }
  Py_ssize_t size() const { return positional() + (keywords ? PyTuple_GET_SIZE(keywords) : 0); }

  // The index of a keyword's value, or -1.
  Py_ssize_t find(const py::str& keyword) const {
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
      PyObject* name = PyTuple_GET_ITEM(keywords, i);
      const bool alike = PyUnicode_GET_LENGTH(name) == PyUnicode_GET_LENGTH(keyword.ptr());
      if (alike && PyUnicode_Compare(name, keyword.ptr()) == 0) return positional() + i;
    }
    return -1;
  }

  PyObject* pass_to(PyObject* function) const {
    return PyObject_Vectorcall(function, values, flags, keywords);
  }
};

// For a C type's own `__setitem__`, the function behind it, and else null. Going through the
// method would make two tuples, which `x[i] = y` on a plain tensor never does.
inline objobjargproc assignment_slot(PyObject* op) {
  if (!Py_IS_TYPE(op, &PyWrapperDescr_Type)) return nullptr;
  const PyMappingMethods* mapping = PyDescr_TYPE(op)->tp_as_mapping;
  const bool assigns = PyUnicode_CompareWithASCIIString(PyDescr_NAME(op), "__setitem__") == 0;
  return assigns && mapping ? mapping->mp_ass_subscript : nullptr;
}

inline PyObject* call_plain(PyObject* op, const Call& call) {
  const objobjargproc assign = call.positional() == 3 ? assignment_slot(op) : nullptr;
  if (!assign || call.keywords || !PyObject_TypeCheck(call.values[0], PyDescr_TYPE(op))) {
    return call.pass_to(op);
  }
  return assign(call.values[0], call.values[1], call.values[2]) < 0 ? nullptr : Py_NewRef(Py_None);
}

inline bool is_sequence(PyObject* value) {
  return PyTuple_CheckExact(value) || PyList_CheckExact(value);
}

inline bool holds_tensors(const Torch& torch, PyObject* value) {
  return is_sequence(value) && PySequence_Fast_GET_SIZE(value) > 0 &&
         torch.is_tensor(PySequence_Fast_GET_ITEM(value, 0));
}

// Calls `visit(tensor)` until it returns false. It must run no Python code.
template <class Visit>
bool all_tensors(const Torch& torch, const Call& call, const Visit& visit) {
  for (Py_ssize_t i = 0; i < call.size(); ++i) {
    PyObject* value = call.values[i];
    const bool many = holds_tensors(torch, value);
    for (Py_ssize_t j = 0; j < (many ? PySequence_Fast_GET_SIZE(value) : 1); ++j) {
      PyObject* item = many ? PySequence_Fast_GET_ITEM(value, j) : value;
      if (torch.is_plain(item) && !visit(item)) return false;
    }
  }
  return true;
}

// One pass over the arguments. It finds the operands that `operands.find` does.
class Operands {
 public:
  Operands(const Torch& torch, const Route& route, const Call& call, const py::str& protocol)
      : torch_(torch) {
    const Py_ssize_t slot = route.lead_position < call.positional() ? route.lead_position
                                                                    : call.find(route.lead_keyword);
    for (Py_ssize_t i = 0, size = call.size(); i < size && usual; ++i) {
      PyObject* value = call.values[i];
      if (torch.is_plain(value)) {
        add_tensor(value, i == slot);
      } else if (is_sequence(value)) {
        if (holds_tensors(torch, value)) add_items(value);
      } else if (torch.is_dtype(value)) {
        names_dtype = true;
        if (value == torch.dtype(kFloat16)) named_halves_ |= bit(kFloat16);
        if (value == torch.dtype(kBFloat16)) named_halves_ |= bit(kBFloat16);
      } else if (PyUnicode_CheckExact(value)) {
        has_text = true;
      } else if (!is_inert(value)) {
        usual = !PyObject_HasAttr(value, protocol.ptr());
      }
    }
  }

  unsigned precisions() const { return lead == kNone ? others : others | bit(lead); }
  // The half dtypes that the result could have.
  unsigned halves() const { return (precisions() & kHalves) | named_halves_; }

  // False for subclasses, sparse tensors, and whatever else only Python knows about.
  bool usual = true;
  Precision lead = kNone;
  unsigned others = 0;
  // That of the first operand.
  int32_t device = -1;
  bool one_device = true, names_dtype = false, has_text = false;

 private:
  static bool is_inert(PyObject* value) {
    return value == Py_None || PyLong_CheckExact(value) || PyBool_Check(value) ||
           PyFloat_CheckExact(value) || PySlice_Check(value);
  }

  void add_tensor(PyObject* tensor, bool leads) {
    const Precision precision = torch_.precision(tensor);
    if (precision >= kCastable) return;
    if (leads) {
      lead = precision;
    } else {
      others |= bit(precision);
    }
    const int32_t its_device = torch_.device(tensor);
    if (device < 0) device = its_device;
    one_device &= its_device == device;
    usual &= its_device >= 0 && torch_.is_strided(tensor);
  }

  void add_items(PyObject* sequence) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(sequence); ++i) {
      PyObject* item = PySequence_Fast_GET_ITEM(sequence, i);
      if (torch_.is_plain(item)) {
        add_tensor(item, false);
      } else if (torch_.is_tensor(item) || holds_tensors(torch_, item)) {
        usual = false;
      }
    }
  }

  const Torch& torch_;
  unsigned named_halves_ = 0;
};

// Whether no number needs fitting for a result of one of `halves`. A wide scalar tensor may.
inline bool numbers_fit(const Torch& torch, const Route& route, const Call& call, unsigned halves) {
  // Whatever fits fp16 fits bf16.
  const Limits limits = (*route.limits)[halves & bit(kFloat16) ? 0 : 1];
  for (Py_ssize_t i = route.first_number; i < call.size(); ++i) {
    PyObject* value = call.values[i];
    double size = 0;
    if (torch.is_plain(value)) {
      const Precision precision = torch.precision(value);
      if ((precision == kFloat32 || precision == kFloat64) && torch.rank(value) <= 0) return false;
    } else if (PyLong_Check(value)) {
      int overflow = 0;
      size = std::fabs(static_cast<double>(PyLong_AsLongLongAndOverflow(value, &overflow)));
      if (overflow) return false;
    } else if (PyFloat_Check(value)) {
      size = std::fabs(PyFloat_AS_DOUBLE(value));
    }
    const bool outside = size < limits.smallest || size > limits.largest;
    if (outside && size != 0 && std::isfinite(size)) return false;
  }
  return true;
}

inline py::object cast_if_castable(const Torch& torch, PyObject* value, Precision target) {
  const Precision precision = torch.is_plain(value) ? torch.precision(value) : kNone;
  if (precision < kCastable && precision != target) return torch.cast(value, target);
  return py::reinterpret_borrow<py::object>(value);
}

inline PyObject* call_cast(const Torch& torch, PyObject* op, const Call& call, Precision target) {
  py::tuple values(call.size());
  for (Py_ssize_t i = 0; i < call.size(); ++i) {
    PyObject* value = call.values[i];
    if (holds_tensors(torch, value)) {
      // A copy, since a cast lets other threads run.
      const py::list items = checked(PySequence_List(value));
      for (size_t j = 0; j < items.size(); ++j) {
        items[j] = cast_if_castable(torch, items[j].ptr(), target);
      }
      values[i] = PyList_CheckExact(value) ? py::object(items) : py::tuple(items);
    } else {
      values[i] = cast_if_castable(torch, value, target);
    }
  }
  const size_t positional = call.positional();
  return Call{PySequence_Fast_ITEMS(values.ptr()), positional, call.keywords}.pass_to(op);
}

// `call` must not have that keyword.
inline PyObject* call_with(PyObject* op, const Call& call, const py::str& keyword,
                           PyObject* value) {
  std::vector<PyObject*> values(call.values, call.values + call.size());
  values.push_back(value);
  py::object keywords = py::make_tuple(keyword);
  if (call.keywords) keywords = checked(PySequence_Concat(call.keywords, keywords.ptr()));
  const size_t positional = call.positional();
  return Call{values.data(), positional, keywords.ptr()}.pass_to(op);
}

}  // namespace amp::casting
