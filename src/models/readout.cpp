#include "models/readout.h"

#include <limits>

namespace tercel {
namespace {

Readout on_first_token(const Architecture& model, const std::string& layer, Activation activation) {
  return {{Pooling::first},
          {{.outputs = model.width,
            .name = layer,
            .activation = activation,
            .is_prefixed = layer == model.pooler}}};
}

Readout classifying_sequences(const Settings& config, const Architecture& model, int64_t labels) {
  const auto& [hidden, activation, output] = model.classifier;
  if (!hidden.empty()) {
    Readout readout = on_first_token(model, hidden, activation);
    readout.stages.push_back({.outputs = labels, .name = output});
    return readout;
  }
  Readout readout{{Pooling::last}, {{.outputs = labels, .name = output, .has_bias = false}}};
  if (const Settings padding = config["pad_token_id"]) {
    using Limits = std::numeric_limits<int32_t>;
    readout.trailing_padding = static_cast<int32_t>(padding.integer(Limits::min(), Limits::max()));
  }
  return readout;
}

}  // namespace

Readout Readout::for_pooler(const Architecture& model) {
  return on_first_token(model, model.pooler, Activation::tanh);
}

std::optional<Readout> Readout::for_logits(const Settings& config, const Architecture& model) {
  const auto labels = [&] {
    const auto named = std::ssize(config["id2label"].members());
    return named > 0 ? named : (config["num_labels"] | config["_num_labels"]).integer(1, kMostOutputs, 2);
  };
  if (model.saved_class.ends_with("ForSequenceClassification"))
    return classifying_sequences(config, model, labels());
  if (model.saved_class.ends_with("ForTokenClassification"))
    return Readout{.stages = {{.outputs = labels(), .name = "classifier"}}};
  if (!model.is_encoder && model.is_language_model)
    return Readout{.stages = {{Stage::Kind::language_head, model.vocabulary}}};
  return std::nullopt;
}

}  // namespace tercel
