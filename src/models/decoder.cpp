#include "models/decoder.h"

namespace tercel {

Decoder::Decoder(Backend& backend, const Checkpoint& checkpoint, Architecture model,
                 const LoadOptions& options, const BatchLimits& limits)
    : backend_(backend),
      model_(std::move(model)),
      limits_(limits),
      weights_(ModelWeights::load(backend, checkpoint, model_, options)),
      layers_(backend, model_, options.dtype, limits.tokens, limits.positions),
      residual_(backend, DType::float32, limits.tokens, model_.width),
      logits_(backend, DType::float32, limits.outputs, model_.vocabulary) {}

WorkspaceLimits Decoder::workspace_limits() const {
  return {.rows = limits_.tokens,
          .inputs = model_.widest_input(),
          .sampled_rows = limits_.outputs,
          .vocabulary = model_.vocabulary};
}

void Decoder::forward(const Context& context, const Batch& batch, const KvCache& cache) const {
  const Matrix residual = residual_.first(batch.size);
  backend_.embed(context, {.table = weights_.token_embedding,
                           .tokens = batch.tokens,
                           .sampled = batch.sampled,
                           .position_table = weights_.position_embedding,
                           .positions = batch.positions,
                           .output = residual});

  for (int64_t i = 0; i < std::ssize(model_.layers); ++i) {
    layers_.attend(context, model_.layers[i], weights_.layers[i], residual, batch, cache, i);
    layers_.feed_forward(context, model_.layers[i], weights_.layers[i], residual);
  }

  backend_.linear(context, {.input = residual,
                            .rows = batch.output_rows,
                            .norm = weights_.final_norm,
                            .weight = weights_.head,
                            .output = logits(batch.outputs)});
}

}  // namespace tercel
