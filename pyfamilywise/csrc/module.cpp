// The Python bindings. They take raw addresses and do not link against torch, so one build serves
// every torch version. _backends/cpu/operands.py builds the records that are read here.
#include <Python.h>

#include "kernels.h"
#include "record.h"

extern PyMethodDef linear_methods[];  // linear/bindings.cpp

namespace {

// A problem with its options alone. They seldom change between calls, so the last are kept. The
// GIL guards them, and they are never freed, since Python may be gone by then.
Problem read_options(Record spec) {
  static Record& last_spec = *new Record(Py_None);
  static Problem last;
  if (spec.equals(last_spec)) return last;
  const Record loss = spec["loss"];
  Problem p{};
  p.exponential = loss["exponential"].flag();
  p.uniform = loss["uniform"].flag();
  p.target_aware = loss["target_aware"].flag();
  p.mass = spec["mass"].real();
  p.ignore_index = spec["ignore_index"].integer();
  p.smoothing = spec["smoothing"].real();
  p.wide = spec["wide"].flag();
  std::swap(last_spec, spec);
  return last = p;
}

Problem read_problem(const Record& record) {
  Problem p = read_options(record["spec"]);
  p.logits = record["logits"].tensor();
  p.rows = p.logits.outer * p.logits.inner, p.classes = p.logits.classes;
  p.labels = record["labels"].address<int64_t>();
  p.proportions = record["proportions"].tensor();
  p.weight = record["weight"].address();
  p.state = record["state"].address();
  p.support = record["support"].address<uint32_t>();
  p.capacity =
      std::max<int64_t>(record["width"].integer() - 1, 0);  // A list starts with its length.
  p.threads = record["threads"].integer();
  return p;
}

// (problem, loss, reduced, mean, tolerance) -> (divisor, the first invalid row or -1)
PyObject* py_forward(const Record& arguments) {
  const Problem problem = read_problem(arguments.item(0));
  void* const loss = arguments.item(1).address();
  const bool reduced = arguments.item(2).flag(), mean = arguments.item(3).flag();
  const double tolerance = arguments.item(4).real();
  Totals totals;
  {
    const WithoutGil released;
    totals = forward(problem, reduced ? nullptr : loss, tolerance);
  }
  const double divisor = mean ? totals.weight : 1;
  if (reduced)
    with_compute_type(problem.wide, [&](auto zero) {
      *static_cast<decltype(zero)*>(loss) = totals.loss / divisor;
    });
  return Py_BuildValue("dL", divisor, static_cast<long long>(totals.invalid_row));
}

// (problem, upstream, step, divisor, gradient, zeroed)
PyObject* py_backward(const Record& arguments) {
  const Problem problem = read_problem(arguments.item(0));
  const Upstream upstream{arguments.item(1).address(), arguments.item(2).integer(),
                          arguments.item(3).real()};
  const Tensor gradient = arguments.item(4).tensor();
  const bool zeroed = arguments.item(5).flag();
  {
    const WithoutGil released;
    backward(problem, upstream, gradient, zeroed);
  }
  return Py_NewRef(Py_None);
}

// (problem, upstream, gradient, zeroed)
PyObject* py_sparsemax_backward(const Record& arguments) {
  const Problem problem = read_problem(arguments.item(0));
  const Tensor upstream = arguments.item(1).tensor(), gradient = arguments.item(2).tensor();
  const bool zeroed = arguments.item(3).flag();
  {
    const WithoutGil released;
    sparsemax_backward(problem, upstream, gradient, zeroed);
  }
  return Py_NewRef(Py_None);
}

template <void Search(const Problem&)>
PyObject* py_search(const Record& arguments) {
  const Problem problem = read_problem(arguments.item(0));
  {
    const WithoutGil released;
    Search(problem);
  }
  return Py_NewRef(Py_None);
}

PyMethodDef methods[] = {
    {"forward", method<py_forward>, METH_VARARGS, nullptr},
    {"backward", method<py_backward>, METH_VARARGS, nullptr},
    {"sparsemax_backward", method<py_sparsemax_backward>, METH_VARARGS, nullptr},
    {"partition", method<py_search<partition_search>>, METH_VARARGS, nullptr},
    {"heaps", method<py_search<heaps_search>>, METH_VARARGS, nullptr},
    {},
};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "kernels", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC MODULE_INIT() {
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddFunctions(module, linear_methods) < 0) Py_CLEAR(module);
  return module;
}
