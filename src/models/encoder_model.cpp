#include "models/encoder_model.h"

#include "core/check.h"
#include "models/stored_model.h"

namespace tercel {

EncoderArchitecture EncoderArchitecture::read(const std::filesystem::path& folder, const Settings& config) {
  refuse_adapter(folder);
  const Architecture model = Architecture::read(config);
  require<CheckpointError>(
      can_run(model),
      "Tercel only generates text with a {} model: an encoder is bert, roberta, xlm-roberta, "
      "distilbert or gpt2",
      model.family);
  EncoderArchitecture encoder{model, Readout::for_embeddings(folder, model),
                              Readout::for_logits(config, model)};
  if (encoder.head() != OutputHead::next_token)
    encoder.transformer.head.clear();  // the file need not have it
  return encoder;
}

OutputHead EncoderArchitecture::head() const {
  if (!logits) return OutputHead::none;
  if (!logits->pooling.empty()) return OutputHead::sequence_labels;
  return logits->stages[0].kind == Readout::Stage::Kind::language_head ? OutputHead::next_token
                                                                       : OutputHead::token_labels;
}

EncoderModel::EncoderModel(Backend& backend, const Checkpoint& checkpoint, const EncoderArchitecture& model,
                           const LoadOptions& options, int64_t tokens)
    : backend_(backend),
      model_(as_stored(model.transformer, checkpoint, {model.embedding, model.logits.value_or(Readout{})})),
      tokens_(tokens),
      weights_(ModelWeights::load(backend, checkpoint, model_, options)),
      residual_(backend, options.dtype, tokens, model_.width),
      branch_(backend, options.dtype, tokens, std::max(4 * model_.width, model_.mlp_width)),
      embedding_(backend, checkpoint, model_, weights_, model.embedding, options.dtype, kMostSequences,
                 tokens),
      logits_(backend, checkpoint, model_, weights_, model.logits.value_or(Readout{}), options.dtype,
              kMostSequences, tokens) {}

WorkspaceLimits EncoderModel::workspace_limits() const {
  return {tokens_, std::max({model_.widest_input(), embedding_.widest_input(), logits_.widest_input()})};
}

Matrix EncoderModel::forward(const Context& context, const WholeBatch& batch, Encoding encoding,
                             const OtherAttention& other) const {
  const Matrix states = hidden_states(context, batch, other);
  if (encoding == Encoding::hidden_states) return states;
  return (encoding == Encoding::embedding ? embedding_ : logits_)
      .run(context, states, batch.starts, batch.sequences);
}

Matrix EncoderModel::hidden_states(const Context& context, const WholeBatch& batch,
                                   const OtherAttention& other) const {
  const Matrix residual = residual_.first(batch.size);
  // The halves share their memory, so that more of a batch stays in a GPU's cache.
  const auto part = [&](int64_t before, int64_t width) {
    const Matrix all = columns_of(branch_.first(batch.size), before * batch.size, width);
    return Matrix{all.data, all.dtype, batch.size, width, width};
  };
  const Matrix attended = part(0, model_.width);
  const Matrix qkv = part(model_.width, 3 * model_.query_width());
  const Matrix hidden = part(0, model_.mlp_width);

  // Each half of a layer branches from the residual stream and joins it again. Its norm is at one end.
  const auto branch = [&](const Norm& norm, const Projection& projection, Activation activation,
                          const Matrix& output, const Projection& next) {
    backend_.linear(context, {.input = residual,
                              .norm = model_.is_encoder ? Norm{} : norm,
                              .weight = projection.weight,
                              .bias = projection.bias,
                              .activation = activation,
                              .output = output,
                              .next_weight = next.weight});
  };
  const auto join = [&](const Matrix& input, const Projection& projection, const Norm& norm,
                        const Projection& next) {
    backend_.linear(context, {.input = input,
                              .weight = projection.weight,
                              .bias = projection.bias,
                              .accumulate = true,
                              .output = residual,
                              .next_weight = next.weight});
    if (model_.is_encoder) backend_.normalize(context, {residual, nullptr, norm, residual});
  };

  backend_.embed(context, {.table = weights_.token_embedding,
                           .tokens = batch.tokens,
                           .position_table = weights_.position_embedding,
                           .positions = batch.positions,
                           .type_table = weights_.type_embedding,
                           .types = batch.types,
                           .norm = weights_.embedding_norm,
                           .output = residual});
  for (size_t i = 0; i < model_.layers.size(); ++i) {
    const LayerWeights& layer = weights_.layers[i];
    branch(layer.attention_norm, layer.qkv, Activation::none, qkv, layer.attention_output);
    other ? other(qkv, attended) : attend(context, batch, model_.layers[i], qkv, attended);
    join(attended, layer.attention_output, layer.attention_norm, layer.mlp_input);
    branch(layer.mlp_norm, layer.mlp_input, model_.activation, hidden, layer.mlp_output);
    join(hidden, layer.mlp_output, layer.mlp_norm,
         i + 1 < model_.layers.size() ? weights_.layers[i + 1].qkv : Projection{weights_.head});
  }
  if (model_.is_encoder) return residual;
  backend_.normalize(context, {residual, nullptr, weights_.final_norm, attended});
  return attended;
}

void EncoderModel::attend(const Context& context, const WholeBatch& batch, const LayerArchitecture& form,
                          const Matrix& qkv, const Matrix& output) const {
  // Even sequences lie a stride apart, which spares the kernels looking them up.
  const auto part = [&](const Matrix& matrix, int64_t index) {
    Heads heads = heads_of(columns_of(matrix, index * model_.width, model_.width), model_.heads.head_size);
    heads.outer = batch.is_even ? batch.longest * matrix.stride : 0;
    return heads;
  };
  const Extents extents =
      batch.is_even ? Extents{.max_length = batch.longest}
                    : Extents{.starts = batch.starts, .max_length = batch.longest, .ends = batch.starts + 1};
  backend_.attention(context, {.batch = batch.sequences,
                               .shape = model_.heads,
                               .queries = part(qkv, 0),
                               .keys = part(qkv, 1),
                               .values = part(qkv, 2),
                               .output = part(output, 0),
                               .query_extents = extents,
                               .key_extents = extents,
                               .window = form.window,
                               .scale = form.scale});
}

}  // namespace tercel
