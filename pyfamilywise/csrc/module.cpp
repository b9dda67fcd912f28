// The Python bindings. They take raw addresses and do not link against torch, so one build serves
// every torch version. _backends/cpu/operands.py builds the records that are read here.
#include <Python.h>

#include "kernels.h"
#include "record.h"

namespace {

int parse_address(PyObject* object, void* out) {
  void* address = PyLong_AsVoidPtr(object);
  std::memcpy(out, &address, sizeof address);
  return address || !PyErr_Occurred();
}

// None, or (address, dtype, shape, strides) of rank 2 or 3.
int parse_tensor(PyObject* object, void* out) {
  if (object == Py_None) return 1;
  Tensor& tensor = *static_cast<Tensor*>(out);
  PyObject *shape, *strides;
  if (!PyArg_ParseTuple(object, "O&iOO", parse_address, &tensor.base, &tensor.dtype, &shape,
                        &strides))
    return 0;
  auto item = [](PyObject* tuple, int i) { return PyLong_AsLongLong(PyTuple_GetItem(tuple, i)); };
  const int inner = PyTuple_Size(shape) == 2 ? 0 : 2;
  tensor.outer = inner ? item(shape, 0) : 1, tensor.classes = item(shape, 1),
  tensor.inner = item(shape, inner);
  tensor.outer_stride = item(strides, 0), tensor.class_stride = item(strides, 1),
  tensor.inner_stride = item(strides, inner);
  return !PyErr_Occurred();
}

int parse_shortlist(PyObject* object, void* out) {
  Shortlist& s = *static_cast<Shortlist*>(out);
  int wide = 0;
  const int parsed = PyArg_ParseTuple(
      object, "LLpO&O&O&O&i", &s.rows, &s.capacity, &wide, parse_address, &s.values, parse_address,
      &s.classes, parse_address, &s.sizes, parse_address, &s.bounds, &s.threads);
  s.wide = wide;
  return parsed;
}

// Runs a kernel without the GIL. Returns None, or null with MemoryError set.
template <class Kernel>
PyObject* run(Kernel kernel) {
  bool done = true;
  PyThreadState* thread = PyEval_SaveThread();
  try {
    kernel();
  } catch (const std::bad_alloc&) {
    done = false;
  }
  PyEval_RestoreThread(thread);
  return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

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

PyObject* py_sift(PyObject*, PyObject* args) {
  Shortlist list;
  Tensor tile;
  long long first_class;
  const void* bias;
  const float* error;
  double rounding;
  if (!PyArg_ParseTuple(args, "O&O&LO&O&d", parse_shortlist, &list, parse_tensor, &tile,
                        &first_class, parse_address, &bias, parse_address, &error, &rounding))
    return nullptr;
  return run([&] { sift(list, tile, first_class, bias, error, rounding); });
}

PyObject* py_rescore(PyObject*, PyObject* args) {
  Shortlist list;
  Tensor input, weight;
  if (!PyArg_ParseTuple(args, "O&O&O&", parse_shortlist, &list, parse_tensor, &input, parse_tensor,
                        &weight))
    return nullptr;
  return run([&] { rescore(list, input, weight); });
}

PyObject* py_round_centred(PyObject*, PyObject* args) {
  Tensor matrix;
  const float *centre, *probe;
  Bfloat16* rounded;
  float* measures;
  int threads;
  if (!PyArg_ParseTuple(args, "O&O&O&O&O&i", parse_tensor, &matrix, parse_address, &centre,
                        parse_address, &probe, parse_address, &rounded, parse_address, &measures,
                        &threads))
    return nullptr;
  return run([&] { round_centred(matrix, centre, probe, rounded, measures, threads); });
}

PyMethodDef methods[] = {
    {"forward", method<py_forward>, METH_VARARGS, nullptr},
    {"backward", method<py_backward>, METH_VARARGS, nullptr},
    {"sparsemax_backward", method<py_sparsemax_backward>, METH_VARARGS, nullptr},
    {"partition", method<py_search<partition_search>>, METH_VARARGS, nullptr},
    {"heaps", method<py_search<heaps_search>>, METH_VARARGS, nullptr},
    {"sift", py_sift, METH_VARARGS, nullptr},
    {"rescore", py_rescore, METH_VARARGS, nullptr},
    {"round_centred", py_round_centred, METH_VARARGS, nullptr},
    {},
};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "kernels", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC MODULE_INIT() { return PyModule_Create(&definition); }
