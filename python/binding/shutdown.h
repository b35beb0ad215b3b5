// Before 3.14, an interpreter that is exiting ends each daemon thread that asks for the GIL, with
// `pthread_exit`. That unwinds the thread's stack, which aborts the process at the first `noexcept` frame,
// and runs destructors without the GIL on the way there. Such a thread sleeps instead, as in later versions.
#pragma once

#include <nanobind/stl/function.h>

#include <functional>

#include "binding.h"

namespace tercel::python {

/// Installs a terminate handler that puts those threads to sleep. Any other fault goes to the earlier
/// handler.
void park_daemon_threads_at_exit();

/// The same callable behind a `noexcept` frame, so that the unwinding stops before it reaches our frames.
nb::object behind_noexcept(const nb::callable& callable);

/// A Python callable that native code may call without holding the GIL.
template <class... Arguments>
std::function<void(Arguments...)> callback_of(const nb::callable& callable) {
  return nb::cast<std::function<void(Arguments...)>>(behind_noexcept(callable));
}

/// Binds the `on_progress` of some options.
template <class Options>
nb::class_<Options> with_progress(nb::class_<Options> options) {
  options.def_prop_rw(
      "on_progress", [](const Options& self) { return self.on_progress; },
      [](Options& self, const nb::callable& callable) { self.on_progress = callback_of<double>(callable); });
  return options;
}

}  // namespace tercel::python
