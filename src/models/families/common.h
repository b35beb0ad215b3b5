// What several families read alike.
#pragma once

#include <optional>
#include <string_view>

#include "models/architecture.h"

namespace tercel::families {

constexpr int32_t kMaxLayers = 1024;
constexpr int32_t kMaxHeads = 1024;
constexpr int32_t kMaxPositions = 1 << 24;

int32_t read_size(const Settings& value, std::optional<int64_t> fallback = {}, int32_t most = 1 << 22);
Activation read_activation(const Settings& value, std::string_view fallback);

/// Causal, over the last `length` tokens with the query's own, or over all if that is 0.
inline Window causal(int32_t length) { return {.left = length > 0 ? length - 1 : kUnbounded, .right = 0}; }

/// For the families with no window. transformers' cache obeys `sliding_window` in them too, while its masks
/// do not, so past that length there is no one right answer. The model must have its positions.
void refuse_stray_window(const Settings& config, const Architecture& model);

/// For the families whose heads divide the width among them.
void describe_heads(const Settings& width, const Settings& count, Architecture& model);

/// What the parts of an encoder's layer are called.
struct EncoderNames {
  const char *layers, *query, *key, *value, *attention_output, *attention_norm, *mlp_input, *mlp_output,
      *mlp_norm;
};

/// BERT's embeddings and layers. The model must have its widths and heads.
void describe_encoder(const Settings& config, const Settings& layers, const EncoderNames& names,
                      Architecture& model);

}  // namespace tercel::families
