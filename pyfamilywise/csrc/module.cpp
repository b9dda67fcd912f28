// The Python bindings. They take raw addresses and do not link against torch, so one build serves
// every torch version. operands.py builds the tuples that are parsed here.
#include <Python.h>

#include "kernels.h"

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

int parse_problem(PyObject* object, void* out) {
  Problem& p = *static_cast<Problem*>(out);
  int wide = 0;
  const int parsed = PyArg_ParseTuple(
      object, "iO&O&O&O&LdpO&O&Li", &p.kind, parse_tensor, &p.logits, parse_address, &p.labels,
      parse_tensor, &p.proportions, parse_address, &p.weight, &p.ignore_index, &p.smoothing, &wide,
      parse_address, &p.state, parse_address, &p.support, &p.capacity, &p.threads);
  p.wide = wide, p.rows = p.logits.outer * p.logits.inner, p.classes = p.logits.classes;
  p.capacity = std::max<int64_t>(p.capacity - 1, 0);  // A list starts with its length.
  return parsed;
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

// `reduction` is 0 for a loss per row, 1 for the mean and 2 for the sum.
PyObject* py_forward(PyObject*, PyObject* args) {
  Problem problem;
  void* loss;
  int reduction;
  double tolerance;
  if (!PyArg_ParseTuple(args, "O&O&id", parse_problem, &problem, parse_address, &loss, &reduction,
                        &tolerance))
    return nullptr;
  double divisor = 1;
  long long invalid_row = -1;
  PyObject* none = run([&] {
    const Totals totals = forward(problem, reduction ? nullptr : loss, tolerance);
    divisor = reduction == 1 ? totals.weight : 1, invalid_row = totals.invalid_row;
    if (reduction)
      with_compute_type(problem.wide, [&](auto zero) {
        *static_cast<decltype(zero)*>(loss) = totals.loss / divisor;
      });
  });
  Py_XDECREF(none);
  return none ? Py_BuildValue("dL", divisor, invalid_row) : nullptr;
}

PyObject* py_backward(PyObject*, PyObject* args) {
  Problem problem;
  Upstream upstream;
  Tensor gradient;
  int zeroed;
  if (!PyArg_ParseTuple(args, "O&O&LdO&p", parse_problem, &problem, parse_address, &upstream.values,
                        &upstream.step, &upstream.divisor, parse_tensor, &gradient, &zeroed))
    return nullptr;
  return run([&] { backward(problem, upstream, gradient, zeroed); });
}

PyObject* py_sparsemax_backward(PyObject*, PyObject* args) {
  Problem problem;
  Tensor upstream, gradient;
  int zeroed;
  if (!PyArg_ParseTuple(args, "O&O&O&p", parse_problem, &problem, parse_tensor, &upstream,
                        parse_tensor, &gradient, &zeroed))
    return nullptr;
  return run([&] { sparsemax_backward(problem, upstream, gradient, zeroed); });
}

template <void Search(const Problem&)>
PyObject* py_search(PyObject*, PyObject* args) {
  Problem problem;
  if (!PyArg_ParseTuple(args, "O&", parse_problem, &problem)) return nullptr;
  return run([&] { Search(problem); });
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
    {"forward", py_forward, METH_VARARGS, nullptr},
    {"backward", py_backward, METH_VARARGS, nullptr},
    {"sparsemax_backward", py_sparsemax_backward, METH_VARARGS, nullptr},
    {"partition", py_search<partition_search>, METH_VARARGS, nullptr},
    {"heaps", py_search<heaps_search>, METH_VARARGS, nullptr},
    {"sift", py_sift, METH_VARARGS, nullptr},
    {"rescore", py_rescore, METH_VARARGS, nullptr},
    {"round_centred", py_round_centred, METH_VARARGS, nullptr},
    {},
};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "kernels", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC MODULE_INIT() { return PyModule_Create(&definition); }
