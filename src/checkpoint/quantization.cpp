#include "checkpoint/quantization.h"

#include <algorithm>

#include "checkpoint/int4_formats.h"
#include "core/arithmetic.h"
#include "core/check.h"

namespace tercel {
namespace {

struct LayerNames {
  std::string codes, scales, zeros, order;
};

LayerNames names_in(QuantizationConfig::Format format, const std::string& layer) {
  if (format == QuantizationConfig::Format::compressed_tensors)
    return {layer + ".weight_packed", layer + ".weight_scale", layer + ".weight_zero_point",
            layer + ".weight_g_idx"};
  return {layer + ".qweight", layer + ".scales", layer + ".qzeros", layer + ".g_idx"};
}

/// In a mixed-precision checkpoint, some layers have another bit width than the settings state.
void require_four_bits(const std::string& layer, const StoredTensor& codes, int64_t weights) {
  for (const int64_t bits : {2, 3, 8}) {
    require<CheckpointError>(static_cast<int64_t>(codes.size) * 8 != bits * weights || weights % 64 != 0,
                             "{} has {} bits for each weight, and Tercel reads 4", layer, bits);
  }
}

/// A symmetric layer's zero points are all 8, so their stored value shows the GPTQ version even if the config
/// names the wrong one.
int version_of(const QuantizationConfig& settings, std::span<const uint32_t> zeros) {
  const auto all_are = [&](uint32_t word) { return std::ranges::count(zeros, word) == std::ssize(zeros); };
  if (settings.symmetric && all_are(0x77777777)) return 1;
  return settings.symmetric && all_are(0x88888888) ? 2 : settings.gptq_version;
}

}  // namespace

std::vector<std::string> QuantizationConfig::tensors_of(const std::string& layer) const {
  const auto [codes, scales, zeros, order] = names_in(format, layer);
  if (format != Format::compressed_tensors) return {codes, scales, zeros, order};
  std::vector names{codes, scales, order, layer + ".weight_shape"};
  if (!symmetric) names.push_back(zeros);
  return names;
}

Int4Matrix QuantizationConfig::read_layer(const Tensors& tensors, const std::string& layer, int64_t outputs,
                                          int64_t inputs) const {
  const bool is_compressed = format == Format::compressed_tensors;
  const auto [codes, scales, zeros, order] = names_in(format, layer);
  require_four_bits(layer, tensors.at(codes), outputs * inputs);

  const Shape& shape = tensors.at(scales).shape;
  StoredInt4 stored{
      outputs, inputs,
      infer_group_size(inputs, shape.size() == 2 ? shape[is_compressed ? 1 : 0] : 1, group_size)};
  const int64_t groups = ceil_div(inputs, stored.group_size);
  const int64_t across = ceil_div(outputs, Int4Matrix::kCodesPerWord);
  const int64_t down = ceil_div(inputs, Int4Matrix::kCodesPerWord);
  Int4Matrix matrix;
  if (is_compressed) {
    stored.codes = tensors.words(codes, {outputs, down});
    stored.scales = tensors.floats(scales, {outputs, groups});
    if (!symmetric) stored.zeros = tensors.words(zeros, {across, groups});
    matrix = from_compressed_tensors(stored);
  } else {
    stored.codes = tensors.words(codes, format == Format::awq ? Shape{inputs, across} : Shape{down, outputs});
    stored.scales = tensors.floats(scales, {groups, outputs});
    stored.zeros = tensors.words(zeros, {groups, across});
    const int version = version_of(*this, std::span(stored.zeros.get(), groups * across));
    matrix = format == Format::awq ? from_awq(std::move(stored)) : from_gptq(std::move(stored), version);
  }
  if (tensors.has(order))
    sort_into_groups(matrix, std::span(tensors.words(order, {inputs}).get(), inputs), order);
  return matrix;
}

const StoredTensor* find_codes(const Tensors& tensors, const std::string& layer) {
  for (const char* name : {".qweight", ".weight_packed"}) {
    if (tensors.has(layer + name)) return &tensors.at(layer + name);
  }
  return nullptr;
}

}  // namespace tercel
