// Reads the stages of a sentence-transformers model. Any key of theirs that is not known here is refused.
#include <algorithm>

#include "core/check.h"
#include "models/readout.h"

namespace tercel {
namespace {

constexpr size_t kMostModules = 16;

struct PoolingName {
  Pooling pooling;
  std::string_view name;
  std::string_view old_flag;
};

/// In the order in which sentence-transformers concatenates the poolings that the old flags turn on.
constexpr PoolingName kPoolingNames[] = {
    {Pooling::first, "cls", "pooling_mode_cls_token"},
    {Pooling::max, "max", "pooling_mode_max_tokens"},
    {Pooling::mean, "mean", "pooling_mode_mean_tokens"},
    {Pooling::sum_over_root, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
    {Pooling::weighted_mean, "weightedmean", "pooling_mode_weightedmean_tokens"},
    {Pooling::last, "lasttoken", "pooling_mode_lasttoken"}};

constexpr const char* kSentenceEmbedding = "sentence_embedding";
constexpr const char* kCausalLogits = "causal_logits";

std::vector<Pooling> read_pooling(const Settings& config) {
  std::vector<Pooling> pooling;
  for (const PoolingName& mode : kPoolingNames) {
    if (config[mode.old_flag].flag(false)) pooling.push_back(mode.pooling);
  }
  if (const Settings modes = config["pooling_mode"]) {
    pooling.clear();
    for (const Settings& mode : modes.is_list() ? modes.items() : std::vector{modes}) {
      const auto* found = std::ranges::find(kPoolingNames, mode.text(), &PoolingName::name);
      if (found == std::end(kPoolingNames))
        mode.refuse("cls, max, mean, mean_sqrt_len_tokens, weightedmean or lasttoken");
      pooling.push_back(found->pooling);
    }
    if (pooling.size() > std::size(kPoolingNames)) modes.refuse("each mode once at most");
  }
  // The dimensions repeat the transformer's width. `include_prompt` is checked in Python, where prompts are
  // added.
  constexpr std::string_view kElsewhere[] = {"embedding_dimension", "include_prompt",
                                             "word_embedding_dimension"};
  config.refuse_unread(kElsewhere);
  return pooling.empty() ? std::vector{Pooling::mean} : pooling;
}

/// The bare name of a Python class in `package`. Its module is ignored, since that changes between versions.
std::string class_of(const Settings& value, std::string_view package,
                     std::optional<std::string_view> fallback = {}) {
  const std::string name = value.text(fallback);
  if (name.find('.') != std::string::npos && !name.starts_with(fmt::format("{}.", package)))
    value.refuse(fmt::format("a class of {}: Tercel does not run other code", package));
  return name.substr(name.rfind('.') + 1);
}

/// A module after the pooling must have the sentence embedding as both its input and its output.
void check_stage(const Settings& config) {
  for (const char* key : {"module_input_name", "module_output_name"}) config[key].expect(kSentenceEmbedding);
  constexpr std::string_view kInTensors[] = {"in_features"};
  config.refuse_unread(kInTensors);
}

Readout::Stage read_dense(const Settings& config, std::string folder) {
  config["use_residual"].expect("false");
  using enum Activation;
  constexpr std::pair<std::string_view, Activation> kNames[] = {
      {"Identity", none}, {"Tanh", tanh}, {"ReLU", relu}, {"GELU", gelu}, {"SiLU", silu}};
  const Settings function = config["activation_function"];
  const auto* found = std::ranges::find(kNames, class_of(function, "torch", "Tanh"),
                                        [](const auto& entry) { return entry.first; });
  if (found == std::end(kNames)) function.refuse("Identity, Tanh, ReLU, GELU or SiLU");
  Readout::Stage stage{.outputs = config["out_features"].integer(1, Readout::kMostOutputs),
                       .name = "linear",
                       .activation = found->second,
                       .has_bias = config["bias"].flag(true),
                       .folder = std::move(folder)};
  check_stage(config);
  return stage;
}

std::string folder_of(const Settings& module) {
  std::string name = module["path"].text();
  if (name.empty() || name == ".." || name.find_first_of(std::string_view("/\n\0", 3)) != std::string::npos)
    module["path"].refuse("a folder within the model's");
  return name;
}

/// The Transformer module's settings. Early versions of sentence-transformers gave the file other names, and
/// it still tries each of them for a model of any family.
Settings transformer_settings(const std::filesystem::path& folder) {
  for (const char* name :
       {"sentence_bert_config.json", "sentence_roberta_config.json", "sentence_distilbert_config.json",
        "sentence_camembert_config.json", "sentence_albert_config.json", "sentence_xlm-roberta_config.json",
        "sentence_xlnet_config.json"}) {
    Settings settings = Settings::read_if_present(folder / name);
    if (!settings.is_empty()) return settings;
  }
  return {};
}

/// What the Transformer module hands to the next.
enum class Handed : uint8_t { token_states, pooler_output, scores, next_token_logits };

/// Returns the name of the model's output that the module takes. A chat template, which turns a text into a
/// `message`, changes only the ids, so that input must take the same output.
Settings read_modalities(const Settings& modalities) {
  const Settings text = modalities["text"];
  const Settings message = modalities["message"];
  Settings output = text["method_output_name"] | message["method_output_name"];
  for (const Settings& input : {text, message}) {
    input["method"].expect("forward");
    if (output.is_text()) input["method_output_name"].expect(output.text());
  }
  message["format"].expect("flat", "Tercel gives a chat template each message's content as text");
  for (const Settings& level : {text, message, modalities}) level.refuse_unread();
  return output;
}

/// Reads the keys that choose the Transformer module's output. Those that prepare its text are read in
/// Python.
Handed read_transformer(const Settings& settings, const ModelSpec& model) {
  constexpr std::string_view kLoading[] = {"attn_implementation", "dtype", "torch_dtype",
                                           "trust_remote_code"};
  for (const char* key : {"config_args", "config_kwargs", "model_args", "model_kwargs"})
    settings[key].refuse_unread(kLoading);

  const Settings output = read_modalities(settings["modality_config"]);
  const Settings name = settings["module_output_name"];
  if (settings["transformer_task"].text("") == "text-generation") {
    if (model.is_encoder || !model.is_language_model)
      settings["transformer_task"].refuse(
          "feature-extraction, as the config's architectures names no language model");
    output.expect("logits");
    name.expect(kCausalLogits);
    return Handed::next_token_logits;
  }
  if (settings["transformer_task"].text("") == "sequence-classification") {
    if (!model.saved_class.ends_with("ForSequenceClassification"))
      settings["transformer_task"].refuse(
          "feature-extraction, as the config's architectures names no classifier");
    output.expect("logits");
    name.expect("scores");
    return Handed::scores;
  }
  settings["transformer_task"].expect("feature-extraction");
  if (output.is_text() && output.text() == "pooler_output" && !model.pooler.empty()) {
    name.expect(kSentenceEmbedding);
    return Handed::pooler_output;
  }
  output.expect("last_hidden_state");
  name.expect("token_embeddings");
  return Handed::token_states;
}

Readout::Stage read_logit_score(const Settings& config, const ModelSpec& model) {
  require<CheckpointError>(model.logit_softcap == 0,
                           "Tercel cannot apply a LogitScore module to a model with final_logit_softcapping");
  Readout::Stage stage{.kind = Readout::Stage::Kind::token_margin, .outputs = 1};
  const auto add = [&](const Settings& token) {
    stage.tokens.push_back(static_cast<int32_t>(token.integer(0, model.vocabulary - 1)));
  };
  add(config["true_token_id"]);
  if (const Settings token = config["false_token_id"]) add(token);
  config["module_input_name"].expect(kCausalLogits);
  config.refuse_unread();
  return stage;
}

Settings list_of_modules(const std::filesystem::path& folder) {
  return Settings::read_if_present(folder / "modules.json", Settings::Root::list);
}

}  // namespace

std::optional<Readout> Readout::for_token_margin(const std::filesystem::path& folder,
                                                 const ModelSpec& model) {
  const Settings list = list_of_modules(folder);
  if (!list || read_transformer(transformer_settings(folder), model) != Handed::next_token_logits)
    return std::nullopt;
  const std::vector<Settings> modules = list.items();
  require<CheckpointError>(modules.size() == 2,
                           "modules.json has {} modules, expected a language model and its LogitScore",
                           modules.size());
  return Readout{{Pooling::last},
                 {read_logit_score(Settings::read(folder / folder_of(modules[1]) / "config.json"), model)}};
}

Readout Readout::for_embeddings(const std::filesystem::path& folder, const ModelSpec& model) {
  const Settings list = list_of_modules(folder);
  const std::vector<Settings> modules = list.items();
  require<CheckpointError>(modules.size() <= kMostModules, "modules.json has {} modules, and the limit is {}",
                           modules.size(), kMostModules);

  const Handed handed = list ? read_transformer(transformer_settings(folder), model) : Handed::token_states;
  Readout readout = handed == Handed::pooler_output ? for_pooler(model) : Readout{{Pooling::mean}};
  for (size_t i = 0; i < modules.size(); ++i) {
    const Settings& module = modules[i];
    const std::string type = class_of(module["type"], "sentence_transformers");
    const auto file = [&] { return folder / folder_of(module) / "config.json"; };
    if (i == 0) {
      if (type != "Transformer") module["type"].refuse("Transformer");
      if (!module["path"].is_empty()) module["path"].refuse("the model's own folder");
    } else if (handed == Handed::scores) {
      module["type"].refuse("no module after a classifier");
    } else if (handed == Handed::next_token_logits) {
      if (type != "LogitScore") module["type"].refuse("LogitScore");
      read_logit_score(Settings::read(file()), model);  // only to validate it: embeddings do not use it
    } else if (i == 1 && handed == Handed::token_states) {
      if (type != "Pooling") module["type"].refuse("Pooling");
      readout.pooling = read_pooling(Settings::read(file()));
    } else if (type == "Dense") {
      readout.stages.push_back(read_dense(Settings::read(file()), folder_of(module)));
    } else if (type == "Normalize") {
      if (!module["path"].is_empty()) check_stage(Settings::read_if_present(file()));
      readout.stages.push_back({Stage::Kind::unit_length, readout.width(model)});
    } else {
      module["type"].refuse("Dense or Normalize");
    }
    constexpr std::string_view kLabels[] = {"idx", "name"};
    module.refuse_unread(kLabels);
  }
  readout.kept =
      Settings::read_if_present(folder / "config_sentence_transformers.json")["truncate_dim"].integer(
          1, kUnbounded, kUnbounded);
  return readout;
}

}  // namespace tercel
