// What a transformer is made of, and what its tensors are called. Each family fills this in from its config.
#pragma once

#include <algorithm>
#include <array>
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

struct Architecture {
  /// Throws `CheckpointError` for a family or a setting that we do not run.
  static Architecture read(const Settings& config);
  /// Likewise, and for a model that cannot generate text.
  static Architecture read_decoder(const Settings& config);

  std::string family;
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
  std::string final_norm;  ///< only in a decoder
  std::string head;        ///< empty if it is tied to the token embedding

  int32_t first_position() const { return padding_token ? *padding_token + 1 : 0; }
  int64_t query_width() const { return int64_t{heads.query_heads} * heads.head_size; }
  int64_t widest_input() const { return std::max<int64_t>({width, mlp_width, query_width()}); }
  int64_t kv_width() const { return int64_t{heads.kv_heads} * heads.head_size; }
};

}  // namespace tercel
