#include "../cuda/backend.h"
#include "fp8.h"
#include "plan.h"

namespace amp {
namespace {

int64_t scratch_doubles(const Plan& plan) {
  const int64_t partials = plan.chunks() + static_cast<int64_t>(plan.rows.size());
  return partials * static_cast<int64_t>(sizeof(Partial) / sizeof(double));
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  bind_plan(module, Device::kCuda, cuda_signature)
      .def_property_readonly("scratch_doubles", scratch_doubles)
      .def("run", [](const Plan& plan, const std::vector<double>& numbers, const py::dict& tensors,
                     const py::object& scratch, uintptr_t stream) {
        const Launch launch = plan.launch(numbers, tensors);
        double* space = nullptr;
        if (launch.wants_sums()) plan.bind(space, "scratch", scratch, scratch_doubles(plan), true);
        const py::gil_scoped_release release;
        run_on_cuda(plan.op, launch, plan.rows.data(), plan.rows.size(),
                    reinterpret_cast<Partial*>(space), plan.device.index, stream);
      });
  fp8::bind(module, Device::kCuda, fp8::cast_on_cuda);
}

}  // namespace amp
