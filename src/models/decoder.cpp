#include "models/decoder.h"

namespace tercel {

Decoder::Decoder(Backend& backend, ModelSpec model, ModelWeights weights, DType dtype,
                 const BatchLimits& limits)
    : backend_(backend),
      model_(std::move(model)),
      limits_(limits),
      weights_(std::move(weights)),
      transformer_(backend, model_, dtype, limits.tokens, limits.positions, weights_.adapters > 0),
      residual_(backend, DType::float32, limits.tokens, model_.width),
      outputs_(backend, DType::float32, limits.outputs, model_.width),
      logits_(backend, DType::float32, limits.outputs, model_.vocabulary),
      softcap_(upload(backend, *backend.create_stream(), {&model_.logit_softcap, 1})) {}

WorkspaceLimits Decoder::workspace_limits() const {
  return {.rows = limits_.tokens,
          .inputs = model_.widest_input(),
          .sampled_rows = limits_.outputs,
          .vocabulary = model_.vocabulary,
          .adapter_tiles = AdapterTile::most_for(limits_.tokens, weights_.adapters),
          .adapter_rank = weights_.adapter_rank};
}

void Decoder::forward(const Context& context, const Batch& batch, const KvCache& cache) const {
  const Matrix states =
      transformer_.forward_to_outputs({backend_, context, batch, &cache}, weights_,
                                      residual_.first(batch.size), outputs_.first(batch.outputs));

  // The logits' scale, and the division by any soft cap, are folded into the weights of `head_norm`.
  const bool is_capped = model_.logit_softcap > 0;
  const Matrix output = logits(batch.outputs);
  backend_.linear(context, {.input = states,
                            .norm = weights_.head_norm,
                            .weight = weights_.head,
                            .activation = is_capped ? Activation::tanh : Activation::none,
                            .output = output,
                            .phase = Phase::decode});
  if (!is_capped) return;
  const Matrix cap{softcap_.data(), DType::float32, 1, 1, 0};
  backend_.combine(context, {.left = output, .right = cap, .multiplies = true, .output = output});
}

}  // namespace tercel
