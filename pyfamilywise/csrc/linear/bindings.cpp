// The fused layer's Python bindings. _backends/cpu/linear.py builds the records that are read here.
#include "../record.h"
#include "layer.h"

namespace linear {
namespace {

Layer layer_of(const Record& call) {
  const Tensor weight = call["weight"].tensor();
  return {call["rows"].integer(),
          weight.classes,
          weight.inner,
          call["input"].address(),
          weight,
          call["bias"].address(),
          call["options"]["softcap"].real(),
          weight.dtype == Dtype::kFloat64,
          int(call["threads"].integer()),
          call["amx"].flag()};
}

int64_t width_of(const Record& matrix) { return matrix["shape"].item(1).integer(); }

Labels labels_of(const Record& call) {
  return {call["labels"].address<int64_t>(), width_of(call["labels"]),
          call["options"]["ignore_index"].integer()};
}

Lists lists_of(const Record& lists) {
  if (lists.none()) return {};
  return {lists["sizes"].address<int32_t>(), lists["classes"].address<uint32_t>(),
          lists["shares"].address(), width_of(lists["classes"])};
}

Retrieved retrieved_of(const Record& out) {
  return {out["losses"].address(), out["normaliser"].address(), lists_of(out["lists"])};
}

LogitGradient gradient_of(const Record& call, const Record& g) {
  return {lists_of(g["lists"]), g["scale"].address(), labels_of(call), g["label_scale"].address()};
}

// Calls the kernel without the GIL, and returns its `Work` as a dict.
template <class Kernel, class... Arguments>
PyObject* retrieve(Kernel kernel, Arguments... arguments) {
  const Work work = (WithoutGil(), kernel(arguments...));
  using Count = long long;
  return Py_BuildValue("{sLsLsLsLsLsL}", "exact", Count(work.products[kExact]), "int16",
                       Count(work.products[kInt16]), "int8", Count(work.products[kInt8]),
                       "bfloat16", Count(work.products[kBfloat16]), "rescored",
                       Count(work.rescored), "repeated", Count(work.repeated));
}

PyObject* bind_support(const Record& arguments) {
  const Record call = arguments.item(0);
  return retrieve(retrieve_support, layer_of(call), labels_of(call),
                  call["options"]["temperature"].real(), retrieved_of(arguments.item(1)));
}

PyObject* bind_sample(const Record& arguments) {
  const Record call = arguments.item(0);
  return retrieve(retrieve_sample, layer_of(call), labels_of(call),
                  call["options"]["samples"].integer(), arguments.item(2).integer(),
                  retrieved_of(arguments.item(1)));
}

PyObject* bind_top(const Record& arguments) {
  const Record call = arguments.item(0), values = arguments.item(1);
  return retrieve(retrieve_top, layer_of(call), labels_of(call), width_of(values), values.address(),
                  arguments.item(2).address<int64_t>());
}

PyObject* bind_touched(const Record& arguments) {
  const Record call = arguments.item(0);
  const Layer layer = layer_of(call);
  const LogitGradient g = gradient_of(call, arguments.item(1));
  uint8_t* const touched = arguments.item(2).address<uint8_t>();
  WithoutGil(), mark_touched(layer, g, touched);
  return Py_NewRef(Py_None);
}

PyObject* bind_gradients(const Record& arguments) {
  const Record call = arguments.item(0), given = arguments.item(1), out = arguments.item(2);
  const Layer layer = layer_of(call);
  const LogitGradient g = gradient_of(call, given);
  const Gradients to{
      out["input"].address(),        out["weight"].tensor(), out["places"].address<int64_t>(),
      out["zeroed"].flag(),          out["bias"].address(),  given["per_class"].address(),
      given["per_feature"].address()};
  WithoutGil(), gradients(layer, g, to);
  return Py_NewRef(Py_None);
}

}  // namespace
}  // namespace linear

PyMethodDef linear_methods[] = {
    {"retrieve_support", method<linear::bind_support>, METH_VARARGS, nullptr},
    {"retrieve_sample", method<linear::bind_sample>, METH_VARARGS, nullptr},
    {"retrieve_top", method<linear::bind_top>, METH_VARARGS, nullptr},
    {"mark_touched", method<linear::bind_touched>, METH_VARARGS, nullptr},
    {"layer_gradients", method<linear::bind_gradients>, METH_VARARGS, nullptr},
    {},
};
