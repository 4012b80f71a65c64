// Reads a tensor's pointer, dtype and layout without linking libtorch.
//
// torch publishes DLPack's C exchange table on its Tensor class. Asking it takes nanoseconds, so
// every call reads every tensor afresh and no cached pointer can go stale.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>
#include <stdexcept>

#include "../launch.h"

namespace amp {

namespace py = pybind11;

struct Device {
  enum Kind : int32_t { kCpu = 1, kCuda = 2 };
  int32_t kind, index;

  bool operator==(Device other) const {
    return kind == other.kind && (kind == kCpu || index == other.index);
  }
};

// The binary layout of a DLPack 1.x tensor.
struct TensorView {
  enum Code : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4 };

  char* base;
  Device device;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t offset;

  void* data() const { return base + offset; }
  bool is(Code wanted, int width) const { return code == wanted && bits == width && lanes == 1; }

  DType dtype() const {
    if (is(kFloat, 32)) return DType::kFloat32;
    if (is(kFloat, 16)) return DType::kFloat16;
    if (is(kBFloat, 16)) return DType::kBFloat16;
    if (is(kInt, 16)) return DType::kInt16;
    if (is(kUInt, 8)) return DType::kUInt8;
    if (is(kInt, 64)) return DType::kInt64;
    return is(kInt, 32) ? DType::kInt32 : DType::kOther;
  }

  int64_t size() const {
    int64_t product = 1;
    for (int d = 0; d < rank; ++d) product *= shape[d];
    return product;
  }

  bool contiguous() const {
    int64_t span = 1;
    for (int d = rank - 1; d >= 0; span *= shape[d--]) {
      if (shape[d] > 1 && strides[d] != span) return false;
    }
    return true;
  }

  // Whether the elements fill one block of memory, in any order of the dimensions.
  bool dense() const {
    const int64_t elements = size();
    for (int64_t span = 1; span < elements;) {
      int d = 0;
      while (d < rank && (shape[d] == 1 || strides[d] != span)) ++d;
      if (d == rank) return false;
      span *= shape[d];
    }
    return true;
  }

  // Whether equal addresses mean equal indices.
  bool pairs_with(const TensorView& other) const {
    if (rank != other.rank) return false;
    for (int d = 0; d < rank; ++d) {
      if (shape[d] != other.shape[d]) return false;
      if (shape[d] > 1 && strides[d] != other.strides[d]) return false;
    }
    return true;
  }
};

class TensorReader {
 public:
  // `plain_types` are the classes whose memory means what it says: not DTensor, for one.
  // `impl_offset` is where a tensor's Python object points to torch's own, or 0.
  TensorReader(const py::capsule& capsule, py::list plain_types, size_t impl_offset)
      : exchange_(capsule.get_pointer<Exchange>()), plain_types_(std::move(plain_types)),
        impl_offset_(impl_offset) {
    if (exchange_->major != 1 || !exchange_->view_of) {
      throw std::runtime_error("this torch does not offer version 1 of DLPack's C exchange table");
    }
  }

  // False for whatever the kernels cannot address: sparse, meta, a subclass, not a tensor.
  bool read(PyObject* object, TensorView& view) const {
    if (!is_plain(object)) return false;
    if (exchange_->view_of(object, &view) != 0) {
      PyErr_Clear();
      return false;
    }
    return view.size() == 0 || (view.base && (view.rank == 0 || view.strides));
  }

  // Call it for item `at` of a loop over `items`, to have later tensors on their way to the cache.
  // A tensor is a chain of three small objects, and a loop that waits for each is mostly waiting.
  void look_ahead(PyObject* const* items, size_t at, size_t count) const {
    if (at + 9 < count) prefetch(items[at + 9]);
    if (const char* impl = at + 6 < count ? impl_of(items[at + 6]) : nullptr) {
      for (int line = 0; line < 4; ++line) prefetch(impl + 64 * line);
    }
    // Its storage, autograd state and version counter. Asking for a wrong address does no harm.
    if (const char* impl = at + 3 < count ? impl_of(items[at + 3]) : nullptr) {
      const char* words[6];
      std::memcpy(words, impl, sizeof words);
      for (int w = 2; w < 6; ++w) prefetch(words[w]), prefetch(words[w] + 48);
    }
  }

  // A DTensor stands for this rank's part, which it keeps alive. Anything else is itself.
  PyObject* local(PyObject* object) const {
    if (is_plain(object) || strcmp(Py_TYPE(object)->tp_name, "DTensor") != 0) return object;
    static PyObject* const kName = PyUnicode_InternFromString("_local_tensor");
    const auto part = py::reinterpret_steal<py::object>(PyObject_GetAttr(object, kName));
    if (!part) PyErr_Clear();
    return part && part.ref_count() > 1 ? part.ptr() : object;
  }

  // DLPack cannot show a lazy negation. One comes from the imaginary part of a conjugate, which
  // is dense only with a single element.
  bool negated(PyObject* object, const TensorView& view) const {
    return view.size() == 1 && py::handle(object).attr("is_neg")().cast<bool>();
  }

 private:
  struct Exchange {
    uint32_t major, minor;
    const void *older, *allocate, *export_owned, *import_owned;
    int (*view_of)(void* object, TensorView* view);
  };

  static void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
    __builtin_prefetch(address);
#endif
  }

  const char* impl_of(PyObject* object) const {
    const char* impl = nullptr;
    if (impl_offset_ && is_plain(object)) {
      std::memcpy(&impl, reinterpret_cast<const char*>(object) + impl_offset_, sizeof impl);
    }
    return impl;
  }

  bool is_plain(PyObject* object) const {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(plain_types_.ptr()); ++i) {
      if (PyList_GET_ITEM(plain_types_.ptr(), i) == type) return true;
    }
    return false;
  }

  const Exchange* exchange_;
  py::list plain_types_;
  size_t impl_offset_;
};

}  // namespace amp
