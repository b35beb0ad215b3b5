// What the bindings of the engine and of the encoder share.
#pragma once

#include <fmt/format.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <optional>
#include <vector>

#include "binding.h"
#include "shutdown.h"
#include "tercel/dtype.h"

namespace tercel::python {

using FloatRows = nb::ndarray<nb::numpy, float>;

inline FloatRows as_rows(std::vector<float> values, size_t columns) {
  auto owned = std::make_unique<std::vector<float>>(std::move(values));
  float* data = owned->data();
  const size_t rows = owned->size() / columns;
  const nb::capsule owner(owned.release(),
                          [](void* vector) noexcept { delete static_cast<std::vector<float>*>(vector); });
  return {data, {rows, columns}, owner};
}

template <class Options>
nb::class_<Options> bind_load_options(nb::module_& module, const char* name) {
  return with_progress(nb::class_<Options>(module, name))
      .def(nb::init())
      .def_rw("device", &Options::device)
      .def_rw("threads", &Options::threads)
      .def_prop_rw(
          "dtype", [](const Options& options) { return options.dtype ? name_of(*options.dtype) : "auto"; },
          [](Options& options, std::string_view dtype) {
            options.dtype = dtype == "auto" ? std::nullopt : std::optional(parse_dtype(dtype));
          })
      .def_rw("quantize", &Options::quantize);
}

template <class Info>
nb::class_<Info> bind_model_info(nb::module_& module, const char* name) {
  return nb::class_<Info>(module, name)
      .def_ro("family", &Info::family)
      .def_ro("device", &Info::device)
      .def_prop_ro("dtype", [](const Info& model) { return name_of(model.dtype); })
      .def_ro("quantization", &Info::quantization)
      .def_ro("vocabulary", &Info::vocabulary)
      .def("__str__", [](const Info& model) {
        const std::string codes = model.quantization.empty() ? "" : model.quantization + ", ";
        return fmt::format("{} ({}{}) on {}", model.family, codes, name_of(model.dtype),
                           model.device.description);
      });
}

}  // namespace tercel::python
