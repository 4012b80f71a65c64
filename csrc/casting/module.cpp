// amp.casting._native: stand-ins whose calls run no Python code of amp's if they can help it.
#include <Python.h>
#include <structmember.h>

#include <cstddef>

#include "router.h"

namespace amp::casting {
namespace {

// Written against Python's C API, since a call through pybind11 takes longer than all of ours.
struct StandIn {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject *dict, *weak_references;
  // The op, and the Python objects that own the router and the route.
  PyObject *op, *owners;
  const Router* router;
  const Route* route;
};

// Runs `work`, which returns a new reference, and turns its exceptions into Python's.
template <class Work>
PyObject* guarded(const Work& work) {
  try {
    return work();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* call(PyObject* object, PyObject* const* values, size_t flags, PyObject* keywords) {
  const auto* self = reinterpret_cast<StandIn*>(object);
  return guarded(
      [&] { return self->router->run(object, self->op, self->route, {values, flags, keywords}); });
}

// StandIn(op, router, route), where the route may be None.
PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
  return guarded([&] {
    const auto [op, router, route] =
        py::handle(args).cast<std::tuple<py::object, const Router&, const Route*>>();
    py::object object = checked(type->tp_alloc(type, 0));
    auto* self = reinterpret_cast<StandIn*>(object.ptr());
    self->vectorcall = call;
    self->op = op.inc_ref().ptr();
    self->owners = py::handle(args).inc_ref().ptr();
    self->router = &router;
    self->route = route;
    return object.release().ptr();
  });
}

int traverse(PyObject* object, visitproc visit, void* arg) {
  const auto* self = reinterpret_cast<StandIn*>(object);
  Py_VISIT(Py_TYPE(object));
  Py_VISIT(self->dict);
  Py_VISIT(self->op);
  Py_VISIT(self->owners);
  return 0;
}

void destroy(PyObject* object) {
  auto* self = reinterpret_cast<StandIn*>(object);
  PyTypeObject* type = Py_TYPE(object);
  PyObject_GC_UnTrack(object);
  if (self->weak_references) PyObject_ClearWeakRefs(object);
  Py_CLEAR(self->dict);
  Py_CLEAR(self->op);
  Py_CLEAR(self->owners);
  type->tp_free(object);
  Py_DECREF(type);
}

PyObject* bind(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

// A subclass of `base`, which has no fields. It cannot be the other way round: before Python 3.12,
// a class that is written in Python does not inherit vectorcall.
py::object subclass(const py::type& base, bool is_method) {
  if (reinterpret_cast<PyTypeObject*>(base.ptr())->tp_basicsize != sizeof(PyObject)) {
    throw py::type_error("the base of a native stand-in must have empty __slots__");
  }
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(StandIn, vectorcall), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(StandIn, dict), READONLY, nullptr},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(StandIn, weak_references), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr}, {}};
  PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                         {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                         {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_members, members},
                         {Py_tp_getset, properties},
                         {is_method ? Py_tp_descr_get : 0, reinterpret_cast<void*>(bind)},
                         {}};
  unsigned flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL;
  if (is_method) flags |= Py_TPFLAGS_METHOD_DESCRIPTOR;  // a call then makes no bound method
  PyType_Spec spec{is_method ? "amp.casting._native.Method" : "amp.casting._native.Function",
                   sizeof(StandIn), 0, flags, slots};
  return checked(PyType_FromSpecWithBases(&spec, base.ptr()));
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using namespace py::literals;

  py::enum_<Action>(module, "Action")
      .value("PYTHON", Action::kPython)
      .value("CALL", Action::kCall)
      .value("TO_FLOAT32", Action::kToFloat32)
      .value("TO_FLOAT16", Action::kToFloat16)
      .value("TO_BFLOAT16", Action::kToBFloat16)
      .value("ADD_DTYPE", Action::kAddDtype);

  py::class_<Table>(module, "Table").def(py::init<const py::function&, const py::tuple&>());

  py::class_<Limits>(module, "Limits").def(py::init<double, double>());

  py::enum_<Concern::Kind>(module, "Kind")
      .value("NOTHING", Concern::kNothing)
      .value("NARROWING", Concern::kNarrowing)
      .value("COLUMN", Concern::kColumn)
      .value("UNIT_SIZE", Concern::kUnitSize)
      .value("OPTION", Concern::kOption)
      .value("GRADIENT", Concern::kGradient);

  py::class_<Concern>(module, "Concern")
      .def(py::init<Concern::Kind, Py_ssize_t, py::str, py::tuple>());

  py::class_<Route>(module, "Route")
      .def(py::init<Table, Py_ssize_t, py::str, std::optional<std::array<Limits, 2>>, Py_ssize_t,
                    bool, py::object, Concern>(),
           "table"_a, "lead_position"_a, "lead_keyword"_a, "limits"_a, "first_number"_a,
           "autocasts"_a, "is_listed"_a, "concern"_a)
      .def_readwrite("table", &Route::table);

  py::class_<Settings>(module, "Settings")
      .def(py::init<bool, bool, int32_t, int32_t, bool, bool, bool, bool, int64_t>(),
           "installed"_a, "automatic"_a, "cpu"_a, "gpu"_a, "lists_on_cpu"_a, "lists_on_gpu"_a,
           "lists_elsewhere"_a, "autocasts"_a, "small_below"_a);

  py::class_<Router>(module, "Router")
      .def(py::init<const py::object&, py::object>())
      .def("configure", &Router::configure);

  module.def("subclass", subclass, "base"_a, "is_method"_a);
}

}  // namespace amp::casting
