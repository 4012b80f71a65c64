#include "../cpu/backend.h"
#include "fp8.h"
#include "plan.h"
#include "rows.h"

namespace amp {
namespace {

const CpuKernel& kernel_of(const std::string& backend, OpId op) {
  for (const CpuBackend* b = cpu_backends(); b->name; ++b) {
    if (backend == b->name) return b->kernels[static_cast<int>(op)];
  }
  throw py::value_error("this CPU cannot run the back end " + backend);
}

void run(const Plan& plan, const std::vector<double>& numbers, const py::dict& tensors,
         const std::string& backend, int threads) {
  const Launch launch = plan.launch(numbers, tensors);
  const CpuKernel& kernel = kernel_of(backend, plan.op);
  const py::gil_scoped_release release;
  run_on_cpu(kernel, launch, plan.rows.data(), plan.rows.size(), std::max(threads, 1));
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.def("backends", [] {
    std::vector<std::string> names;
    for (const CpuBackend* b = cpu_backends(); b->name; ++b) names.push_back(b->name);
    return names;
  });

  bind_plan(module, Device::kCpu, [](OpId op) { return kernel_of("scalar", op).signature; })
      .def("run", run);
  // The usual case in one call. False, with nothing done, unless the plan suffices.
  module.def("launch", [](const TensorReader& reader, const std::string& backend,
                          const py::function& threads, const std::string& name,
                          const py::list& columns, const std::vector<double>& numbers,
                          const py::object& keys, const py::dict& tensors) {
    const OpId op = op_named(name);
    const Plan plan(reader, op, kernel_of(backend, op).signature, {Device::kCpu, 0}, columns, keys);
    if (!plan.suffices(tensors)) return false;
    run(plan, numbers, tensors, backend, threads().cast<int>());
    return true;
  });
  bind_rows(module);
  fp8::bind(module, Device::kCpu, fp8::cast_on_cpu);
}

}  // namespace amp
