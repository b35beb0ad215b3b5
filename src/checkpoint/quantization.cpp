#include "checkpoint/quantization.h"

#include <algorithm>
#include <cctype>

#include "checkpoint/int4_formats.h"
#include "core/arithmetic.h"
#include "core/check.h"

namespace tercel {
namespace {

using Format = QuantizationConfig::Format;

int64_t read_group_size(const Settings& value) {
  return std::max<int64_t>(value.integer(-1, 1 << 24, -1), 0);
}

QuantizationConfig read_gptq(const Settings& settings) {
  const Settings label = settings["checkpoint_format"] | settings["format"];
  const std::string layout = settings["is_marlin_format"].flag(false) ? "marlin" : label.text("gptq");
  require<CheckpointError>(layout == "gptq" || layout == "gptq_v2",
                           "the GPTQ layout {} is not supported: Tercel reads gptq and gptq_v2",
                           quote(layout));
  if (settings["pack_dtype"].text("int32") != "int32") settings["pack_dtype"].refuse("int32");
  return {.symmetric = settings["sym"].flag(true), .gptq_version = layout == "gptq" ? 1 : 2};
}

QuantizationConfig read_awq(const Settings& settings) {
  std::string layout = (settings["version"] | settings["format"]).text("gemm");
  for (char& c : layout) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  require<CheckpointError>(layout == "gemm", "the AWQ layout {} is not supported: Tercel reads gemm",
                           quote(layout));
  return {.format = Format::awq};
}

QuantizationConfig read_compressed_tensors(const Settings& settings) {
  const std::string layout = settings["format"].text("");
  require<CheckpointError>(layout == "pack-quantized",
                           "the compressed-tensors layout {} is not supported: Tercel reads pack-quantized",
                           quote(layout));
  if (!settings["transform_config"].members().empty()) settings["transform_config"].refuse("no transforms");
  QuantizationConfig found{.format = Format::compressed_tensors};
  bool is_first = true;
  for (const auto& [name, scheme] : settings["config_groups"].members()) {
    const Settings weights = scheme["weights"];
    if (const Settings activations = scheme["input_activations"] | scheme["output_activations"])
      activations.refuse("null: Tercel reads W4A16");
    weights["num_bits"].integer(4, 4);
    if (weights["type"].text("int") != "int") weights["type"].refuse("int");
    const std::string strategy = weights["strategy"].text("group");
    if (strategy != "group" && strategy != "channel") weights["strategy"].refuse("group or channel");
    found.group_size = read_group_size(weights["group_size"]);
    const bool symmetric = weights["symmetric"].flag(true);
    if (!is_first && symmetric != found.symmetric) weights["symmetric"].refuse("the same in every group");
    found.symmetric = symmetric;
    is_first = false;
  }
  return found;
}

/// Some layers of a checkpoint may have other widths than its settings say.
void require_four_bits(const std::string& layer, const StoredTensor& codes, int64_t weights) {
  for (const int64_t bits : {2, 3, 8}) {
    require<CheckpointError>(static_cast<int64_t>(codes.size) * 8 != bits * weights || weights % 64 != 0,
                             "{} has {} bits for each weight, and Tercel reads 4", layer, bits);
  }
}

/// A symmetric layer's zeros are all 8, so they tell the version even when the label is wrong.
int version_of(const QuantizationConfig& settings, std::span<const uint32_t> zeros) {
  const auto all_are = [&](uint32_t word) { return std::ranges::count(zeros, word) == std::ssize(zeros); };
  if (settings.symmetric && all_are(0x77777777)) return 1;
  return settings.symmetric && all_are(0x88888888) ? 2 : settings.gptq_version;
}

}  // namespace

std::optional<QuantizationConfig> QuantizationConfig::read(const Settings& config,
                                                           const std::filesystem::path& folder) {
  const Settings settings = config["quantization_config"] | config["compression_config"] |
                            Settings::read_if_present(folder / "quantize_config.json") |
                            Settings::read_if_present(folder / "quant_config.json");
  if (!settings) return std::nullopt;
  const std::string method = settings["quant_method"].text(settings["zero_point"] ? "awq" : "gptq");
  if (method == "compressed-tensors") return read_compressed_tensors(settings);
  require<CheckpointError>(
      method == "gptq" || method == "awq",
      "the quantization {} is not supported: Tercel reads gptq, awq and compressed-tensors, in 4 bits",
      quote(method));
  (settings["bits"] | settings["w_bit"]).integer(4, 4, 4);
  QuantizationConfig found = method == "gptq" ? read_gptq(settings) : read_awq(settings);
  found.group_size = read_group_size(settings["group_size"] | settings["q_group_size"]);
  return found;
}

Int4Matrix QuantizationConfig::read_layer(const Tensors& tensors, const std::string& layer, int64_t outputs,
                                          int64_t inputs) const {
  const bool is_compressed = format == Format::compressed_tensors;
  const std::string codes = layer + (is_compressed ? ".weight_packed" : ".qweight");
  const std::string scales = layer + (is_compressed ? ".weight_scale" : ".scales");
  const std::string zeros = layer + (is_compressed ? ".weight_zero_point" : ".qzeros");
  const std::string order = layer + (is_compressed ? ".weight_g_idx" : ".g_idx");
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
