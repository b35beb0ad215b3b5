// The facts behind `tercel explain`.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "backends/gpu/device.h"
#include "binding.h"
#include "core/check.h"
#include "engine/loaded_model.h"
#include "models/checkpoint_spec.h"
#include "models/footprint.h"

namespace tercel::python {
namespace {

void explain_cache(const ModelSpec& model, int32_t context, nb::dict& facts) {
  const std::vector<LayerCacheShape> shapes = cache_shapes(model, context);
  const CacheLayout layout(shapes, DType::float16, EngineOptions().page_size);
  facts["sliding_layers"] = std::ssize(shapes) - std::ranges::count(shapes, 0, &LayerCacheShape::window);
  facts["window"] = std::ranges::max(shapes, {}, &LayerCacheShape::window).window;
  facts["token_bytes"] = layout.page_bytes() * layout.bundles() / layout.page_size();
  facts["sequence_bytes"] = layout.page_bytes() * layout.peak_pages(context, gpu::kStepTokens);
}

nb::dict explain(const std::filesystem::path& folder, std::optional<int32_t> max_context) {
  const Settings config = Settings::read(folder / "config.json");
  const CheckpointSpec checkpoint = CheckpointSpec::read(folder, config);
  const bool generates = !checkpoint.is_encoder();
  const ModelSpec& model = checkpoint.transformer();
  const auto quantization = QuantizationConfig::read(config, folder);
  const int32_t longest = model.positions - model.first_position();
  check_range("max_context", max_context, longest);

  const WeightFootprint weights = WeightFootprint::of(model, quantization);
  nb::dict facts;
  facts["family"] = model.family;
  facts["generates"] = generates;
  facts["layers"] = model.layers.size();
  facts["context"] = max_context.value_or(longest);
  facts["int4"] = quantization.has_value();
  facts["parameters"] = weights.parameters;
  facts["weight_bytes"] = weights.bytes;
  if (generates) explain_cache(model, max_context.value_or(longest), facts);
  return facts;
}

}  // namespace

void bind_explanation(nb::module_& module) { module.def("explain", explain, nb::arg(), nb::arg().none()); }

}  // namespace tercel::python
