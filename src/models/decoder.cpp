#include "models/decoder.h"

#include <algorithm>

namespace tercel {

Decoder::Decoder(Backend& backend, const Checkpoint& checkpoint, Architecture model,
                 const LoadOptions& options, const BatchLimits& limits)
    : backend_(backend),
      model_(std::move(model)),
      limits_(limits),
      weights_(DecoderWeights::load(backend, checkpoint, model_, options)),
      rotary_table_(upload(backend, *backend.create_stream(), model_.rotary.table(limits.positions))),
      residual_(backend, DType::float32, limits.tokens, model_.width),
      qkv_(backend, options.dtype, limits.tokens, model_.query_width() + 2 * model_.kv_width()),
      attended_(backend, options.dtype, limits.tokens, model_.query_width()),
      hidden_(backend, options.dtype, limits.tokens, model_.mlp_width),
      logits_(backend, DType::float32, limits.outputs, model_.vocabulary) {}

WorkspaceLimits Decoder::workspace_limits() const {
  return {.rows = limits_.tokens,
          .inputs = std::max({residual_.columns, attended_.columns, hidden_.columns}),
          .sampled_rows = limits_.outputs,
          .vocabulary = model_.vocabulary};
}

void Decoder::forward(const Context& context, const Batch& batch, const KvCache& cache) const {
  const Matrix residual = residual_.first(batch.size);
  const Matrix qkv = qkv_.first(batch.size);
  const Matrix attended = attended_.first(batch.size);
  const Matrix hidden = hidden_.first(batch.size);
  const Pages pages{.table = batch.pages, .size = cache.page_size(), .count = cache.pages()};
  const Rotary rotary = rotary_over(rotary_table_.data<float>(), model_.rotary.size(), true);
  const auto heads_of = [&](const Matrix& m) {
    return Heads{m.data, m.dtype, 0, m.stride, model_.heads.head_size};
  };
  const auto add_to_residual = [&](const Matrix& input, const Projection& projection) {
    backend_.linear(context, {.input = input,
                              .weight = projection.weight,
                              .bias = projection.bias,
                              .accumulate = true,
                              .output = residual});
  };

  backend_.embed(context, {.table = weights_.token_embedding,
                           .tokens = batch.tokens,
                           .sampled = batch.sampled,
                           .position_table = weights_.position_embedding,
                           .positions = batch.positions,
                           .output = residual});

  for (int64_t i = 0; i < std::ssize(model_.layers); ++i) {
    const LayerArchitecture& form = model_.layers[i];
    const LayerWeights& layer = weights_.layers[i];

    backend_.project_qkv(context,
                         {.input = residual,
                          .norm = layer.attention_norm,
                          .weight = layer.qkv.weight,
                          .bias = layer.qkv.bias,
                          .output = qkv},
                         {.shape = model_.heads,
                          .query_norm = layer.query_norm,
                          .key_norm = layer.key_norm,
                          .rotary = rotary,
                          .key_cache = cache.keys(i),
                          .value_cache = cache.values(i),
                          .pages = pages,
                          .positions = batch.positions,
                          .slots = batch.slots});
    for (const Batch::Group& group : batch.groups) {
      backend_.attention(context, {.batch = group.sequences,
                                   .shape = model_.heads,
                                   .queries = heads_of(qkv),
                                   .keys = cache.keys(i),
                                   .values = cache.values(i),
                                   .output = heads_of(attended),
                                   .query_extents = group.queries,
                                   .key_extents = group.keys,
                                   .pages = pages,
                                   .window = form.window,
                                   .scale = form.scale});
    }
    add_to_residual(attended, layer.attention_output);

    backend_.linear(context, {.input = residual,
                              .norm = layer.mlp_norm,
                              .weight = layer.mlp_input.weight,
                              .bias = layer.mlp_input.bias,
                              .activation = model_.activation,
                              .gated = form.mlp_input.parts.size() == 2,
                              .output = hidden});
    add_to_residual(hidden, layer.mlp_output);
  }

  backend_.linear(context, {.input = residual,
                            .rows = batch.output_rows,
                            .norm = weights_.final_norm,
                            .weight = weights_.head,
                            .output = logits(batch.outputs)});
}

}  // namespace tercel
