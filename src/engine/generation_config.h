#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/settings.h"
#include "tercel/ops.h"

namespace tercel {

/// How a checkpoint's makers mean it to generate.
struct GenerationConfig {
  static GenerationConfig read(const std::filesystem::path& folder, const Settings& config);

  Sampling sampling;                ///< greedy unless `do_sample` is set, as in transformers
  std::vector<int32_t> end_tokens;  ///< all those of generation_config.json and config.json
  std::string end_token_text;       ///< the tokenizer's, which may be yet another
};

}  // namespace tercel
