#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "checkpoint/quantization.h"
#include "checkpoint/settings.h"
#include "checkpoint/tensors.h"

namespace tercel {

/// The weights in a Hugging Face folder, whatever they are quantized with.
class Checkpoint {
 public:
  Checkpoint(const std::filesystem::path& folder, const Settings& config)
      : folder_(folder), quantization_(QuantizationConfig::read(config, folder)), tensors_(folder) {}

  const std::filesystem::path& folder() const { return folder_; }
  const Tensors& tensors() const { return tensors_; }
  bool is_quantized() const { return quantization_.has_value(); }

  /// A layer's weight. `transposed` says that a dense one is stored as [inputs, outputs].
  HostMatrix matrix(const std::string& layer, int64_t outputs, int64_t inputs, bool transposed = false) const;

 private:
  std::filesystem::path folder_;
  std::optional<QuantizationConfig> quantization_;
  Tensors tensors_;
};

}  // namespace tercel
