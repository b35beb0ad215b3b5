#include "checkpoint/lora.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <nlohmann/json.hpp>
#include <tuple>

#include "checkpoint/input_file.h"
#include "core/check.h"
#include "core/host.h"

namespace tercel {
namespace {

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";
constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kDownEnding = ".lora_A.weight";
constexpr std::string_view kUpEnding = ".lora_B.weight";
constexpr const char* kMergeInstead =
    "Merge the adapter with PEFT's merge_and_unload, and save the model to a new folder";

/// Keys that only concern training or where the base is, or that the tensors settle.
constexpr std::string_view kHarmlessLoraKeys[] = {"auto_mapping",        "base_model_name_or_path",
                                                  "ensure_weight_tying", "eva_config",
                                                  "exclude_modules",     "fan_in_fan_out",
                                                  "inference_mode",      "layers_pattern",
                                                  "layers_to_transform", "lora_dropout",
                                                  "megatron_core",       "peft_version",
                                                  "qalora_group_size",   "r",
                                                  "rank_pattern",        "revision",
                                                  "runtime_config",      "target_modules"};

/// The ways to start an adapter that leave the base's weights as they were.
constexpr std::string_view kPlainStarts[] = {"eva", "gaussian", "orthogonal"};

/// PEFT takes a key of `alpha_pattern` as a regular expression. We take those that are a plain name.
std::string plain_pattern(std::string key, const Settings& value) {
  for (size_t at = 0; (at = key.find("\\.", at)) != std::string::npos;) key.erase(at, 1);
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.'; };
  if (!std::all_of(key.begin() + (key.starts_with('^') ? 1 : 0), key.end(), is_plain))
    value.refuse("a module's name as its key: Tercel does not match regular expressions");
  return key;
}

/// The keys of `alpha_pattern` in the file's order, which `Settings` forgets. The first to match counts.
std::vector<std::string> alpha_keys(const std::filesystem::path& config) {
  using Json = nlohmann::json;
  std::vector<std::string> keys;
  bool is_inside = false;
  const auto note_key = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (event != Json::parse_event_t::key) return false;
    if (depth == 1) is_inside = parsed == "alpha_pattern";
    if (depth == 2 && is_inside) keys.push_back(parsed.get<std::string>());
    return false;
  };
  std::ignore =
      Json::parse(InputFile(config).text(0, Settings::kMaxBytes), note_key, /*allow_exceptions=*/false);
  return keys;
}

TensorMap read_adapter_tensors(const std::filesystem::path& folder) {
  std::error_code error;
  require<CheckpointError>(std::filesystem::exists(folder / kAdapterWeights, error) ||
                               !std::filesystem::exists(folder / "adapter_model.bin", error),
                           "{} has only a pickled adapter_model.bin, which Tercel never loads: save the "
                           "adapter again with PEFT's save_pretrained",
                           folder.string());
  return read_safetensors(folder / kAdapterWeights);
}

}  // namespace

bool LoraConfig::is_in(const std::filesystem::path& folder) {
  return static_cast<bool>(Settings::read_if_present(folder / kAdapterConfig));
}

LoraConfig::LoraConfig(const std::filesystem::path& folder) {
  const Settings config = Settings::read(folder / kAdapterConfig);
  if (config["peft_type"].text() != "LORA") config["peft_type"].expect("LORA", kMergeInstead);
  config["task_type"].expect("CAUSAL_LM", kMergeInstead);
  config["bias"].expect("none", kMergeInstead);
  if (const Settings start = config["init_lora_weights"];
      start.is_text() && std::ranges::count(kPlainStarts, start.text()) == 0)
    start.refuse(
        "a way that leaves the base's weights unchanged: convert the adapter to plain LoRA with PEFT");
  alpha_ = config["lora_alpha"].number(8);
  divides_by_root_ = config["use_rslora"].flag(false);
  if (const Settings alphas = config["alpha_pattern"]; !alphas.members().empty()) {
    for (const std::string& key : alpha_keys(folder / kAdapterConfig))
      alphas_.emplace_back(plain_pattern(key, alphas[key]), alphas[key].number());
  }

  // Each release of PEFT adds keys for variants of LoRA, which are false or empty unless they are in use.
  for (const auto& [key, value] : config.members()) {
    constexpr std::string_view kRead[] = {"alpha_pattern", "bias",      "init_lora_weights", "lora_alpha",
                                          "peft_type",     "task_type", "use_rslora"};
    if (std::ranges::count(kRead, key) + std::ranges::count(kHarmlessLoraKeys, key) == 0)
      config[key].expect("false", fmt::format("Tercel does not apply it. {}", kMergeInstead));
  }
}

double LoraConfig::scale(std::string_view module, int64_t rank) const {
  const auto matching = std::ranges::find_if(alphas_, [&](const auto& entry) {
    const std::string& pattern = entry.first;
    return pattern.starts_with('^') ? module == pattern.substr(1)
                                    : module == pattern || module.ends_with("." + pattern);
  });
  const double alpha = matching == alphas_.end() ? alpha_ : matching->second;
  return alpha / (divides_by_root_ ? std::sqrt(rank) : static_cast<double>(rank));
}

Lora::Lora(const std::filesystem::path& folder)
    : name_((folder / kAdapterWeights).string()),
      config_(folder),
      tensors_(name_, read_adapter_tensors(folder)) {
  for (const auto& [tensor, stored] : tensors_.all()) {
    require<CheckpointError>(
        tensor.starts_with(kPeftPrefix) && (tensor.ends_with(kDownEnding) || tensor.ends_with(kUpEnding)) &&
            tensor.size() > kPeftPrefix.size() + kDownEnding.size(),
        "{} has the tensor {}, and Tercel applies only the lora_A and lora_B of linear layers. {}", name_,
        quote(tensor), kMergeInstead);
    std::string module =
        tensor.substr(kPeftPrefix.size(), tensor.size() - kPeftPrefix.size() - kDownEnding.size());
    if (modules_.empty() || modules_.back() != module) modules_.push_back(std::move(module));
  }
  require<CheckpointError>(!modules_.empty(), "{} has no tensors", name_);
}

LowRankMatrix Lora::read(const std::string& module, int64_t outputs, int64_t inputs) const {
  const std::string start = std::string(kPeftPrefix) + module;
  const std::string down_name = start + std::string(kDownEnding);
  const Shape& shape = tensors_.at(down_name).shape;
  const int64_t rank = shape.empty() ? 0 : shape[0];
  require<CheckpointError>(rank >= 1 && rank <= kMaxRank, "{}: {} has rank {}, expected 1 to {}", name_,
                           module, rank, kMaxRank);
  const auto matrix = [&](const std::string& tensor, int64_t rows, int64_t columns, double scale) {
    require<CheckpointError>(tensors_.at(tensor).shape == Shape{rows, columns},
                             "{} was made for another model: in this one, {} is {} by {}", name_, module,
                             outputs, inputs);
    const auto values = allocate_shared<float>(rows * columns);
    std::ranges::transform(tensors_.floats(tensor, {rows, columns}), values.get(),
                           [&](float value) { return static_cast<float>(value * scale); });
    return DenseMatrix{rows, columns, DType::float32, std::reinterpret_pointer_cast<const std::byte>(values)};
  };
  DenseMatrix down = matrix(down_name, rank, inputs, 1);
  return {std::move(down),
          matrix(start + std::string(kUpEnding), outputs, rank, config_.scale(module, rank))};
}

void refuse_adapter(const std::filesystem::path& folder, std::string_view purpose) {
  require<CheckpointError>(!LoraConfig::is_in(folder),
                           "{} has an adapter_config.json, and {} takes no adapter. {}", folder.string(),
                           purpose, kMergeInstead);
}

}  // namespace tercel
