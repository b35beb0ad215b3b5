// Int4 matrices on the host: from other tools' arrays, and whole checkpoints of them.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "checkpoint/packed_formats.h"
#include "checkpoint/quantize.h"
#include "checkpoint/rearrange.h"
#include "core/arithmetic.h"
#include "core/host.h"
#include "quantizer/quantizer.h"
#include "shutdown.h"

namespace tercel::python {
namespace {

// The arrays are contiguous, and on the host.

std::shared_ptr<const uint32_t> copy_words(const Array& array) {
  const int64_t count = array.shape[0] * array.shape[1];
  const auto words = allocate_shared<uint32_t>(count);
  std::copy_n(reinterpret_cast<const uint32_t*>(array.data), count, words.get());
  return words;
}

StoredLayer read_arrays(const Arguments& arguments, bool is_awq) {
  const Array& scales = arguments.array("scales", {kAny, kAny}, "float32");
  const int64_t groups = scales.shape[0];
  const int64_t outputs = scales.shape[1];
  const int64_t across = ceil_div(outputs, 8);
  const Array& codes = arguments.array("qweight", {kAny, is_awq ? across : outputs}, "int32");
  int64_t inputs = codes.shape[0] * (is_awq ? 1 : 8);
  require(inputs > 0 && outputs > 0 && groups > 0, "the layer is empty");
  if (arguments.has("g_idx")) {
    const int64_t listed = arguments.array("g_idx", {kAny}, "int32").shape[0];
    require(round_up(listed, 8) == inputs, "g_idx has {} inputs, and qweight has {}", listed, inputs);
    inputs = listed;
  }
  const int64_t size = infer_group_size(inputs, groups, 0);
  require(ceil_div(inputs, size) == groups, "{} inputs do not make {} groups", inputs, groups);
  const auto* values = reinterpret_cast<const float*>(scales.data);
  return {outputs,
          inputs,
          size,
          copy_words(codes),
          copy_words(arguments.array("qzeros", {groups, across}, "int32")),
          {values, values + groups * outputs}};
}

Int4Matrix read_gptq(const nb::dict& arrays, int version) {
  const Arguments arguments(arrays, "qweight");
  Int4Matrix matrix = from_gptq(read_arrays(arguments, false), version);
  if (const auto* groups = arguments.vector<uint32_t>("g_idx", matrix.inputs, "int32"))
    sort_into_groups(matrix, std::span(groups, matrix.inputs), "g_idx");
  return matrix;
}

nb::ndarray<nb::numpy, float> expand(const Int4Matrix& matrix) {
  auto dense = std::make_unique<DenseMatrix>(transpose(dequantize(matrix)));
  void* data = const_cast<std::byte*>(dense->values.get());
  const nb::capsule owner(dense.release(),
                          [](void* owned) noexcept { delete static_cast<DenseMatrix*>(owned); });
  return {data, {static_cast<size_t>(matrix.inputs), static_cast<size_t>(matrix.outputs)}, owner};
}

}  // namespace

void bind_int4(nb::module_& module) {
  nb::class_<Int4Matrix>(module, "Int4Matrix")
      .def_static("from_gptq", read_gptq)
      .def_static("from_awq",
                  [](const nb::dict& arrays) {
                    return from_awq(read_arrays({arrays, "qweight"}, true));
                  })
      .def_ro("inputs", &Int4Matrix::inputs)
      .def_ro("outputs", &Int4Matrix::outputs)
      .def("dequantize", expand);
  with_progress(nb::class_<QuantizerOptions>(module, "QuantizerOptions"))
      .def(nb::init())
      .def_rw("group_size", &QuantizerOptions::group_size)
      .def_rw("symmetric", &QuantizerOptions::symmetric)
      .def_rw("quantizes_head", &QuantizerOptions::quantizes_head)
      .def_rw("calibration", &QuantizerOptions::calibration)
      .def_rw("threads", &QuantizerOptions::threads);
  module.def("write_gptq_weights", write_gptq_weights, WithoutGil());
}

}  // namespace tercel::python
