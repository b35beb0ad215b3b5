#include "checkpoint/scaled_formats.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "checkpoint/packed_formats.h"
#include "checkpoint/rearrange.h"
#include "core/arithmetic.h"
#include "core/blocks.h"
#include "core/check.h"
#include "core/codes.h"
#include "core/host.h"

namespace tercel {
namespace {

std::optional<CodeType> code_type_of(const StoredTensor& codes) {
  if (codes.type == "F8_E4M3") return CodeType::fp8;
  if (codes.type == "I8") return CodeType::int8;
  if (codes.type == "U8") return CodeType::fp4;
  return std::nullopt;
}

std::string scales_name(const Tensors& tensors, const std::string& layer) {
  return layer + (tensors.has(layer + ".weight_scale_inv") ? ".weight_scale_inv" : ".weight_scale");
}

/// The name of NVFP4's scale for the whole layer, or an empty one.
std::string global_scale_name(const Tensors& tensors, const std::string& layer) {
  for (const char* ending : {".weight_scale_2", ".weight_global_scale"}) {
    if (tensors.has(layer + ending)) return layer + ending;
  }
  return {};
}

std::span<const uint8_t> bytes_in(const std::shared_ptr<const std::byte>& bytes, size_t size) {
  return {reinterpret_cast<const uint8_t*>(bytes.get()), size};
}

bool are_exponents(const StoredTensor& scales) { return scales.type == "U8" || scales.type == "F8_E8M0"; }

std::vector<float> read_scales(const Tensors& tensors, const std::string& name) {
  const StoredTensor& tensor = tensors.at(name);
  const bool is_fp8 = tensor.type == "F8_E4M3";
  if (!is_fp8 && !are_exponents(tensor)) return tensors.floats(name, tensor.shape);
  std::vector<float> scales(tensor.size);
  std::ranges::transform(bytes_in(tensor.bytes(), tensor.size), scales.begin(), [&](uint8_t byte) {
    return is_fp8 ? decode(CodeType::fp8, byte) : byte == 255 ? NAN : std::ldexp(1.0F, byte - 127);
  });
  return scales;
}

/// How a tensor of scales covers a matrix.
struct ScaleGrid {
  ScaleGrid(const std::string& name, Shape shape, int64_t outputs, int64_t inputs,
            const QuantizationConfig& settings) {
    const Shape stored = shape;
    if (shape.size() == 4 && shape[1] == 1 && shape[3] == 1)
      shape = {shape[0], shape[2]};  // ModelOpt's blocks
    const bool is_matrix = shape.size() <= 2;
    shape.resize(2, 1);
    height = shape[0] == 1 ? outputs : shape[0] == outputs ? 1 : settings.block_outputs;
    groups = shape[1];
    group_size =
        groups > 0 && inputs == 16 * groups ? 16 : infer_group_size(inputs, groups, settings.group_size);
    require<CheckpointError>(
        is_matrix && height > 0 && ceil_div(outputs, height) == shape[0] &&
            ceil_div(inputs, group_size) == groups,
        "the tensor {} has shape {}, which fits neither a weight of [{}, {}] nor the config's blocks", name,
        stored, outputs, inputs);
  }

  /// As [groups, outputs].
  template <class T>
  std::vector<T> spread(const T* stored, int64_t outputs) const {
    std::vector<T> values(groups * outputs);
    for (int64_t n = 0; n < outputs; ++n) {
      for (int64_t g = 0; g < groups; ++g) values[g * outputs + n] = stored[n / height * groups + g];
    }
    return values;
  }

  int64_t height;  ///< the outputs that share a scale
  int64_t groups;
  int64_t group_size;
};

/// Refuses a layer that is neither NVFP4 nor MXFP4, since it has lost a tensor or a type.
void check_fp4_scales(const std::string& layer, const StoredTensor& scales, const ScaleGrid& grid,
                      bool has_global_scale) {
  require<CheckpointError>(scales.type != "F8_E4M3" || has_global_scale,
                           "{} is NVFP4, and has neither a weight_scale_2 nor a weight_global_scale", layer);
  require<CheckpointError>(!are_exponents(scales) || (grid.group_size != 16 && !has_global_scale),
                           "{} is NVFP4, and its scales have type {}, expected F8_E4M3", layer, scales.type);
}

/// Pads each row to whole words, and makes signed integers count up from their least.
std::shared_ptr<const uint32_t> read_codes(const Tensors& tensors, const std::string& name,
                                           const QuantizedMatrix& matrix) {
  const int64_t row_bytes = ceil_div(matrix.inputs * code_bits(matrix.code_type), 8);
  const auto stored = tensors.at(name, {matrix.outputs, row_bytes}).bytes();
  require<CheckpointError>(
      matrix.code_type != CodeType::fp8 ||
          std::ranges::count_if(bytes_in(stored, matrix.outputs * row_bytes), is_fp8_nan) == 0,
      "the tensor {} has weights that are NaN", name);
  std::vector<uint32_t> rows(matrix.outputs * matrix.words());
  for (int64_t n = 0; n < matrix.outputs; ++n)
    std::memcpy(&rows[n * matrix.words()], stored.get() + n * row_bytes, row_bytes);
  if (matrix.code_type == CodeType::int8) {
    for (uint32_t& word : rows) word ^= 0x80808080;
  }
  const auto codes = allocate_shared<uint32_t>(rows.size());
  transpose(rows.data(), matrix.outputs, matrix.words(), codes.get());
  return codes;
}

std::vector<uint8_t> read_zeros(const Tensors& tensors, const std::string& layer, const ScaleGrid& grid,
                                int64_t outputs, bool symmetric) {
  const std::string name = layer + ".weight_zero_point";
  std::vector<uint8_t> zeros(grid.groups * outputs);
  if (!symmetric || tensors.has(name)) {
    const StoredTensor& tensor = tensors.at(name, tensors.at(scales_name(tensors, layer)).shape);
    require<CheckpointError>(tensor.type == "I8", "the tensor {} has type {}, expected I8", name,
                             quote(tensor.type));
    zeros = grid.spread(bytes_in(tensor.bytes(), tensor.size).data(), outputs);
  }
  for (uint8_t& zero : zeros) zero ^= 0x80;
  return zeros;
}

float read_scalar(const Tensors& tensors, const std::string& name) {
  const std::vector<float> values = read_scales(tensors, name);
  require<CheckpointError>(values.size() == 1, "the tensor {} has {} values, expected one", name,
                           values.size());
  return values[0];
}

InputRounding read_input_rounding(const Tensors& tensors, const std::string& layer,
                                  InputRounding::Scale scale) {
  if (scale != InputRounding::Scale::fixed) return {scale};
  for (const char* ending : {".input_scale", ".activation_scale"}) {
    if (!tensors.has(layer + ending)) continue;
    const float fixed = read_scalar(tensors, layer + ending);
    require<CheckpointError>(std::isnormal(fixed) && fixed > 0,
                             "the tensor {}{} is {}, expected a positive scale", layer, ending, fixed);
    return {scale, fixed};
  }
  return {};
}

}  // namespace

std::optional<std::string> find_byte_codes(const Tensors& tensors, const std::string& layer) {
  for (const char* ending : {".weight", ".weight_packed"}) {
    if (!tensors.has(layer + ending)) continue;
    const StoredTensor& codes = tensors.at(layer + ending);
    if (code_type_of(codes)) return layer + ending;
    require<CheckpointError>(!codes.type.starts_with("F8_"),
                             "the tensor {}{} has type {}, and the FP8 that Tercel reads is F8_E4M3", layer,
                             ending, quote(codes.type));
  }
  return std::nullopt;
}

QuantizedMatrix read_scaled_layer(const Tensors& tensors, const std::string& layer, int64_t outputs,
                                  int64_t inputs, const QuantizationConfig& settings) {
  const std::string codes = find_byte_codes(tensors, layer).value();
  const std::string scales = scales_name(tensors, layer);
  const ScaleGrid grid(scales, tensors.at(scales).shape, outputs, inputs, settings);
  QuantizedMatrix matrix{.outputs = outputs,
                         .inputs = inputs,
                         .group_size = grid.group_size,
                         .code_type = code_type_of(tensors.at(codes)).value()};
  matrix.codes = read_codes(tensors, codes, matrix);
  matrix.scales = grid.spread(read_scales(tensors, scales).data(), outputs);
  if (matrix.code_type == CodeType::int8)
    matrix.zeros = read_zeros(tensors, layer, grid, outputs, settings.symmetric);

  const std::string name = global_scale_name(tensors, layer);
  if (matrix.code_type == CodeType::fp4) check_fp4_scales(layer, tensors.at(scales), grid, !name.empty());
  if (!name.empty()) {
    const float global = read_scalar(tensors, name);
    for (float& scale : matrix.scales) scale = name.ends_with("_2") ? scale * global : scale / global;
  }
  matrix.rounding = read_input_rounding(tensors, layer, settings.rounding_of(matrix));
  require<CheckpointError>(
      std::ranges::all_of(matrix.scales, [](float scale) { return std::isfinite(scale); }),
      "{} has scales that are NaN or infinite", layer);
  return matrix;
}

BlockMatrix read_mxfp4_blocks(const Tensors& tensors, const std::string& layer, int64_t outputs,
                              int64_t inputs) {
  constexpr BlockFormat kFormat = format_of(BlockType::mxfp4);
  constexpr int64_t kCodeBytes = kFormat.weights / 2;
  const int64_t across = ceil_div(inputs, kFormat.weights);
  const StoredTensor& codes = tensors.at(layer + ".blocks", {outputs, across, kCodeBytes});
  const StoredTensor& scales = tensors.at(layer + ".scales", {outputs, across});
  require<CheckpointError>(codes.type == "U8" && are_exponents(scales),
                           "{} has blocks of {} and scales of {}, expected U8", layer, quote(codes.type),
                           quote(scales.type));
  const auto stored = codes.bytes();
  const auto exponents = scales.bytes();
  require<CheckpointError>(std::ranges::count(bytes_in(exponents, scales.size), 255) == 0,
                           "{} has scales that are NaN", layer);

  // Here a byte has two neighbouring codes. In GGUF it has one from each half of the block.
  const auto blocks = allocate_shared<std::byte>(scales.size * kFormat.bytes);
  for (size_t block = 0; block < scales.size; ++block) {
    const std::byte* from = stored.get() + block * kCodeBytes;
    std::byte* to = blocks.get() + block * kFormat.bytes;
    *to++ = exponents.get()[block];
    for (int64_t i = 0; i < kCodeBytes / 2; ++i) {
      const std::byte later = from[i + kCodeBytes / 2];
      to[2 * i] = (from[i] & std::byte{0x0f}) | later << 4;
      to[2 * i + 1] = from[i] >> 4 | (later & std::byte{0xf0});
    }
  }
  return {outputs, inputs, BlockType::mxfp4, blocks};
}

std::vector<std::string> scaled_layer_tensors(const Tensors& tensors, const std::string& layer) {
  const std::string codes = find_byte_codes(tensors, layer).value();
  std::vector names{codes, scales_name(tensors, layer), global_scale_name(tensors, layer)};
  if (code_type_of(tensors.at(codes)) == CodeType::int8) names.push_back(layer + ".weight_zero_point");
  for (const char* ending : {".activation_scale", ".input_global_scale", ".input_scale", ".input_zero_point"})
    names.push_back(layer + ending);
  return names;
}

}  // namespace tercel
