#include "tercel/encoder.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "loading.h"

namespace tercel::python {
namespace {

FloatRows encode(Encoder& encoder, const std::vector<EncoderInput>& inputs, Encoding encoding,
                 const nb::callable& callable) {
  const auto on_progress = callback_of<int64_t>(callable);
  Encoded encoded;
  {
    const nb::gil_scoped_release release;
    encoded = encoder.encode(inputs, encoding, on_progress);
  }
  return as_rows(std::move(encoded.values), encoded.columns);
}

}  // namespace

void bind_encoder(nb::module_& module) {
  bind_load_options<EncoderOptions>(module, "EncoderOptions")
      .def_rw("batch_tokens", &EncoderOptions::batch_tokens);
  nb::enum_<OutputHead>(module, "OutputHead")
      .value("none", OutputHead::none)
      .value("sequence_labels", OutputHead::sequence_labels)
      .value("token_labels", OutputHead::token_labels)
      .value("next_token", OutputHead::next_token);
  nb::enum_<Encoding>(module, "Encoding")
      .value("hidden_states", Encoding::hidden_states)
      .value("embedding", Encoding::embedding)
      .value("logits", Encoding::logits);
  bind_model_info<EncoderInfo>(module, "EncoderInfo")
      .def_ro("token_types", &EncoderInfo::token_types)
      .def_ro("max_length", &EncoderInfo::max_length)
      .def_ro("batch_tokens", &EncoderInfo::batch_tokens)
      .def_ro("embedding_width", &EncoderInfo::embedding_width)
      .def_ro("head", &EncoderInfo::head)
      .def_ro("logits_width", &EncoderInfo::logits_width);
  nb::class_<EncoderInput>(module, "EncoderInput")
      .def(nb::init<std::vector<int32_t>, std::vector<int32_t>, std::vector<uint8_t>>())
      .def_ro("tokens", &EncoderInput::tokens)
      .def("__len__", [](const EncoderInput& input) {
        return std::ssize(input.tokens) - std::ranges::count(input.mask, 0);
      });
  nb::class_<Encoder>(module, "Encoder")
      .def(nb::init<const std::filesystem::path&, const EncoderOptions&>(), WithoutGil())
      .def_prop_ro("model", [](const Encoder& encoder) { return encoder.info(); })
      .def("check", [](const Encoder& encoder, const std::vector<EncoderInput>& inputs,
                       Encoding encoding) { encoder.check(inputs, encoding); })
      .def("encode", encode);
}

}  // namespace tercel::python
