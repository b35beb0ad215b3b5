#include "shutdown.h"

#include <unistd.h>

#include <cstdlib>
#include <exception>

namespace tercel::python {
namespace {

bool is_finalizing() {
#if PY_VERSION_HEX >= 0x030D0000
  return Py_IsFinalizing() != 0;
#else
  return _Py_IsFinalizing() != 0;
#endif
}

PyObject* call_through(PyObject* callable, PyObject* arguments) noexcept {
  return PyObject_CallObject(callable, arguments);
}

}  // namespace

void park_daemon_threads_at_exit() {
  static const std::terminate_handler kEarlier = std::set_terminate([] {
    const bool is_daemon = is_finalizing() && gettid() != getpid();
    if (is_daemon) {
      for (;;) pause();
    }
    if (kEarlier) kEarlier();
    std::abort();
  });
}

nb::object behind_noexcept(const nb::callable& callable) {
  static PyMethodDef method{"callback", call_through, METH_VARARGS, nullptr};
  PyObject* wrapped = PyCFunction_New(&method, callable.ptr());
  if (!wrapped) throw nb::python_error();
  return nb::steal(wrapped);
}

}  // namespace tercel::python
