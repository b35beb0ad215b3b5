#include "models/readout.h"

#include <limits>

namespace tercel {
namespace {

using Stage = Readout::Stage;

std::vector<Stage> stages_of(const ClassifierSpec& head, const ModelSpec& model, int64_t labels) {
  std::vector<Stage> stages;
  if (!head.hidden.empty()) {
    stages.push_back({.outputs = model.width,
                      .name = head.hidden,
                      .activation = head.activation,
                      .has_bias = head.hidden_has_bias,
                      .is_prefixed = head.hidden == model.pooler});
  }
  if (head.norm) stages.push_back({.kind = Stage::Kind::norm, .outputs = model.width, .norm = head.norm});
  stages.push_back({.outputs = labels, .name = head.output, .has_bias = head.output_has_bias});
  return stages;
}

Readout classifying_sequences(const Settings& config, const ModelSpec& model, int64_t labels) {
  const ClassifierSpec& head = model.sequence_classifier;
  Readout readout{{head.pooling}, stages_of(head, model, labels)};
  const Settings padding = config["pad_token_id"] | config["text_config"]["pad_token_id"];
  if (head.pooling == Pooling::last && padding) {
    using Limits = std::numeric_limits<int32_t>;
    readout.trailing_padding = static_cast<int32_t>(padding.integer(Limits::min(), Limits::max()));
  }
  return readout;
}

}  // namespace

Readout Readout::for_pooler(const ModelSpec& model) {
  return {
      {Pooling::first},
      {{.outputs = model.width, .name = model.pooler, .activation = Activation::tanh, .is_prefixed = true}}};
}

std::optional<Readout> Readout::for_logits(const std::filesystem::path& folder, const Settings& config,
                                           const ModelSpec& model) {
  if (auto margin = for_token_margin(folder, model)) return margin;
  if (model.is_reranker(folder, config)) {
    const Stage margin{.kind = Stage::Kind::token_margin,
                       .outputs = 1,
                       .spellings = {model.reranker->true_token, model.reranker->false_token}};
    return Readout{{Pooling::last}, {margin}};
  }
  // Each training library defines its own reward head, and running the model as an embedder would mislead.
  if (model.saved_class.ends_with("RewardModel"))
    config["architectures"].items()[0].refuse(
        "a class of transformers: a reward model must be saved as a sequence classifier");
  const auto labels = [&] {
    const auto named = std::ssize(config["id2label"].members());
    return named > 0 ? named : (config["num_labels"] | config["_num_labels"]).integer(1, kMostOutputs, 2);
  };
  if (model.saved_class.ends_with("ForSequenceClassification"))
    return classifying_sequences(config, model, labels());
  if (model.saved_class.ends_with("ForTokenClassification"))
    return Readout{.stages = stages_of(model.token_classifier, model, labels())};
  // Logits for every token fit in memory only for short contexts, which models with learned positions have.
  if (model.has_head && model.is_language_model && !model.position_embedding.empty())
    return Readout{.stages = {{Stage::Kind::language_head, model.vocabulary}}};
  return std::nullopt;
}

}  // namespace tercel
