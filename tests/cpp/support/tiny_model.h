#pragma once

#include <nlohmann/json.hpp>

#include "models/random_checkpoint.h"
#include "support/files.h"

namespace tercel::testing {

/// A checkpoint with random weights: a Qwen2 with a GQA ratio of 7, but for the `changes` to its config.
class TinyModel : public TemporaryFolder {
 public:
  static constexpr int32_t kVocabulary = 200;
  static constexpr const char* kGptq =
      R"({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32}})";

  explicit TinyModel(const char* changes = "{}") {
    nlohmann::json config = {{"model_type", "qwen2"},     {"num_hidden_layers", 2},
                             {"hidden_size", 112},        {"intermediate_size", 96},
                             {"num_attention_heads", 7},  {"num_key_value_heads", 1},
                             {"vocab_size", kVocabulary}, {"max_position_embeddings", 256}};
    config.merge_patch(nlohmann::json::parse(changes));
    write("config.json", config.dump());
    write_random_weights(path(), 1);
  }
};

}  // namespace tercel::testing
