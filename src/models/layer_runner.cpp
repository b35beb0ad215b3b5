#include "models/layer_runner.h"

namespace tercel {

LayerRunner::LayerRunner(Backend& backend, const Architecture& model, DType dtype, int64_t tokens,
                         int64_t positions)
    : backend_(backend),
      model_(model),
      rotary_table_(upload(backend, *backend.create_stream(), model.rotary.table(positions))),
      qkv_(backend, dtype, tokens, model.query_width() + 2 * model.kv_width()),
      attended_(backend, dtype, tokens, model.query_width()),
      hidden_(backend, dtype, tokens, model.mlp_width) {}

Matrix LayerRunner::attend(const Context& context, const LayerArchitecture& form, const LayerWeights& layer,
                           const Matrix& residual, const Batch& batch, const KvCache& cache,
                           int64_t cache_layer) const {
  const Matrix qkv = qkv_.first(batch.size);
  const Matrix attended = attended_.first(batch.size);
  const LayerCache kv = cache.layer(cache_layer, batch.tables);

  backend_.project_qkv(context,
                       {.input = residual,
                        .norm = layer.attention_norm,
                        .weight = layer.qkv.weight,
                        .bias = layer.qkv.bias,
                        .output = qkv},
                       {.shape = model_.heads,
                        .query_norm = layer.query_norm,
                        .key_norm = layer.key_norm,
                        .rotary = rotary_over(rotary_table_.data<float>(), model_.rotary.size(), true),
                        .key_cache = kv.keys,
                        .value_cache = kv.values,
                        .pages = kv.pages,
                        .positions = batch.positions,
                        .slots = kv.slots});
  for (size_t i = 0; i < batch.groups.size(); ++i) {
    const Batch::Group& group = batch.groups[i];
    backend_.attention(context, {.batch = group.sequences,
                                 .shape = model_.heads,
                                 .queries = heads_of(qkv, model_.heads.head_size),
                                 .keys = kv.keys,
                                 .values = kv.values,
                                 .output = heads_of(attended, model_.heads.head_size),
                                 .query_extents = group.queries,
                                 .key_extents = kv.key_extents[i],
                                 .pages = kv.pages,
                                 .window = form.window,
                                 .scale = form.scale,
                                 .follows_append = i == 0});
  }
  add_to(residual, context, attended, layer.attention_output);
  return attended;
}

Matrix LayerRunner::feed_forward(const Context& context, const LayerArchitecture& form,
                                 const LayerWeights& layer, const Matrix& residual) const {
  const Matrix hidden = hidden_.first(residual.rows);
  backend_.linear(context, {.input = residual,
                            .norm = layer.mlp_norm,
                            .weight = layer.mlp_input.weight,
                            .bias = layer.mlp_input.bias,
                            .activation = model_.activation,
                            .gated = form.mlp_input.parts.size() == 2,
                            .output = hidden});
  add_to(residual, context, hidden, layer.mlp_output);
  return hidden;
}

void LayerRunner::add_to(const Matrix& residual, const Context& context, const Matrix& input,
                         const Projection& projection) const {
  backend_.linear(context, {.input = input,
                            .weight = projection.weight,
                            .bias = projection.bias,
                            .accumulate = true,
                            .output = residual});
}

}  // namespace tercel
