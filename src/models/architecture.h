// What a transformer is made of, and what its tensors are called. Each family fills this in from its config.
#pragma once

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/settings.h"
#include "models/rotary.h"
#include "tercel/attention.h"

namespace tercel {

/// Linear layers that read the same input, and so become one product.
struct ProjectionNames {
  struct Part {
    std::string name;
    int64_t outputs;
  };

  std::vector<Part> parts;
  int64_t inputs = 0;
  bool has_bias = false;
};

struct LayerArchitecture {
  std::string attention_norm;
  ProjectionNames qkv;
  std::string query_norm;  ///< empty if heads are not normed
  std::string key_norm;
  Window window;
  float scale = 0;
  ProjectionNames attention_output;
  std::string mlp_norm;
  ProjectionNames mlp_input;  ///< two parts are a gate and what it gates
  ProjectionNames mlp_output;

  /// In the order in which they run.
  std::array<const ProjectionNames*, 4> projections() const {
    return {&qkv, &attention_output, &mlp_input, &mlp_output};
  }
};

/// The head that gives a whole sequence its labels.
struct ClassifierNames {
  std::string hidden;  ///< a layer on the first token; without one, the output layer reads the last token
  Activation activation = Activation::none;
  std::string output;
};

struct Architecture {
  static constexpr const char* kHead = "lm_head";

  /// Throws `CheckpointError` for a family or a setting that we do not run.
  static Architecture read(const Settings& config);
  /// Likewise, and for a model that was not made to generate text.
  static Architecture read_decoder(const std::filesystem::path& folder, const Settings& config);

  /// What the model is for, in words. Empty if it was made to generate text.
  std::string other_purpose(const std::filesystem::path& folder) const;

  std::string family;
  std::string saved_class;  ///< of transformers, such as LlamaForCausalLM; empty if the config names none
  bool is_language_model = false;  ///< that class predicts the next token
  bool is_encoder = false;  ///< a layer's norms follow its additions to the residual, and nothing is causal
  int32_t vocabulary = 0;
  int32_t width = 0;
  int32_t mlp_width = 0;
  int32_t positions = 0;
  int32_t token_types = 0;
  /// RoBERTa's. It takes its own id as its position, and the other tokens count up from there.
  std::optional<int32_t> padding_token;
  HeadShape heads;
  RotaryFrequencies rotary;
  Norm::Kind norm = Norm::Kind::rms;
  float norm_epsilon = 0;
  Activation activation = Activation::silu;
  DType dtype = DType::float32;  ///< in which the config says that it was saved

  std::string prefix;       ///< starts every name but the head's, in most files
  bool transposed = false;  ///< the layers' dense weights are stored as [inputs, outputs]
  std::string token_embedding;
  std::string position_embedding;  ///< empty if there is none
  std::string type_embedding;      ///< likewise
  std::string embedding_norm;      ///< only in an encoder
  std::vector<LayerArchitecture> layers;
  std::string final_norm;          ///< only in a decoder
  std::string head;                ///< empty if it is tied to the token embedding
  bool is_stored_as_head = false;  ///< the file has the tied matrix only under the head's name
  std::string pooler;              ///< BERT's layer on the first token; empty if there is none
  ClassifierNames classifier;
  std::vector<std::string> spare_heads;  ///< for other tasks, which a file may hold without harm

  /// The whole name of the token embedding.
  std::string token_table() const { return is_stored_as_head ? kHead : prefix + token_embedding; }
  int32_t first_position() const { return padding_token ? *padding_token + 1 : 0; }
  int64_t query_width() const { return int64_t{heads.query_heads} * heads.head_size; }
  int64_t widest_input() const { return std::max<int64_t>({width, mlp_width, query_width()}); }
  int64_t kv_width() const { return int64_t{heads.kv_heads} * heads.head_size; }
};

}  // namespace tercel
