// Turns Python's lists into rows. Building a plan changes nothing, so the caller can still refuse.
#pragma once

#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "overlap.h"
#include "tensors.h"

namespace amp {

inline OpId op_named(const std::string& name) {
#define AMP_MATCH(op, Op) \
  if (name == #op) return OpId::op;
  AMP_FOR_EACH_OP(AMP_MATCH)
#undef AMP_MATCH
  throw py::value_error("no kernel is called " + name);
}

class Plan {
 public:
  OpId op;
  Device device;
  std::vector<Row> rows;
  std::vector<size_t> refused;  // rows left to the torch reference, or to another device
  std::optional<Overlap> overlap;

  // A column is a list with a tensor or None for each row, or None as a whole. A row that has
  // None in the first column is left out.
  Plan(const TensorReader& reader, OpId op, Signature signature, Device device,
       const py::list& columns, const py::object& keys)
      : op(op), device(device), reader_(reader), signature_(signature) {
    if (columns.size() != static_cast<size_t>(signature.columns)) {
      throw py::value_error("wrong number of tensor lists");
    }
    const size_t count = count_ = py::len(columns[0]);
    // The tuples keep the tensors alive while the GIL is released.
    for (const py::handle column : columns) {
      columns_.push_back(column.is_none() ? py::tuple() : py::tuple(column.cast<py::object>()));
      if (!column.is_none() && columns_.back().size() != count) {
        throw py::value_error("tensor lists differ in length");
      }
    }
    rows.reserve(count);
    for (size_t r = 0; r < count; ++r) {
      for (const py::tuple& column : columns_) {
        reader.look_ahead(PySequence_Fast_ITEMS(column.ptr()), r, column.size());
      }
      if (PyTuple_GET_ITEM(columns_[0].ptr(), r) == Py_None) continue;
      Row row{};
      row.index = static_cast<uint32_t>(r);
      row.key = keys.is_none() ? row.index : static_cast<uint32_t>(keys[py::int_(r)].cast<int64_t>());
      if (fill(row)) {
        rows.push_back(row);
      } else {
        refused.push_back(r);
      }
    }
    overlap = find_overlap(signature, rows);
  }

  // Whether running it with these shared tensors is all that there is to do.
  bool suffices(const py::dict& tensors) const {
    TensorView view;
    for (const auto& [key, tensor] : tensors) {
      if (!tensor.is_none() && !(reader_.read(tensor.ptr(), view) && view.device == device)) {
        return false;
      }
    }
    return refused.empty() && !overlap;
  }

  int64_t chunks() const {
    int64_t total = 0;
    for (const Row& row : rows) total += row.chunks();
    return total;
  }

  Launch launch(const std::vector<double>& numbers, const py::dict& tensors) const {
    if (numbers.size() > kMaxNumbers) throw py::value_error("too many numbers");
    Launch launch{};
    std::copy(numbers.begin(), numbers.end(), launch.numbers);
    const auto n = static_cast<int64_t>(count_);
    for (const auto& [key, tensor] : tensors) {
      if (tensor.is_none()) continue;
      const auto name = key.cast<std::string>();
      if (name == "scale") bind(launch.scale, name, tensor, 1);
      else if (name == "skip") bind(launch.skip, name, tensor, 1);
      else if (name == "sum_sq") bind(launch.sum_sq, name, tensor, 1);
      else if (name == "norms") bind(launch.norms, name, tensor, keys_used(), true);
      else if (name == "lr") bind(launch.lr, name, tensor, 1);
      else if (name == "rounding") bind(launch.rounding, name, tensor, 2);
      else if (name == "state_rounding") bind(launch.state_rounding, name, tensor, 2);
      else if (name == "stats") bind(launch.stats, name, tensor, 2 * n);
      else if (name == "sums") bind(launch.sums, name, tensor, 2 * n);
      else if (name == "total") bind(launch.total, name, tensor, 1);
      else if (name == "found_inf") bind(launch.found_inf, name, tensor, 1);
      else if (name == "histogram") bind(launch.histogram, name, tensor, kHistogramBins * n);
      else throw py::value_error("no kernel takes a tensor called " + name);
    }
    if (launch.norms && launch.wants_sums()) throw py::value_error("`norms` gives no sums");
    return launch;
  }

  int64_t keys_used() const {
    int64_t count = 0;
    for (const Row& row : rows) count = std::max(count, int64_t{row.key} + 1);
    return count;
  }

  template <class T>
  void bind(T*& pointer, const std::string& name, py::handle tensor, int64_t size,
            bool or_more = false) const {
    constexpr bool kFloating = std::is_floating_point_v<T>;
    TensorView view;
    if (!reader_.read(tensor.ptr(), view) || !(view.device == device) || !view.contiguous() ||
        !view.is(kFloating ? TensorView::kFloat : TensorView::kInt, 8 * sizeof(T)) ||
        (or_more ? view.size() < size : view.size() != size)) {
      throw py::value_error("`" + name + "` must be a contiguous " + (kFloating ? "float" : "int") +
                            std::to_string(8 * sizeof(T)) + " tensor of " + std::to_string(size) +
                            " element(s), on the device of the tensor lists");
    }
    pointer = static_cast<T*>(view.data());
  }

 private:
  bool fill(Row& row) const {
    TensorView first{}, view;
    for (int c = 0; c < signature_.columns; ++c) {
      PyObject* tensor =
          columns_[c].empty() ? Py_None : PyTuple_GET_ITEM(columns_[c].ptr(), row.index);
      if (tensor == Py_None) {
        if (signature_.required >> c & 1) return false;
        continue;
      }
      tensor = reader_.local(tensor);
      const bool is_slice = PyTuple_Check(tensor);
      if (!(is_slice ? read_slice(tensor, view) : reader_.read(tensor, view))) return false;
      if (!(view.device == device)) return false;
      row.data[c] = view.data();
      row.dtype[c] = view.dtype();
      if (!accepts(row, c)) return false;
      if (c >= signature_.dense) {
        if (view.size() != signature_.size_of(c, row) || !view.contiguous()) return false;
        continue;
      }
      if (c == 0) first = view, row.size = view.size();
      if (!(c == 0 ? view.dense() : view.pairs_with(first))) return false;
      if (!is_slice && reader_.negated(tensor, view)) return false;
    }
    return true;
  }

  // A `Slice` of amp/kernels/arena.py: (blocks, which, offset, the tensor that it is shaped like).
  bool read_slice(PyObject* slice, TensorView& view) const {
    if (PyTuple_GET_SIZE(slice) != 4) return false;
    const auto item = [&](int i) { return PyTuple_GET_ITEM(slice, i); };
    PyObject* memory = PyList_GetItem(item(0), PyLong_AsSsize_t(item(1)));
    const int64_t offset = PyLong_AsLongLong(item(2));
    if (PyErr_Occurred()) throw py::error_already_set();
    TensorView block;
    if (!reader_.read(memory, block) || !reader_.read(item(3), view) || !view.dense()) return false;
    const int64_t end = offset + view.size() * (view.bits / 8);
    if (offset < 0 || end > block.size() * (block.bits / 8) || !block.contiguous()) return false;
    view.base = static_cast<char*>(block.data()), view.offset = offset, view.device = block.device;
    return true;
  }

  bool accepts(const Row& row, int column) const {
    const DType dtype = row.dtype[column];
    if (signature_.holds_codes(column) || signature_.holds_scales(column)) {
      return dtype == DType::kUInt8;
    }
    const bool integer = signature_.integers >> column & 1;
    if (column >= signature_.dense) return dtype == (integer ? signature_.integer : DType::kFloat32);
    // A remainder follows its bf16 weight.
    if (dtype == DType::kInt16) return integer && row.dtype[column - 1] == DType::kBFloat16;
    return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
  }

  const TensorReader& reader_;
  Signature signature_;
  size_t count_;
  std::vector<py::tuple> columns_;
};

// The classes that both extension modules offer. The caller adds Plan.run.
inline py::class_<Plan> bind_plan(py::module_& module, Device::Kind kind,
                                  Signature (*signature_of)(OpId)) {
  py::class_<TensorReader>(module, "TensorReader", py::module_local())
      .def(py::init<const py::capsule&, py::list, size_t>());
  return py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init([=](const TensorReader& reader, const std::string& name, int device,
                        const py::list& columns, const py::object& keys) {
             const OpId op = op_named(name);
             return Plan(reader, op, signature_of(op), {kind, device}, columns, keys);
           }),
           py::keep_alive<1, 2>())
      .def("suffices", &Plan::suffices)
      .def_readonly("refused", &Plan::refused)
      .def_readonly("overlap", &Plan::overlap);
}

}  // namespace amp
