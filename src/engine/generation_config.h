#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "models/model_files.h"
#include "tercel/request.h"
#include "text/vocabulary.h"

namespace tercel {

/// How a checkpoint's makers mean it to generate.
struct GenerationConfig {
  /// Reads generation_config.json, or without one the same keys in config.json, as transformers does. Throws
  /// `CheckpointError` for a way of generating that Tercel lacks.
  static GenerationConfig read(const ModelFiles& files, const Settings& config);
  /// Reads the end tokens alone, and leaves the rest neutral.
  static GenerationConfig read_ends(const ModelFiles& files, const Settings& config);

  /// Adds the end tokens that only the tokenizer can name, and drops the rules for tokens that the model
  /// lacks.
  void settle(const Vocabulary& vocabulary, int32_t tokens);
  /// How long an answer may be if its request does not say. Empty if only the context limits it.
  std::optional<int32_t> most_tokens(int32_t prompt_length) const;

  Sampling sampling;                ///< greedy unless `do_sample` is set, as in transformers
  std::vector<int32_t> end_tokens;  ///< all those of generation_config.json and config.json
  std::string end_token_text;       ///< the tokenizer's, which may be yet another
  std::vector<std::string> stop;    ///< strings that end an answer as the end tokens do

  std::optional<int32_t> max_new_tokens;
  std::optional<int32_t> max_length;  ///< with the prompt
  int32_t min_new_tokens = 0;
  int32_t min_length = 0;  ///< with the prompt

  std::map<int32_t, float> biases;       ///< added to tokens' logits; minus infinity bans a token
  std::vector<int32_t> banned_at_start;  ///< as an answer's first token
};

}  // namespace tercel
