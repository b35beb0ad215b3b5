#include "models/outline.h"

#include <map>

#include "core/codes.h"

namespace tercel {
namespace {

/// Stands for any array.
alignas(256) constexpr float kAnyValues[1] = {};

template <class T>
std::shared_ptr<const T> any_values() {
  return {std::shared_ptr<void>(), reinterpret_cast<const T*>(kAnyValues)};
}

Norm outline_norm(const NormSpec& spec) {
  return spec ? Norm{spec.kind, kAnyValues, spec.has_bias ? kAnyValues : nullptr, spec.epsilon} : Norm{};
}

PlacedNorms outline_norms(const NormPlacement& norms) {
  return {outline_norm(norms.input), outline_norm(norms.output), outline_norm(norms.sum)};
}

QuantizedMatrix outline_codes(const ProjectionSpec& spec, const QuantizationConfig& quantization) {
  QuantizedMatrix matrix{spec.outputs(), spec.inputs,
                         quantization.group_size > 0 ? quantization.group_size : spec.inputs};
  matrix.code_type = quantization.code_type;
  matrix.codes = any_values<uint32_t>();
  matrix.scales.resize(matrix.groups() * matrix.outputs);
  if (is_integer(matrix.code_type))
    matrix.zeros.assign(matrix.scales.size(), quantization.symmetric ? middle_of(matrix.code_type) : 0);
  return matrix;
}

}  // namespace

ModelWeights outline_weights(Backend& backend, const ModelSpec& model,
                             const std::optional<QuantizationConfig>& quantization, DType dtype) {
  ModelWeights weights;
  const auto keep = [&](const HostMatrix& matrix) {
    return weights.matrices.emplace_back(backend.pack(matrix, dtype)).get();
  };
  const auto dense = [&](int64_t outputs, int64_t inputs) {
    return keep(DenseMatrix{outputs, inputs, dtype, any_values<std::byte>()});
  };
  std::map<std::pair<int64_t, int64_t>, const Weight*> by_shape;
  const auto projection = [&](const ProjectionSpec& spec) {
    const Weight*& weight = by_shape[{spec.outputs(), spec.inputs}];
    if (!weight)
      weight = quantization ? keep(outline_codes(spec, *quantization)) : dense(spec.outputs(), spec.inputs);
    return Projection{weight, spec.has_bias ? kAnyValues : nullptr};
  };

  weights.token_embedding = dense(model.vocabulary, model.width);
  if (!model.position_embedding.empty()) weights.position_embedding = dense(model.positions, model.width);
  if (!model.type_embedding.empty()) weights.type_embedding = dense(model.token_types, model.width);
  weights.embedding_norm = outline_norm(model.embedding_norm);
  for (const LayerSpec& layer : model.layers) {
    weights.layers.push_back(
        {.attention_norms = outline_norms(layer.attention_norms),
         .attention = {.qkv = projection(layer.attention.qkv),
                       .query_norm = outline_norm(layer.attention.query_norm),
                       .key_norm = outline_norm(layer.attention.key_norm),
                       .output = projection(layer.attention.output),
                       .relative_bias = model.relative_bias.name.empty() ? nullptr : kAnyValues},
         .mlp_norms = outline_norms(layer.mlp_norms),
         .mlp = {projection(layer.mlp.input), projection(layer.mlp.output)}});
  }
  weights.head_norm = weights.final_norm = outline_norm(model.final_norm);
  if (model.has_head) weights.head = weights.token_embedding;
  return weights;
}

}  // namespace tercel
