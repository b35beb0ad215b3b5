#include "models/transformer.h"

#include <algorithm>
#include <cmath>

#include "core/float16.h"
#include "models/blocks/experts.h"
#include "models/blocks/output.h"

namespace tercel {
namespace {

int64_t scratch_bytes(const ModelSpec& model, DType dtype, int64_t tokens, bool has_adapters) {
  const int64_t branch = Carver::bytes_for(DType::float32, tokens, model.width);
  const auto adapting = [&](int64_t outputs) {
    return has_adapters ? adapter_scratch_bytes(model.width, outputs, dtype, tokens) : 0;
  };
  int64_t most = Carver::bytes_for(dtype, tokens, model.width);
  for (const LayerSpec& layer : model.layers) {
    const int64_t mixer = layer.attention ? AttentionBlock::scratch_bytes(layer.attention, dtype, tokens) +
                                                adapting(layer.attention.projected_width())
                                          : DeltaRuleBlock::scratch_bytes(layer.delta_rule, dtype, tokens);
    const int64_t mlp =
        MlpBlock::scratch_bytes(layer.mlp, dtype, tokens) + adapting(layer.mlp.input.outputs());
    const int64_t layer_input = LayerInputsBlock::scratch_bytes(model.layer_inputs, dtype, tokens) +
                                adapting(model.layer_inputs.width);
    most = std::max({most, mixer + (layer.mixer_norms.output ? branch : 0),
                     mlp + (layer.mlp_norms.output ? branch : 0) + (layer.branch_norms ? branch : 0),
                     layer.layer_input ? layer_input + branch : 0});
  }
  return most;
}

float embedding_scale(const ModelSpec& model, double exact, DType dtype) {
  const auto scale = static_cast<float>(exact);
  if (!model.rounds_embedding_scale) return scale;
  return with_type(dtype, [&]<class T>(T) { return static_cast<float>(T(scale)); });
}

}  // namespace

Transformer::Transformer(Backend& backend, const ModelSpec& model, DType dtype, int64_t tokens,
                         int64_t positions, bool has_adapters)
    : model_(model),
      dtype_(dtype),
      attention_(backend, model, dtype, tokens, positions),
      delta_rule_(model, dtype),
      mlp_(model, dtype),
      layer_inputs_(backend, model, dtype, tokens),
      scratch_(backend.allocate(scratch_bytes(model, dtype, tokens, has_adapters))) {}

void Transformer::forward(const Pass& pass, const ModelWeights& weights, const Matrix& residual) const {
  run_layers(pass, weights, residual, std::ssize(weights.layers));
}

Matrix Transformer::forward_to_outputs(const Pass& pass, const ModelWeights& weights, const Matrix& residual,
                                       const Matrix& outputs) const {
  const int64_t last = std::ssize(weights.layers) - 1;
  run_layers(pass, weights, residual, last);
  tap(pass, last, residual);
  Mixed mixed = mix(pass, last, weights.layers[last], residual);
  const bool narrows = outputs.rows < residual.rows;
  const bool finishes_all = narrows && std::ranges::count(pass.taps.layers, last + 1) > 0;
  if (finishes_all) pass.backend.normalize(pass.context, {.input = mixed.values, .output = pass.taps.spare});
  if (narrows) {
    mixed.rows = pass.batch.output_rows;
    pass.backend.normalize(pass.context, {.input = residual, .rows = mixed.rows, .output = outputs});
  }

  // Outputs are few, so from here on they all have the sums of a decode step, even those of a prompt.
  const Batch rest{.size = outputs.rows, .decode_rows = outputs.rows, .adapted = pass.batch.adapted_outputs};
  const Matrix& states = narrows ? outputs : residual;
  finish_layer({.backend = pass.backend,
                .context = pass.context,
                .batch = rest,
                .cache = pass.cache,
                .ranks = pass.ranks},
               last, weights.layers[last], mixed, states, weights.head);
  if (finishes_all)
    finish_layer(pass, last, weights.layers[last], {pass.taps.spare, Carver(scratch_.data())}, residual,
                 weights.head);
  tap(pass, last + 1, residual, weights.final_norm);
  return states;
}

void Transformer::tap(const Pass& pass, int64_t layer, const Matrix& residual, const Norm& norm) const {
  for (int64_t i = 0; i < std::ssize(pass.taps.layers); ++i) {
    if (pass.taps.layers[i] != layer) continue;
    const Matrix output = columns_of(pass.taps.states, i * model_.width, model_.width);
    pass.backend.normalize(pass.context, {.input = residual, .norm = norm, .output = output});
  }
}

void Transformer::run_layers(const Pass& pass, const ModelWeights& weights, const Matrix& residual,
                             int64_t count) const {
  if (!pass.ranks || pass.ranks->shard().leads()) embed(pass, weights, residual);
  if (pass.ranks) pass.ranks->broadcast(pass.context, residual);
  if (pass.ranks && model_.layer_inputs.width > 0) layer_inputs_.share(pass);
  begin(pass);
  for (int64_t i = 0; i < count; ++i) {
    tap(pass, i, residual);
    run_layer(pass, i, weights.layers[i], residual,
              i + 1 < std::ssize(weights.layers) ? weights.layers[i + 1].first() : weights.head);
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
                                    .scale = embedding_scale(model_, model_.embedding_scale, dtype_)});
  if (const int64_t width = model_.layer_inputs.width; width > 0) {
    layer_inputs_.prepare(pass, weights.layer_inputs, residual,
                          embedding_scale(model_, std::sqrt(width), dtype_), Carver(scratch_.data()));
  }
}

void Transformer::run_layer(const Pass& pass, int64_t layer, const LayerWeights& weights,
                            const Matrix& residual, const Weight* next) const {
  finish_layer(pass, layer, weights, mix(pass, layer, weights, residual), residual, next);
}

void Transformer::run_layer_on(const Pass& pass, int64_t layer, const LayerWeights& weights,
                               const Matrix& states, const Matrix& residual) const {
  finish_layer(pass, layer, weights, mix(pass, layer, weights, states), residual, nullptr);
}

Transformer::Mixed Transformer::mix(const Pass& pass, int64_t layer, const LayerWeights& weights,
                                    const Matrix& residual) const {
  Carver scratch(scratch_.data());
  const Norm& norm = weights.mixer_norms.input;
  const Matrix values = model_.layers[layer].attention
                            ? attention_.run(pass, layer, weights.attention, residual, norm, scratch)
                            : delta_rule_.run(pass, layer, weights.delta_rule, residual, norm, scratch);
  return {values, scratch};
}

void Transformer::finish_layer(const Pass& pass, int64_t layer, const LayerWeights& weights,
                               const Mixed& mixed, const Matrix& residual, const Weight* next) const {
  const LayerSpec& spec = model_.layers[layer];
  join(pass, mixed, spec.attention ? weights.attention.output : weights.delta_rule.output,
       weights.mixer_norms, residual, weights.mlp.input.weight);
  if (!spec.layer_input) return feed_forward(pass, layer, weights, residual, next, weights.scale);

  const LayerInputWeights& last = weights.layer_input;
  feed_forward(pass, layer, weights, residual, last.gate.weight, 1);
  Carver scratch(scratch_.data());
  const Matrix values = layer_inputs_.run(pass, layer, last, residual, mixed.rows, scratch);
  join(pass, {values, scratch}, last.output, {.output = last.norm}, residual, next, weights.scale);
}

void Transformer::feed_forward(const Pass& pass, int64_t layer, const LayerWeights& weights,
                               const Matrix& residual, const Weight* next, float sum_scale) const {
  const LayerSpec& spec = model_.layers[layer];
  const PlacedNorms& norms = weights.mlp_norms;
  Carver scratch(scratch_.data());
  const Matrix values =
      spec.mlp ? mlp_.run(pass, layer, weights.mlp, residual, norms.input, scratch) : Matrix();
  if (spec.experts && spec.branch_norms) {
    const JoinBranches op{.left = scratch.matrix(DType::float32, residual.rows, model_.width),
                          .left_norm = weights.branch_norms.mlp_output,
                          .right = scratch.matrix(DType::float32, residual.rows, model_.width),
                          .right_norm = weights.branch_norms.experts_output,
                          .norm = norms.output,
                          .output = residual,
                          .sum_scale = sum_scale};
    project_out(pass, {.input = values, .output = op.left}, weights.mlp.output,
                weights.experts.router.weight);
    run_experts(pass, *spec.experts, weights.experts, residual, weights.branch_norms.experts_input,
                pass.ranks ? pass.ranks->part(residual.rows, model_.width) : op.right);
    if (pass.ranks) pass.ranks->sum(pass.context, op.right, /*accumulate=*/false);
    return pass.backend.join_branches(pass.context, op);
  }
  if (spec.experts && pass.ranks) {  // one sum serves the routed experts and any shared one
    const Matrix part = pass.ranks->part(residual.rows, model_.width);
    run_experts(pass, *spec.experts, weights.experts, residual, norms.input, part);
    if (spec.mlp)
      project_own(pass, {.input = values, .accumulate = true, .output = part}, weights.mlp.output, next);
    return pass.ranks->sum(pass.context, residual, /*accumulate=*/true);
  }
  // A shared expert reads the residual stream before the others add to it, and adds to it last.
  if (spec.experts) run_experts(pass, *spec.experts, weights.experts, residual, norms.input);
  if (spec.mlp) join(pass, {values, scratch}, weights.mlp.output, norms, residual, next, sum_scale);
}

/// Queues a block's output projection, and adds its result to the residual stream. The GEMM does the addition
/// itself, unless a norm comes between.
void Transformer::join(const Pass& pass, Mixed mixed, const Projection& projection, const PlacedNorms& norms,
                       const Matrix& residual, const Weight* next, float sum_scale) const {
  const bool is_normed = norms.output.kind != Norm::Kind::none;
  const Matrix output =
      is_normed ? mixed.scratch.matrix(DType::float32, residual.rows, model_.width) : residual;
  project_out(pass, {.input = mixed.values, .rows = mixed.rows, .accumulate = !is_normed, .output = output},
              projection, next);
  if (is_normed)
    pass.backend.normalize(pass.context,
                           {output, nullptr, norms.output, residual, /*accumulate=*/true, sum_scale});
  if (norms.sum.kind != Norm::Kind::none)
    pass.backend.normalize(pass.context,
                           {.input = residual, .norm = norms.sum, .output = residual, .feeds_next = true});
}

}  // namespace tercel
