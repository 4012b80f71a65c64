// The binding of the cast to fp8, for either module.
#pragma once

#include "../fp8/backend.h"
#include "tensors.h"

namespace amp::fp8 {

// `run(job, device, last)` does the work. `last` is a CPU's threads, or a GPU's stream.
template <class Run>
void bind(py::module_& module, Device::Kind kind, Run run) {
  module.def("cast_fp8", [=](const TensorReader& reader, py::handle x, py::handle plain,
                             py::handle turned, py::handle state, bool e5m2, bool again,
                             uintptr_t last) {
    TensorView in;
    const auto is_block = [&](py::handle tensor, TensorView& view) {
      return reader.read(tensor.ptr(), view) && view.device == in.device && view.contiguous() &&
             reinterpret_cast<uintptr_t>(view.data()) % 16 == 0;
    };
    if (!is_block(x, in) || in.device.kind != kind || in.rank == 0 || in.size() == 0 ||
        in.shape[in.rank - 1] % kMultiple || in.dtype() > DType::kBFloat16) {
      throw py::value_error("cast_fp8 needs aligned, contiguous rows of a multiple of 16 floats");
    }
    const auto output = [&](py::handle tensor, int64_t bytes) {
      TensorView view;
      if (!is_block(tensor, view) || view.size() * view.bits != 8 * bytes) {
        throw py::value_error("an output of cast_fp8 does not fit its input");
      }
      return static_cast<uint8_t*>(view.data());
    };
    const int64_t cols = in.shape[in.rank - 1];
    Job job{in.data(), nullptr, nullptr, nullptr, in.size() / cols, cols, in.dtype(), e5m2, again};
    job.state = reinterpret_cast<State*>(output(state, sizeof(State)));
    if (!plain.is_none()) job.plain = output(plain, in.size());
    if (!turned.is_none()) job.turned = output(turned, cols * job.padded_rows());
    const py::gil_scoped_release release;
    run(job, in.device.index, last);
  });
}

}  // namespace amp::fp8
