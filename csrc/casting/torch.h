// What the wrappers ask torch, through functions that Python has looked up by name.
//
// Nothing here links libtorch. Asking through Python would take longer than a wrapper may, and
// DLPack takes milliseconds to refuse a meta, sparse or mapped tensor.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <type_traits>
#include <vector>

namespace amp::casting {

namespace py = pybind11;

// The dtypes that amp casts come first, so that they can index a table.
enum Precision : uint8_t { kFloat32, kFloat16, kBFloat16, kFloat64, kNone };
constexpr int kCastable = 3;

constexpr unsigned bit(Precision precision) { return 1u << precision; }
constexpr unsigned kHalves = bit(kFloat16) | bit(kBFloat16);

// The result of a call of Python's C API that returns a new reference.
inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

class Torch {
  template <class T>
  using Getter = int32_t (*)(const void* tensor, T* result);

 public:
  // `api` is a DirectApi of amp/torch_internals/direct.py.
  explicit Torch(const py::object& api)
      : offset_(api.attr("tensor_offset").cast<size_t>()),
        strided_(api.attr("strided").cast<int32_t>()),
        tensor_(api.attr("tensor_type")),
        parameter_(api.attr("parameter_type")),
        dtype_type_(api.attr("dtype_type")),
        worker_(api.attr("worker").cast<std::pair<py::dict, py::str>>()),
        watcher_keys_(api.attr("watcher_keys").cast<std::vector<uint16_t>>()) {
    const py::dict addresses = api.attr("addresses");
    const auto find = [&](auto& function, const char* name) {
      using Function = std::remove_reference_t<decltype(function)>;
      function = reinterpret_cast<Function>(addresses[name].cast<uintptr_t>());
    };
    find(dtype_, "dtype");
    find(device_, "device");
    find(layout_, "layout");
    find(rank_, "rank");
    find(length_, "length");
    find(size_, "size");
    find(has_function_mode, "has_function_mode");
    find(autocast_enabled, "autocast_enabled");
    find(set_autocast_enabled, "set_autocast_enabled");
    find(autocast_dtype_, "autocast_dtype");
    find(autocast_caches, "autocast_caches");
    find(includes_key_, "includes_key");
    for (const Precision precision : {kFloat32, kFloat16, kBFloat16, kFloat64}) {
      const py::tuple entry = api.attr("floats")[py::int_(int{precision})];
      floats_[precision] = {entry[0], entry[1].cast<int32_t>(), entry[2]};
    }
  }

  // ---- tensors: every getter takes one that `is_plain` ----

  bool is_parameter(PyObject* object) const { return has_type(object, parameter_); }
  bool is_plain(PyObject* object) const {
    return has_type(object, tensor_) || is_parameter(object);
  }
  bool is_tensor(PyObject* object) const {
    return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_.ptr()));
  }

  Precision precision(PyObject* tensor) const { return precision_of_code(get(dtype_, tensor)); }
  int32_t device(PyObject* tensor) const { return get(device_, tensor); }
  bool is_strided(PyObject* tensor) const { return get(layout_, tensor) == strided_; }
  int64_t rank(PyObject* tensor) const { return get(rank_, tensor); }
  int64_t size(PyObject* tensor) const { return get(size_, tensor); }

  int64_t length(PyObject* tensor, int64_t dim) const {
    int64_t result = -1;
    length_(reinterpret_cast<const char*>(tensor) + offset_, dim, &result);
    return result;
  }

  bool requires_grad(PyObject* tensor) const {
    return py::getattr(tensor, requires_grad_).ptr() == Py_True;
  }

  py::object cast(PyObject* tensor, Precision target) const {
    return checked(PyObject_CallOneArg(floats_[target].cast.ptr(), tensor));
  }

  // ---- dtypes ----

  bool is_dtype(PyObject* object) const { return has_type(object, dtype_type_); }
  PyObject* dtype(Precision precision) const { return floats_[precision].dtype.ptr(); }

  // ---- this thread ----

  bool (*has_function_mode)();
  bool (*autocast_enabled)(int8_t device);
  void (*set_autocast_enabled)(int8_t device, bool enabled);
  bool (*autocast_caches)();

  Precision autocast_precision(int8_t device) const {
    return precision_of_code(autocast_dtype_(device));
  }

  bool in_loader_worker() const {
    return PyDict_GetItem(worker_.first.ptr(), worker_.second.ptr()) != Py_None;
  }

  // Whether a compiler, a dispatch mode or a transform such as vmap is looking at the ops.
  bool is_watched() const {
    for (const uint16_t key : watcher_keys_) {
      if (includes_key_(key)) return true;
    }
    return false;
  }

 private:
  struct Float {
    py::object dtype;
    int32_t code;
    py::object cast;
  };

  static bool has_type(PyObject* object, const py::object& type) {
    return reinterpret_cast<PyObject*>(Py_TYPE(object)) == type.ptr();
  }

  // -1 if torch cannot say.
  template <class T>
  T get(Getter<T> getter, PyObject* tensor) const {
    T result = -1;
    getter(reinterpret_cast<const char*>(tensor) + offset_, &result);
    return result;
  }

  Precision precision_of_code(int32_t code) const {
    for (const Precision precision : {kFloat32, kFloat16, kBFloat16, kFloat64}) {
      if (floats_[precision].code == code) return precision;
    }
    return kNone;
  }

  size_t offset_;
  int32_t strided_;
  py::object tensor_, parameter_, dtype_type_;
  std::pair<py::dict, py::str> worker_;
  std::vector<uint16_t> watcher_keys_;
  Getter<int32_t> dtype_, device_, layout_;
  Getter<int64_t> rank_, size_;
  int32_t (*length_)(const void* tensor, int64_t dim, int64_t* result);
  py::str requires_grad_ = checked(PyUnicode_InternFromString("requires_grad"));
  int8_t (*autocast_dtype_)(int8_t device);
  bool (*includes_key_)(uint16_t key);
  Float floats_[kNone];
};

// Turns one device's autocast off for as long as it lives, if `hides`.
class WithoutAutocast {
 public:
  WithoutAutocast(const Torch& torch, int32_t device, bool hides)
      : torch_(torch),
        device_(static_cast<int8_t>(device)),
        was_on_(hides && torch.autocast_enabled(device_)) {
    if (was_on_) torch_.set_autocast_enabled(device_, false);
  }
  WithoutAutocast(const WithoutAutocast&) = delete;
  ~WithoutAutocast() {
    if (was_on_) torch_.set_autocast_enabled(device_, true);
  }

 private:
  const Torch& torch_;
  const int8_t device_;
  const bool was_on_;
};

}  // namespace amp::casting
