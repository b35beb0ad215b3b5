#pragma once

#include <optional>

#include "models/families/common.h"

namespace tercel::families {

/// How a relative of Llama differs from it.
struct LlamaVariant {
  // What transformers takes for a key that the config leaves out.
  int32_t positions = 2048;
  std::optional<int32_t> kv_heads;   ///< by default, one for each query head
  std::optional<int32_t> head_size;  ///< by default, the heads divide the width

  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool norms_heads = false;  ///< each head of the queries and keys, before it is rotated

  int32_t window = 0;         ///< the length of a sliding layer's window; 0 if no layer slides
  int32_t first_sliding = 0;  ///< the layers from this one on slide, unless `layer_types` says which do
};

void describe_like_llama(const Settings& config, const LlamaVariant& variant, Architecture& model);

/// A window that is not mentioned is 4096 long. One that is null is none.
inline int32_t read_window(const Settings& config) {
  return static_cast<int32_t>(
      config["sliding_window"].integer(0, kMaxPositions, config.has("sliding_window") ? 0 : 4096));
}

}  // namespace tercel::families
