#include "models/decoder.h"

namespace tercel {

Decoder::Decoder(Backend& backend, const Checkpoint& checkpoint, ModelSpec model, const LoadOptions& options,
                 const BatchLimits& limits)
    : backend_(backend),
      model_(std::move(model)),
      limits_(limits),
      weights_(ModelWeights::load(backend, checkpoint, model_, options)),
      transformer_(backend, model_, options.dtype, limits.tokens, limits.positions),
      residual_(backend, DType::float32, limits.tokens, model_.width),
      logits_(backend, DType::float32, limits.outputs, model_.vocabulary),
      softcap_(upload(backend, *backend.create_stream(), {&model_.logit_softcap, 1})) {}

WorkspaceLimits Decoder::workspace_limits() const {
  return {.rows = limits_.tokens,
          .inputs = model_.widest_input(),
          .sampled_rows = limits_.outputs,
          .vocabulary = model_.vocabulary};
}

void Decoder::forward(const Context& context, const Batch& batch, const KvCache& cache) const {
  const Matrix residual = residual_.first(batch.size);
  transformer_.forward({backend_, context, batch, &cache}, weights_, residual);

  // The logits' scale, and the division by any soft cap, are folded into the weights of `head_norm`.
  const bool is_capped = model_.logit_softcap > 0;
  const Matrix output = logits(batch.outputs);
  backend_.linear(context, {.input = residual,
                            .rows = batch.output_rows,
                            .norm = weights_.head_norm,
                            .weight = weights_.head,
                            .activation = is_capped ? Activation::tanh : Activation::none,
                            .output = output});
  if (!is_capped) return;
  const Matrix cap{softcap_.data(), DType::float32, 1, 1, 0};
  backend_.combine(context, {.left = output, .right = cap, .multiplies = true, .output = output});
}

}  // namespace tercel
