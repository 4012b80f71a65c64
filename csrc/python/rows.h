// The loops over an optimizer's parameters. amp/kernels/rows.py says what each does, and has the
// same ones in Python.
//
// They read Python's objects afresh in every call, and trust no pointer from an earlier one.
#pragma once

#include <pybind11/stl.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "tensors.h"

namespace amp {

// An attribute, by a name that is looked up once.
class Attribute {
 public:
  explicit Attribute(const char* name) : name_(PyUnicode_InternFromString(name)) {}

  py::object of(py::handle owner) const {
    PyObject* value = PyObject_GetAttr(owner.ptr(), name_);
    if (!value) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(value);
  }
  bool holds_for(py::handle owner) const { return of(owner).ptr() == Py_True; }
  void set(py::handle owner, py::handle value) const {
    if (PyObject_SetAttr(owner.ptr(), name_, value.ptr()) != 0) throw py::error_already_set();
  }

 private:
  PyObject* name_;  // never released: the interpreter may be gone by then
};

struct Attributes {
  Attribute grad{"grad"}, requires_grad{"requires_grad"}, version{"_version"}, type{"__class__"};
  Attribute is_sparse{"is_sparse"}, parameters{"_parameters"}, modules{"_modules"};
  // Those of a Master.
  Attribute weight{"weight"}, param{"param"}, stored{"stored"}, loan{"loan"};
  Attribute weight_seen{"weight_seen"}, stored_seen{"stored_seen"};
  Attribute grad_seen{"grad_seen"}, grad_scaled{"grad_scaled"};
};

inline const Attributes& attributes() {
  static const Attributes names;
  return names;
}

// A `with` block.
class Within {
 public:
  explicit Within(const py::object& make) : context_(make()) { context_.attr("__enter__")(); }
  ~Within() {
    const py::error_scope keep_error;
    Py_XDECREF(PyObject_CallMethod(context_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  }

 private:
  py::object context_;
};

using Indices = std::vector<size_t>;

class Rows {
 public:
  // `unwatched` makes a context in which amp's own tensor classes do not notice being read.
  Rows(const TensorReader& reader, py::object unwatched, const py::list& weights,
       const py::list& params, const py::list& masters, size_t mastered)
      : reader_(reader), unwatched_(std::move(unwatched)), weights_(weights), params_(params),
        masters_(masters), mastered_(mastered) {
    if (params_.size() != weights_.size() || mastered > std::min(masters_.size(), params_.size())) {
      throw py::value_error("the columns of a table differ in length");
    }
    for (size_t r = 0; r < weights_.size(); ++r) {
      places_.push_back(place_of(weight(r)));
      row_of_[param(r).ptr()] = r;
    }
  }

  void expect(const py::list& groups, const py::list& frozen) {
    for (const py::handle params : groups) groups_.emplace_back(params.cast<py::list>());
    frozen_ = frozen;
  }

  bool is_current(const py::object& param_groups) const {
    size_t g = 0;
    for (const py::handle group : param_groups) {
      if (g == groups_.size() || !holds_same(group["params"], groups_[g++])) return false;
    }
    for (const py::handle weight : frozen_) {
      if (at_.requires_grad.holds_for(weight)) return false;
    }
    return g == groups_.size() && !moved();
  }

  bool moved() const {
    for (size_t r = 0; r < places_.size(); ++r) {
      if (place_of(weight(r)) != places_[r]) return true;
    }
    return false;
  }

  py::tuple gradients() const {
    const Within within(unwatched_);
    const py::list grads = column(at_.grad, weights_, weights_.size());
    Indices absent, odd;
    for (size_t r = 0; r < weights_.size(); ++r) {
      const py::handle grad = item(grads, r);
      if (grad.is_none()) {
        absent.push_back(r);
      } else if (at_.is_sparse.holds_for(grad) || at_.requires_grad.holds_for(grad) ||
                 (r < mastered_ && !at_.requires_grad.holds_for(param(r)))) {
        odd.push_back(r);
      }
    }
    return py::make_tuple(grads, absent, odd);
  }

  void clear(size_t stop) const {
    const Within within(unwatched_);
    for (size_t r = 0; r < std::min(stop, weights_.size()); ++r) {
      at_.grad.set(weight(r), py::none());
    }
  }

  void mark_read(py::handle plain, py::handle watched, bool scaled) const {
    const Within within(unwatched_);
    for (size_t r = 0; r < mastered_; ++r) {
      const py::object grad = at_.grad.of(weight(r));
      if (grad.is_none()) {
        at_.grad_seen.set(master(r), py::none());
        continue;
      }
      at_.grad_seen.set(master(r), at_.version.of(grad));
      at_.grad_scaled.set(master(r), scaled ? Py_True : Py_False);
      if (py::type::handle_of(grad).is(plain)) at_.type.set(grad, watched);
    }
  }

  std::pair<Indices, Indices> touched(py::handle watched) const {
    const Within within(unwatched_);
    Indices cleared, changed;
    for (size_t r = 0; r < mastered_; ++r) {
      const py::object grad = at_.grad.of(weight(r)), seen = at_.grad_seen.of(master(r));
      if (grad.is_none()) {
        if (!seen.is_none()) cleared.push_back(r);
      } else if (!py::type::handle_of(grad).is(watched) || !at_.version.of(grad).equal(seen)) {
        changed.push_back(r);
      }
    }
    return {cleared, changed};
  }

  py::list written() const {
    py::list found;
    const py::list stored = column(at_.stored, masters_, mastered_);
    for (size_t r = 0; r < mastered_; ++r) {
      const py::object version = at_.version.of(item(stored, r));
      if (!version.equal(at_.stored_seen.of(master(r))) || !at_.loan.of(master(r)).is_none()) {
        found.append(master(r));
      }
    }
    return found;
  }

  py::list outdated() const {
    py::list found;
    for (size_t r = 0; r < mastered_; ++r) {
      const py::object version = at_.version.of(weight(r));
      if (!version.equal(at_.weight_seen.of(master(r)))) found.append(master(r));
    }
    return found;
  }

  void mark_updated() const {
    const py::list weights = column(at_.weight, masters_, masters_.size());
    for (size_t m = 0; m < masters_.size(); ++m) {
      at_.weight_seen.set(master(m), at_.version.of(item(weights, m)));
    }
  }

  // Walks the dict, since a tensor's hash is a call into Python.
  py::list states(const py::dict& by_param) const {
    std::vector<py::handle> found(params_.size(), Py_None);
    size_t next = 0;
    for (const auto& [key, state] : by_param) {
      if (next >= found.size() || key.ptr() != PyTuple_GET_ITEM(params_.ptr(), next)) {
        const auto place = row_of_.find(key.ptr());
        if (place == row_of_.end()) continue;
        next = place->second;
      }
      found[next++] = state;
    }
    return py::cast(found);
  }

  // For the garbage collector: a hook on a weight may lead back to the owner of these rows.
  int traverse(visitproc visit, void* arg) const {
    for (const py::tuple* held : {&weights_, &params_, &masters_, &frozen_}) Py_VISIT(held->ptr());
    for (const py::tuple& group : groups_) Py_VISIT(group.ptr());
    return 0;
  }

 private:
  py::handle item(py::handle sequence, size_t r) const {
    PyObject** items = PySequence_Fast_ITEMS(sequence.ptr());
    reader_.look_ahead(items, r, PySequence_Fast_GET_SIZE(sequence.ptr()));
    return items[r];
  }
  py::handle weight(size_t r) const { return item(weights_, r); }
  py::handle param(size_t r) const { return item(params_, r); }
  py::handle master(size_t r) const { return item(masters_, r); }

  // An attribute of the first so many of `owners`. A loop over the list can then look ahead.
  py::list column(const Attribute& attribute, const py::tuple& owners, size_t count) const {
    py::list values(count);
    for (size_t r = 0; r < count; ++r) {
      PyList_SET_ITEM(values.ptr(), r, attribute.of(item(owners, r)).release().ptr());
    }
    return values;
  }

  static bool holds_same(const py::object& given, const py::tuple& known) {
    const py::list params = given;
    const size_t count = known.size();
    PyObject** items = PySequence_Fast_ITEMS(params.ptr());
    return params.size() == count &&
           std::equal(items, items + count, PySequence_Fast_ITEMS(known.ptr()));
  }

  // An address alone may come back after a conversion, so the dtype, shape and strides count too.
  uint64_t place_of(py::handle tensor) const {
    TensorView view;
    PyObject* part = reader_.local(tensor.ptr());
    if (!reader_.read(part, view)) return py::handle(part).attr("data_ptr")().cast<uint64_t>();
    uint64_t place = reinterpret_cast<uintptr_t>(view.data()) * 31 + view.code * 256 + view.bits;
    for (int d = 0; d < view.rank && view.strides; ++d) {
      place = (place * 0x9e3779b97f4a7c15u + view.shape[d]) * 0x9e3779b97f4a7c15u + view.strides[d];
    }
    return place;
  }

  const Attributes& at_ = attributes();
  const TensorReader& reader_;
  py::object unwatched_;
  py::tuple weights_, params_, masters_;
  size_t mastered_;
  std::vector<py::tuple> groups_;
  py::tuple frozen_;
  std::vector<uint64_t> places_;
  std::unordered_map<PyObject*, size_t> row_of_;
};

inline Indices overlapping(const TensorReader& reader, const py::list& tensors) {
  struct Span {
    uintptr_t begin, end;
    size_t index;
  };
  std::vector<Span> spans;
  TensorView view;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const py::handle tensor = PyList_GET_ITEM(tensors.ptr(), i);
    // Asked first, since torch takes milliseconds to refuse a view.
    if (tensor.is_none() || attributes().is_sparse.holds_for(tensor)) continue;
    if (!reader.read(reader.local(tensor.ptr()), view) || !view.size()) continue;
    const auto begin = reinterpret_cast<uintptr_t>(view.data());
    spans.push_back({begin, begin + view.size() * (view.bits / 8), i});
  }
  std::sort(spans.begin(), spans.end(), [](const Span& a, const Span& b) {
    return std::tie(a.begin, a.end, a.index) < std::tie(b.begin, b.end, b.index);
  });
  Indices found;
  uintptr_t end = 0;
  for (const Span& span : spans) {
    if (span.begin < end) found.push_back(span.index);
    else end = span.end;
  }
  return found;
}

// Calls `use` on each value of a module's dict. TorchScript's modules have other mappings.
template <class Use>
void for_each_value(const py::object& mapping, const Use& use) {
  if (PyDict_Check(mapping.ptr())) {
    for (const auto& entry : py::reinterpret_borrow<py::dict>(mapping)) use(entry.second);
  } else {
    for (const py::handle value : mapping.attr("values")()) use(value);
  }
}

inline py::bytes trainable(const py::list& models) {
  const Attributes& at = attributes();
  std::vector<PyObject*> found;
  std::vector<py::object> modules;
  std::unordered_set<PyObject*> seen;
  const auto visit = [&](py::handle module) {
    if (module.is_none() || !seen.insert(module.ptr()).second) return;
    modules.push_back(py::reinterpret_borrow<py::object>(module));
  };
  for (const py::handle model : models) visit(model);
  for (size_t m = 0; m < modules.size(); ++m) {
    const py::object module = modules[m];
    for_each_value(at.parameters.of(module), [&](py::handle param) {
      if (!param.is_none() && at.requires_grad.holds_for(param)) found.push_back(param.ptr());
    });
    for_each_value(at.modules.of(module), visit);
  }
  return {reinterpret_cast<const char*>(found.data()), found.size() * sizeof(PyObject*)};
}

inline void make_collectable(PyHeapTypeObject* heap) {
  heap->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  heap->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    auto* instance = reinterpret_cast<py::detail::instance*>(self);
    if (!instance->simple_layout || !instance->simple_holder_constructed) return 0;
    return static_cast<const Rows*>(instance->simple_value_holder[0])->traverse(visit, arg);
  };
}

inline void bind_rows(py::module_& module) {
  module.def("overlapping", overlapping);
  module.def("trainable", trainable);
  py::class_<Rows>(module, "Rows", py::module_local(), py::custom_type_setup(make_collectable))
      .def(py::init<const TensorReader&, py::object, const py::list&, const py::list&,
                    const py::list&, size_t>(),
           py::keep_alive<1, 2>())
      .def("expect", &Rows::expect)
      .def("is_current", &Rows::is_current)
      .def("moved", &Rows::moved)
      .def("gradients", &Rows::gradients)
      .def("clear", &Rows::clear)
      .def("mark_read", &Rows::mark_read)
      .def("touched", &Rows::touched)
      .def("written", &Rows::written)
      .def("outdated", &Rows::outdated)
      .def("mark_updated", &Rows::mark_updated)
      .def("states", &Rows::states);
}

}  // namespace amp
