#include "models/transformer.h"

#include <algorithm>

#include "core/float16.h"
#include "models/blocks/experts.h"

namespace tercel {
namespace {

int64_t scratch_bytes(const ModelSpec& model, DType dtype, int64_t tokens, bool has_adapters) {
  const auto around = [&](const ProjectionSpec& input, const NormPlacement& norms) {
    return (has_adapters ? adapter_scratch_bytes(input, dtype, tokens) : 0) +
           (norms.output ? Carver::bytes_for(DType::float32, tokens, model.width) : 0);
  };
  int64_t most = Carver::bytes_for(dtype, tokens, model.width);
  for (const LayerSpec& layer : model.layers) {
    most = std::max(
        {most,
         AttentionBlock::scratch_bytes(layer.attention, dtype, tokens) +
             around(layer.attention.qkv, layer.attention_norms),
         MlpBlock::scratch_bytes(layer.mlp, dtype, tokens) + around(layer.mlp.input, layer.mlp_norms)});
  }
  return most;
}

float embedding_scale(const ModelSpec& model, DType dtype) {
  const auto scale = static_cast<float>(model.embedding_scale);
  if (!model.rounds_embedding_scale) return scale;
  return with_type(dtype, [&]<class T>(T) { return static_cast<float>(T(scale)); });
}

}  // namespace

Transformer::Transformer(Backend& backend, const ModelSpec& model, DType dtype, int64_t tokens,
                         int64_t positions, bool has_adapters)
    : model_(model),
      dtype_(dtype),
      attention_(backend, model, dtype, tokens, positions),
      mlp_(model, dtype),
      scratch_(backend.allocate(scratch_bytes(model, dtype, tokens, has_adapters))) {}

void Transformer::forward(const Pass& pass, const ModelWeights& weights, const Matrix& residual) const {
  run_layers(pass, weights, residual, std::ssize(weights.layers));
}

Matrix Transformer::forward_to_outputs(const Pass& pass, const ModelWeights& weights, const Matrix& residual,
                                       const Matrix& outputs) const {
  const int64_t last = std::ssize(weights.layers) - 1;
  run_layers(pass, weights, residual, last);
  Mixed attended = attend(pass, last, weights.layers[last], residual);
  const bool narrows = outputs.rows < residual.rows;
  if (narrows) {
    attended.rows = pass.batch.output_rows;
    pass.backend.normalize(pass.context, {.input = residual, .rows = attended.rows, .output = outputs});
  }

  // Outputs are few, so from here on they all have the sums of a decode step, even those of a prompt.
  const Batch rest{.size = outputs.rows, .decode_rows = outputs.rows, .adapted = pass.batch.adapted_outputs};
  const Matrix& states = narrows ? outputs : residual;
  finish_layer({pass.backend, pass.context, rest, pass.cache}, last, weights.layers[last], attended, states,
               weights.head);
  return states;
}

void Transformer::run_layers(const Pass& pass, const ModelWeights& weights, const Matrix& residual,
                             int64_t count) const {
  embed(pass, weights, residual);
  begin(pass);
  for (int64_t i = 0; i < count; ++i) {
    run_layer(pass, i, weights.layers[i], residual,
              i + 1 < std::ssize(weights.layers) ? weights.layers[i + 1].attention.qkv.weight : weights.head);
  }
}

void Transformer::embed(const Pass& pass, const ModelWeights& weights, const Matrix& residual) const {
  pass.backend.embed(pass.context, {.table = weights.token_embedding,
                                    .tokens = pass.batch.tokens,
                                    .sampled = pass.batch.sampled,
                                    .position_table = weights.position_embedding,
                                    .positions = pass.batch.positions,
                                    .type_table = weights.type_embedding,
                                    .types = pass.batch.types,
                                    .norm = weights.embedding_norm,
                                    .output = residual,
                                    .scale = embedding_scale(model_, dtype_)});
}

void Transformer::run_layer(const Pass& pass, int64_t layer, const LayerWeights& weights,
                            const Matrix& residual, const Weight* next) const {
  finish_layer(pass, layer, weights, attend(pass, layer, weights, residual), residual, next);
}

Transformer::Mixed Transformer::attend(const Pass& pass, int64_t layer, const LayerWeights& weights,
                                       const Matrix& residual) const {
  Carver scratch(scratch_.data());
  const Matrix values =
      attention_.run(pass, layer, weights.attention, residual, weights.attention_norms.input, scratch);
  return {values, scratch};
}

void Transformer::finish_layer(const Pass& pass, int64_t layer, const LayerWeights& weights,
                               const Mixed& attended, const Matrix& residual, const Weight* next) const {
  const LayerSpec& spec = model_.layers[layer];
  const Norm& norm = weights.mlp_norms.input;
  join(pass, attended, weights.attention.output, weights.attention_norms, residual, weights.mlp.input.weight);
  // A shared expert reads the residual stream before the others add to it, and adds to it last.
  Carver scratch(scratch_.data());
  const Matrix values = spec.mlp ? mlp_.run(pass, layer, weights.mlp, residual, norm, scratch) : Matrix();
  if (spec.experts) add_experts(pass, *spec.experts, weights.experts, residual, norm);
  if (spec.mlp) join(pass, {values, scratch}, weights.mlp.output, weights.mlp_norms, residual, next);
}

/// Queues a block's output projection, and adds its result to the residual stream. The GEMM does the addition
/// itself, unless a norm comes between.
void Transformer::join(const Pass& pass, Mixed mixed, const Projection& projection, const PlacedNorms& norms,
                       const Matrix& residual, const Weight* next) const {
  const bool is_normed = norms.output.kind != Norm::Kind::none;
  const Linear op{
      .input = mixed.values,
      .rows = mixed.rows,
      .weight = projection.weight,
      .bias = projection.bias,
      .accumulate = !is_normed,
      .output = is_normed ? mixed.scratch.matrix(DType::float32, residual.rows, model_.width) : residual,
      .ends_block = true};
  pass.backend.linear(pass.context, pass.prepare(op, next));
  add_adapters(pass, op, projection);
  if (is_normed)
    pass.backend.normalize(
        pass.context, {.input = op.output, .norm = norms.output, .output = residual, .accumulate = true});
  if (norms.sum.kind != Norm::Kind::none)
    pass.backend.normalize(pass.context, {.input = residual, .norm = norms.sum, .output = residual});
}

}  // namespace tercel
