#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/tensors.h"
#include "core/adapter_ops.h"

namespace tercel {

/// The adapter_config.json of a LoRA adapter that PEFT saved.
class LoraConfig {
 public:
  static bool is_in(const std::filesystem::path& folder);

  /// Throws `CheckpointError` for any other kind of adapter, and for any setting that we do not apply.
  explicit LoraConfig(const std::filesystem::path& folder);

  /// The factor on a module's change.
  double scale(std::string_view module, int64_t rank) const;

 private:
  double alpha_;
  std::vector<std::pair<std::string, double>> alphas_;  ///< by the end of a module's name, or ^ and all of it
  bool divides_by_root_;
};

/// A LoRA adapter's folder.
class Lora {
 public:
  static constexpr int64_t kMaxRank = 512;

  explicit Lora(const std::filesystem::path& folder);

  const std::string& name() const { return name_; }
  /// Those that it changes, by their names in the model that was trained.
  const std::vector<std::string>& modules() const { return modules_; }
  /// In float32, with the scale applied to `up`.
  LowRankMatrix read(const std::string& module, int64_t outputs, int64_t inputs) const;

 private:
  std::string name_;
  LoraConfig config_;
  Tensors tensors_;
  std::vector<std::string> modules_;
};

/// Throws `CheckpointError` if the folder has an adapter, without which its weights are another model.
void refuse_adapter(const std::filesystem::path& folder, std::string_view purpose);

}  // namespace tercel
