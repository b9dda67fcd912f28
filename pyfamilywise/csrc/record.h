// Reading a Python record by the names of its fields, and running a kernel without the GIL.
#pragma once

#include <Python.h>

#include <memory>
#include <new>
#include <string_view>
#include <unordered_map>

#include "tensor.h"

struct PythonError {};  // Python's error indicator says what went wrong.

// A Python object whose attributes become C++ values. A tensor is read as its address, or as a
// `Tensor` from the tuple (address, dtype, shape, strides). None gives a null one of either.
class Record {
 public:
  explicit Record(PyObject* borrowed) : Record(Py_NewRef(borrowed), Owned{}) {}

  Record operator[](const char* name) const {
    return {PyObject_GetAttr(object_.get(), interned(name)), Owned{}};
  }
  bool none() const { return object_.get() == Py_None; }
  bool equals(const Record& other) const {
    return checked(PyObject_RichCompareBool(object_.get(), other.object_.get(), Py_EQ));
  }
  bool flag() const { return checked(PyObject_IsTrue(object_.get())); }
  int64_t integer() const { return checked(PyLong_AsLongLong(object_.get())); }
  double real() const { return checked(PyFloat_AsDouble(object_.get())); }

  template <class T = void>
  T* address() const {
    if (none()) return nullptr;
    const Record pointer(PyObject_CallMethodObjArgs(object_.get(), interned("data_ptr"), nullptr),
                         Owned{});
    return reinterpret_cast<T*>(pointer.integer());
  }

  // Of rank 2 or 3.
  Tensor tensor() const {
    if (none()) return {};
    const Record shape = item(2), strides = item(3);
    const int inner = PyTuple_Size(shape.object_.get()) == 2 ? 0 : 2;
    return {reinterpret_cast<void*>(item(0).integer()),
            Dtype(item(1).integer()),
            inner ? shape.item(0).integer() : 1,
            shape.item(1).integer(),
            shape.item(inner).integer(),
            strides.item(0).integer(),
            strides.item(1).integer(),
            strides.item(inner).integer()};
  }

  Record item(int i) const { return {Py_XNewRef(PyTuple_GetItem(object_.get(), i)), Owned{}}; }

 private:
  struct Owned {};
  std::unique_ptr<PyObject, void (*)(PyObject*)> object_;

  Record(PyObject* object, Owned) : object_(object, Py_DecRef) {
    if (!object) throw PythonError();
  }
  // Making a Python string would cost more than the look-up that it names. The GIL guards the
  // table.
  static PyObject* interned(const char* name) {
    static std::unordered_map<std::string_view, PyObject*> names;
    if (const auto found = names.find(name); found != names.end()) return found->second;
    PyObject* const string = PyUnicode_InternFromString(name);
    const char* const kept = string ? PyUnicode_AsUTF8AndSize(string, nullptr) : nullptr;
    if (!kept) throw PythonError();
    return names[kept] = string;
  }
  template <class T>
  static T checked(T value) {
    if (value == -1 && PyErr_Occurred()) throw PythonError();
    return value;
  }
};

// Other Python threads run for as long as this lives.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { PyEval_RestoreThread(thread_); }

 private:
  PyThreadState* const thread_ = PyEval_SaveThread();
};

// Makes a method of the module from a function of the tuple of its arguments.
template <PyObject* Function(const Record&)>
PyObject* method(PyObject*, PyObject* arguments) {
  try {
    return Function(Record(arguments));
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}
