#include "models/blocks/attention.h"

#include <cmath>

#include "models/blocks/adapters.h"

namespace tercel {
namespace {

/// The parts of the QKV projection's output.
struct Projected {
  Projected(const Matrix& all, const AttentionSpec& spec)
      : gates(columns_of(all, 0, spec.gate_width())),
        queries(columns_of(all, gates.columns, spec.query_width())),
        keys(columns_of(queries, spec.query_width(), spec.kv_width())),
        values(columns_of(keys, spec.kv_width(), spec.kv_width())) {}

  Matrix gates;
  Matrix queries;
  Matrix keys;  ///< these two are not there if the layer has a source
  Matrix values;
};

std::vector<float> query_factors(const QueryGrowthSpec& growth, int64_t positions) {
  std::vector<float> factors(positions);
  for (int64_t position = 0; position < positions; ++position) {
    const int64_t periods = position / growth.period;
    factors[position] = static_cast<float>(1 + growth.strength * std::log1p(periods));
  }
  return factors;
}

/// Whole sequences keep nothing, so their keys and values stay where the projection wrote them.
LayerCache in_place(const Projected& qkv, int32_t head_size, const Batch& batch) {
  return {.keys = heads_of(qkv.keys, head_size),
          .values = heads_of(qkv.values, head_size),
          .key_extents = {batch.groups[0].queries, batch.groups[1].queries}};
}

/// `width` is that of all the ranks' heads together.
void norm_across_heads(const Pass& pass, const Matrix& own, const Norm& norm, int64_t width,
                       int64_t head_size) {
  if (!pass.ranks) return pass.backend.normalize(pass.context, {.input = own, .norm = norm, .output = own});
  const Shard& shard = pass.ranks->shard();
  const int64_t heads = width / head_size;
  const int64_t first = shard.heads(heads).first * head_size;
  const Matrix all = pass.ranks->gather(
      pass.context, columns_of(own, 0, shard.has_first_copy(heads) ? own.columns : 0), first, width);
  pass.backend.normalize(pass.context, {.input = all, .norm = norm, .output = all});
  pass.backend.normalize(pass.context, {.input = columns_of(all, first, own.columns), .output = own});
}

}  // namespace

AttentionBlock::AttentionBlock(Backend& backend, const ModelSpec& model, DType dtype, int64_t tokens,
                               int64_t positions)
    : model_(model),
      dtype_(dtype),
      positions_(positions),
      query_factors_(backend, DType::float32, tokens, 1) {
  const auto stream = backend.create_stream();
  for (const RotaryFrequencies& rotary : model.rotaries)
    rotary_tables_.push_back(upload(backend, *stream, rotary.table(positions)));
  if (model.query_growth.strength != 0 && positions > model.query_growth.period)
    query_factor_table_ = upload(backend, *stream, query_factors(model.query_growth, positions));
}

int64_t AttentionBlock::scratch_bytes(const AttentionSpec& spec, DType dtype, int64_t tokens) {
  return Carver::bytes_for(dtype, tokens, spec.query_width()) +
         Carver::bytes_for(dtype, tokens, spec.projected_width());
}

void AttentionBlock::begin(const Pass& pass) const {
  if (query_factor_table_.size() == 0) return;
  const Matrix table{query_factor_table_.data(), DType::float32, positions_, 1, 1};
  pass.backend.normalize(
      pass.context,
      {.input = table, .rows = pass.batch.positions, .output = query_factors_.first(pass.batch.size)});
}

Matrix AttentionBlock::run(const Pass& pass, int64_t layer, const AttentionWeights& weights,
                           const Matrix& input, const Norm& norm, Carver& scratch) const {
  const AttentionSpec& spec = model_.layers[layer].attention;
  const Batch& batch = pass.batch;
  const int32_t head_size = spec.heads.head_size;
  const Matrix attended = scratch.matrix(dtype_, batch.size, spec.query_width());
  const Matrix all = scratch.matrix(dtype_, batch.size, spec.projected_width());
  const Projected qkv(all, spec);
  const LayerCache cache = project(pass, layer, weights, input, norm, all, scratch);
  const bool scales_queries = query_factor_table_.size() > 0;
  if (scales_queries) {
    pass.backend.combine(pass.context, {.left = qkv.queries,
                                        .right = query_factors_.first(batch.size),
                                        .multiplies = true,
                                        .output = qkv.queries});
  }

  for (size_t i = 0; i < batch.groups.size(); ++i) {
    const auto& [sequences, queries] = batch.groups[i];
    Attention op{.batch = sequences,
                 .shape = spec.heads,
                 .queries = heads_of(qkv.queries, head_size),
                 .keys = cache.keys,
                 .values = cache.values,
                 .output = heads_of(attended, head_size),
                 .query_extents = queries,
                 .key_extents = cache.key_extents[i],
                 .pages = cache.pages,
                 .window = spec.window,
                 .scale = spec.scale,
                 .changes = changes_of(spec, weights),
                 .sinks = weights.sinks,
                 .phase = i == 0 ? Phase::decode : Phase::prefill,
                 .follows_append = pass.cache && i == 0 && !scales_queries,
                 .has_final_extents = true};
    if (i == 0 && cache.shared_keys.starts) {
      op.shared = batch.shared;
      op.shared.keys = cache.shared_keys;
    }
    // Whole sequences of one length lie a stride apart, which spares the kernels looking them up.
    if (!pass.cache && !queries.starts) {
      for (Heads* heads : {&op.queries, &op.keys, &op.values, &op.output})
        heads->outer = queries.max_length * heads->token;
    }
    pass.backend.attention(pass.context, op);
  }
  if (spec.has_output_gate) {
    pass.backend.combine(pass.context, {.left = qkv.gates,
                                        .right = attended,
                                        .activation = Activation::sigmoid,
                                        .output = attended,
                                        .gated = true});
  }
  return attended;
}

void AttentionBlock::append(const Pass& pass, int64_t layer, const AttentionWeights& weights,
                            const Matrix& input, const Norm& norm, Carver scratch) const {
  const Matrix all =
      scratch.matrix(dtype_, pass.batch.size, model_.layers[layer].attention.projected_width());
  project(pass, layer, weights, input, norm, all, scratch);
}

/// Returns where the layer's keys and values then are.
LayerCache AttentionBlock::project(const Pass& pass, int64_t layer, const AttentionWeights& weights,
                                   const Matrix& input, const Norm& norm, const Matrix& output,
                                   Carver& scratch) const {
  const AttentionSpec& spec = model_.layers[layer].attention;
  LayerCache cache = pass.cache ? pass.cache->layer(pass.first_cached_layer + layer, pass.batch.tables)
                                : in_place({output, spec}, spec.heads.head_size, pass.batch);
  cache.keys.scale = weights.cache_scales.keys;
  cache.values.scale = weights.cache_scales.values;
  const Linear projection{
      .input = input, .norm = norm, .weight = weights.qkv.weight, .bias = weights.qkv.bias, .output = output};
  project(pass, spec, weights,
          pass.prepare(with_adapters(pass, projection, weights.qkv, scratch), weights.output.weight), cache);
  return cache;
}

void AttentionBlock::project(const Pass& pass, const AttentionSpec& spec, const AttentionWeights& weights,
                             const Linear& projection, const LayerCache& cache) const {
  if (!pass.cache && !spec.rotary && !spec.query_norm) return pass.backend.linear(pass.context, projection);

  RotaryAppend append{.shape = spec.heads,
                      .key_cache = spec.source ? Heads() : cache.keys,
                      .value_cache = spec.source ? Heads() : cache.values,
                      .pages = cache.pages,
                      .positions = pass.batch.positions,
                      .slots = cache.slots,
                      .value_norm = weights.value_norm};
  if (pass.cache && !spec.source && pass.batch.decode_rows == pass.batch.size &&
      pass.batch.shared.count == 0) {
    append.next_batch = pass.batch.groups[0].sequences;
    append.next_keys = cache.key_extents[0];
  }
  if (spec.rotary)
    append.rotary = rotary_over(rotary_tables_[*spec.rotary].data<float>(),
                                model_.rotaries[*spec.rotary].size(), /*interleaved=*/true);
  if (!spec.norms_all_heads_at_once()) {
    append.query_norm = weights.query_norm;
    append.key_norm = weights.key_norm;
    return pass.backend.project_qkv(pass.context, projection, append);
  }

  // The fused op sees one head at a time, so norms that span the heads go between its two halves.
  const Projected qkv(projection.output, spec);
  pass.backend.linear(pass.context, projection);
  norm_across_heads(pass, qkv.queries, weights.query_norm, spec.query_norm.width, spec.heads.head_size);
  norm_across_heads(pass, qkv.keys, weights.key_norm, spec.key_norm.width, spec.heads.head_size);
  append.tokens = static_cast<int32_t>(pass.batch.size);
  append.queries = append.rotated_queries = heads_of(qkv.queries, spec.heads.head_size);
  append.keys = heads_of(qkv.keys, spec.heads.head_size);
  append.values = heads_of(qkv.values, spec.heads.head_size);
  pass.backend.rotary_append(pass.context, append);
}

ScoreChanges AttentionBlock::changes_of(const AttentionSpec& spec, const AttentionWeights& weights) const {
  ScoreChanges changes{.softcap = spec.softcap};
  if (!weights.relative_bias) return changes;
  // Each query reads the same row of biases as the last one did, from one place further back.
  changes.bias = weights.relative_bias + model_.positions - 1;
  changes.bias_strides = {.head = 2 * int64_t{model_.positions} - 1, .query = -1};
  return changes;
}

}  // namespace tercel
