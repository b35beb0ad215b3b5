// GPTQ checkpoints. A layer is `qweight` [inputs / 8, outputs], `qzeros` [groups, outputs / 8], `scales`
// [groups, outputs], and perhaps `g_idx` [inputs], the group of each input.
#pragma once

#include <optional>
#include <string>

#include "checkpoint/settings.h"
#include "checkpoint/tensors.h"

namespace tercel {

struct GptqSettings {
  int64_t group_size = 0;  ///< 0 for a whole column
  bool symmetric = true;
  bool zeros_less_one = true;  ///< version 1 of the format stores each zero minus one

  /// Empty if the checkpoint is not quantized. Throws if it is, in a way that we do not read.
  static std::optional<GptqSettings> read(const Settings& config, const std::filesystem::path& folder);
};

Int4Matrix read_gptq(const Tensors& tensors, const GptqSettings& settings, const std::string& layer,
                     int64_t outputs, int64_t inputs);

}  // namespace tercel
