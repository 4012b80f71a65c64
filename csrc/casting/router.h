// Serves the common calls of a wrapped op. Any other it leaves to Python, which serves them all.
#pragma once

#include "concern.h"

namespace amp::casting {

// The part of amp's settings that is in no table.
struct Settings {
  bool installed = false;
  // Whether to look out for the calls of a model at opt_level="auto", as auto.py does.
  bool automatic = false;
  // torch's codes for these device types.
  int32_t cpu = 0, gpu = 0;
  // Which device types the O1 lists cover.
  bool lists_on_cpu = false, lists_on_gpu = false, lists_elsewhere = false;
  // Whether torch has, on all of those, the autocast kernels that routes speak of.
  bool autocasts = false;
  // Operands with fewer elements are small.
  int64_t small_below = 0;
};

class Router {
 public:
  // `thread` is the thread-local object of flags.py.
  Router(const py::object& api, py::object thread) : torch_(api), thread_(std::move(thread)) {}

  // The calling thread becomes the home of flags.py, where a flag that is off means off.
  void configure(const Settings& settings) {
    settings_ = settings;
    home_ = PyThreadState_GetID(PyThreadState_Get());
  }

  // `route` may be null.
  PyObject* run(PyObject* stand_in, PyObject* op, const Route* route, const Call& call) const {
    if (!settings_.installed) return call.pass_to(op);
    const Action action = route && !torch_.has_function_mode() ? decide(*route, call) : kPython;
    if (action == kPython) return call.pass_to(py::getattr(stand_in, in_python_).ptr());
    const bool inside = inside_auto();
    const WithoutAutocast on_cpu(torch_, settings_.cpu, inside);
    const WithoutAutocast on_gpu(torch_, settings_.gpu, inside);
    switch (action) {
      case Action::kCall:
        return call_plain(op, call);
      case Action::kAddDtype:
        return call_with(op, call, dtype_, torch_.dtype(kFloat32));
      default:
        return call_cast(torch_, op, call, target_of(action));
    }
  }

 private:
  static constexpr Action kPython = Action::kPython, kCall = Action::kCall;

  static Precision target_of(Action action) {
    if (action == Action::kToFloat32) return kFloat32;
    return action == Action::kToFloat16 ? kFloat16 : kBFloat16;
  }

  static py::str name(const char* text) { return checked(PyUnicode_InternFromString(text)); }

  Action decide(const Route& route, const Call& call) const {
    const Operands operands(torch_, route, call, torch_function_);
    if (!operands.usual) return kPython;
    const unsigned halves = operands.halves();
    if (halves && route.limits && !numbers_fit(torch_, route, call, halves)) return kPython;
    if (!operands.precisions()) return kCall;
    const bool inside = inside_auto();
    if (inside && operands.device != settings_.cpu && operands.device != settings_.gpu) {
      return kPython;
    }
    if (const Py_ssize_t out = call.find(out_); out >= 0 && call.values[out] != Py_None) {
      return halves ? kPython : kCall;
    }

    const bool on_cpu = operands.device == settings_.cpu;
    Case found{on_cpu ? Case::kOnCpu : Case::kElsewhere, kNone, operands.lead, operands.others};
    const int32_t device = operands.device;
    if (const auto half = inside ? auto_precision(device) : list_precision(device)) {
      if (*half != kNone && meets_condition(route, call)) found.half = *half;
    } else if (depends_on_lists(route.table, found)) {
      return kPython;
    }
    if (on_cpu && route.table[found] == kPython && is_small(call)) found.place = Case::kSmallOnCpu;

    const bool narrows = bit(found.half) & kHalves && operands.precisions() & bit(kFloat32);
    if (Concerns(torch_, route.concern, call).any(narrows, halves)) return kPython;

    const Action action = route.table[found];
    if (action == kCall || action == kPython) return action;
    if (action == Action::kAddDtype) {
      if (operands.names_dtype) return kCall;
      // A dtype of None, by keyword or in third place, cannot be given again.
      const bool third_is_none = call.positional() > 2 && call.values[2] == Py_None;
      return third_is_none || call.find(dtype_) >= 0 ? kPython : action;
    }
    const Precision target = target_of(action);
    if (operands.names_dtype || reuses_weight(call, target)) return kPython;
    const bool may_leave = !inside && target == found.half && route.autocasts;
    return may_leave && torch_may_cast(operands) ? kCall : action;
  }

  bool is_small(const Call& call) const {
    if (torch_.is_watched()) return false;  // A size may be a symbol.
    return all_tensors(torch_, call, [&](PyObject* tensor) {
      if (torch_.precision(tensor) >= kCastable) return true;
      const int64_t size = torch_.size(tensor);
      return size >= 0 && size < settings_.small_below;
    });
  }

  // ---- "auto", as in auto.py ----

  bool inside_auto() const { return settings_.automatic && !torch_.autocast_caches(); }

  std::optional<Precision> auto_precision(int32_t code) const {
    const auto device = static_cast<int8_t>(code);
    const Precision half = torch_.autocast_precision(device);
    return torch_.autocast_enabled(device) && bit(half) & kHalves ? half : kFloat32;
  }

  // ---- whether the O1 lists apply, as in flags.list_dtype ----

  bool may_be_listed(int32_t device) const {
    if (device == settings_.cpu) return settings_.lists_on_cpu;
    return device == settings_.gpu ? settings_.lists_on_gpu : settings_.lists_elsewhere;
  }

  // Entries that all say Python may still differ for small operands.
  static bool depends_on_lists(const Table& table, const Case& off) {
    return table[off] == kPython ||
           table[off] != table[{off.place, kFloat16, off.lead, off.others}] ||
           table[off] != table[{off.place, kBFloat16, off.lead, off.others}];
  }

  // kNone if they do not, and nothing if only Python can tell.
  std::optional<Precision> list_precision(int32_t code) const {
    if (!may_be_listed(code)) return kNone;
    if (code != settings_.cpu && code != settings_.gpu) return std::nullopt;
    const auto device = static_cast<int8_t>(code);
    if (torch_.autocast_enabled(device)) {
      const Precision half = torch_.autocast_precision(device);
      if (bit(half) & kHalves && !torch_.in_loader_worker()) return half;
    } else if (PyThreadState_GetID(PyThreadState_Get()) == home_ || innermost_scope()) {
      return kNone;
    }
    return std::nullopt;
  }

  static bool meets_condition(const Route& route, const Call& call) {
    if (route.is_listed.is_none() || call.positional() == 0) return true;
    return checked(PyObject_CallOneArg(route.is_listed.ptr(), call.values[0])).ptr() == Py_True;
  }

  py::object innermost_scope() const {
    const py::list scopes = py::getattr(thread_, scopes_);
    return scopes.empty() ? py::object() : scopes[scopes.size() - 1];
  }

  // ---- casts ----

  // Notes the weights that are about to be cast. One that was before needs Python's cache.
  bool reuses_weight(const Call& call, Precision target) const {
    const py::object scope = innermost_scope();
    if (!scope) return false;
    const py::object weights = py::getattr(scope, weights_);
    if (weights.is_none()) return false;
    py::set seen = py::getattr(weights, seen_);
    return !all_tensors(torch_, call, [&](PyObject* tensor) {
      const Precision precision = torch_.is_parameter(tensor) ? torch_.precision(tensor) : kNone;
      if (precision >= kCastable || precision == target) return true;
      const size_t before = seen.size();
      if (!seen.add(checked(PyLong_FromVoidPtr(tensor)))) throw py::error_already_set();
      return seen.size() > before;
    });
  }

  // Whether torch's autocast kernel, which is quicker, would make the very casts that we do.
  bool torch_may_cast(const Operands& operands) const {
    return settings_.autocasts && operands.one_device &&
           !operands.has_text &&         // a GPU has no such kernel for padding="same"
           !torch_.autocast_caches() &&  // a cached cast goes stale, and adds gradients in half
           !torch_.is_watched();         // vmap goes around the kernel, and export above it
  }

  const Torch torch_;
  const py::object thread_;
  const py::str dtype_ = name("dtype"), in_python_ = name("in_python"), out_ = name("out"),
                scopes_ = name("scopes"), seen_ = name("seen"), weights_ = name("weights"),
                torch_function_ = name("__torch_function__");
  Settings settings_;
  uint64_t home_ = 0;
};

}  // namespace amp::casting
