#include "models/readout.h"

#include "core/check.h"

namespace tercel {
namespace {

using Kind = Readout::Stage::Kind;

constexpr int64_t kMostOutputs = 1 << 22;
constexpr size_t kMostModules = 16;

struct PoolingName {
  Pooling pooling;
  std::string_view name;
  std::string_view old_flag;
};

/// In the order in which the old flags join their results.
constexpr PoolingName kPoolingNames[] = {
    {Pooling::first, "cls", "pooling_mode_cls_token"},
    {Pooling::max, "max", "pooling_mode_max_tokens"},
    {Pooling::mean, "mean", "pooling_mode_mean_tokens"},
    {Pooling::sum_over_root, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
    {Pooling::weighted_mean, "weightedmean", "pooling_mode_weightedmean_tokens"},
    {Pooling::last, "lasttoken", "pooling_mode_lasttoken"}};

std::vector<Pooling> read_pooling(const Settings& config) {
  std::vector<Pooling> pooling;
  if (const Settings modes = config["pooling_mode"]) {
    for (const Settings& mode : modes.is_list() ? modes.items() : std::vector{modes}) {
      const auto* found = std::ranges::find(kPoolingNames, mode.text(), &PoolingName::name);
      if (found == std::end(kPoolingNames))
        mode.refuse("cls, max, mean, mean_sqrt_len_tokens, weightedmean or lasttoken");
      pooling.push_back(found->pooling);
    }
    if (pooling.size() > std::size(kPoolingNames)) modes.refuse("each mode once at most");
  } else {
    for (const PoolingName& mode : kPoolingNames) {
      if (config[mode.old_flag].flag(false)) pooling.push_back(mode.pooling);
    }
  }
  return pooling.empty() ? std::vector{Pooling::mean} : pooling;
}

/// The name of a Python class, whose package has changed over the years.
std::string class_of(const Settings& value, std::optional<std::string_view> fallback = {}) {
  const std::string name = value.text(fallback);
  return name.substr(name.rfind('.') + 1);
}

Readout::Stage read_dense(const Settings& config, std::string folder) {
  if (config["use_residual"].flag(false)) config["use_residual"].refuse("false");
  using enum Activation;
  constexpr std::pair<std::string_view, Activation> kNames[] = {
      {"Identity", none}, {"Tanh", tanh}, {"ReLU", relu}, {"GELU", gelu}, {"SiLU", silu}};
  const Settings function = config["activation_function"];
  const auto* found =
      std::ranges::find(kNames, class_of(function, "Tanh"), [](const auto& entry) { return entry.first; });
  if (found == std::end(kNames)) function.refuse("Identity, Tanh, ReLU, GELU or SiLU");
  return {.outputs = config["out_features"].integer(1, kMostOutputs),
          .name = "linear",
          .activation = found->second,
          .has_bias = config["bias"].flag(true),
          .folder = std::move(folder)};
}

std::string folder_of(const Settings& module) {
  std::string name = module["path"].text();
  if (name.empty() || name == ".." || name.find_first_of(std::string_view("/\n\0", 3)) != std::string::npos)
    module["path"].refuse("a folder within the model's");
  return name;
}

Readout classifying_sequences(const Architecture& model, int64_t labels) {
  const auto on_first_token = [&](const char* hidden, Activation activation, const char* output) {
    return Readout{{Pooling::first},
                   {{.outputs = model.width,
                     .name = hidden,
                     .activation = activation,
                     .is_prefixed = model.family == "bert"},
                    {.outputs = labels, .name = output}}};
  };
  if (model.family == "gpt2")
    return {{Pooling::last}, {{.outputs = labels, .name = "score", .has_bias = false}}};
  if (model.family == "bert") return on_first_token("pooler.dense", Activation::tanh, "classifier");
  if (model.family == "distilbert") return on_first_token("pre_classifier", Activation::relu, "classifier");
  return on_first_token("classifier.dense", Activation::tanh, "classifier.out_proj");
}

}  // namespace

Readout Readout::for_embeddings(const std::filesystem::path& folder, const Architecture& model) {
  const Settings list = Settings::read_if_present(folder / "modules.json", Settings::Root::list);
  const std::vector<Settings> modules = list.items();
  require<CheckpointError>(modules.size() <= kMostModules, "modules.json has {} modules, and the limit is {}",
                           modules.size(), kMostModules);

  Readout readout{{Pooling::mean}};
  for (size_t i = 0; i < modules.size(); ++i) {
    const Settings& module = modules[i];
    const std::string type = class_of(module["type"]);
    const auto config = [&] { return Settings::read(folder / folder_of(module) / "config.json"); };
    if (i == 0 && type == "Transformer") {
      if (!module["path"].text("").empty()) module["path"].refuse("the model's own folder");
    } else if (i == 1 && type == "Pooling") {
      readout.pooling = read_pooling(config());
    } else if (i > 1 && type == "Dense") {
      readout.stages.push_back(read_dense(config(), folder_of(module)));
    } else if (i > 1 && type == "Normalize") {
      readout.stages.push_back({Kind::unit_length, readout.width(model)});
    } else {
      module["type"].refuse(i == 0 ? "Transformer" : i == 1 ? "Pooling" : "Dense or Normalize");
    }
  }
  readout.kept =
      Settings::read_if_present(folder / "config_sentence_transformers.json")["truncate_dim"].integer(
          1, kUnbounded, kUnbounded);
  return readout;
}

std::optional<Readout> Readout::for_logits(const Settings& config, const Architecture& model) {
  const auto classes = config["architectures"].items();
  const std::string name = classes.empty() ? "" : classes[0].text();
  const auto labels = [&] {
    const auto named = std::ssize(config["id2label"].members());
    return named > 0 ? named : (config["num_labels"] | config["_num_labels"]).integer(1, kMostOutputs, 2);
  };
  if (name.ends_with("ForSequenceClassification")) return classifying_sequences(model, labels());
  if (name.ends_with("ForTokenClassification"))
    return Readout{.stages = {{.outputs = labels(), .name = "classifier"}}};
  if (!model.is_encoder) return Readout{.stages = {{Kind::language_head, model.vocabulary}}};
  return std::nullopt;
}

}  // namespace tercel
