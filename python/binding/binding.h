#pragma once

#include <nanobind/nanobind.h>

namespace tercel::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_arrays(nb::module_& module);
void bind_int4(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_explanation(nb::module_& module);
void bind_passes(nb::module_& module);
void bind_constraints(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_encoder(nb::module_& module);
void bind_replies(nb::module_& module);

}  // namespace tercel::python
