#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "checkpoint/gptq.h"
#include "checkpoint/settings.h"
#include "checkpoint/tensors.h"

namespace tercel {

/// The weights in a Hugging Face folder, whatever they are quantized with.
class Checkpoint {
 public:
  Checkpoint(const std::filesystem::path& folder, const Settings& config)
      : gptq_(GptqSettings::read(config, folder)), tensors_(folder) {}

  const Tensors& tensors() const { return tensors_; }

  /// A layer's weight. `transposed` says that a dense one is stored as [inputs, outputs].
  HostMatrix matrix(const std::string& layer, int64_t outputs, int64_t inputs, bool transposed = false) const;

 private:
  std::optional<GptqSettings> gptq_;
  Tensors tensors_;
};

}  // namespace tercel
