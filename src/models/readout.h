// A readout turns the last hidden states into an embedding or into logits: a pooling, and then a list of
// stages.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "models/spec.h"

namespace tercel {

struct Readout {
  static constexpr int64_t kMostOutputs = 1 << 22;

  struct Stage {
    enum class Kind : uint8_t { product, language_head, token_margin, norm, unit_length };

    Kind kind = Kind::product;
    int64_t outputs = 0;
    std::string name;
    Activation activation = Activation::none;
    bool has_bias = true;
    bool is_prefixed = false;  ///< its name takes the transformer's `Naming::prefix`
    std::string folder;        ///< optional: the subfolder that holds its tensors
    NormSpec norm;             ///< if the kind is `norm`
    /// A `token_margin` is the next-token logit of the first of these, minus that of the second, if any.
    std::vector<int32_t> tokens;
    /// Takes the place of `tokens` if the ids must be looked up in tokenizer.json, which is slow to read.
    std::vector<std::string> spellings;

    /// The whole name of its layer.
    std::string layer(const ModelSpec& model) const {
      return is_prefixed ? model.naming.prefix + name : name;
    }
  };

  /// The pooling and stages that sentence-transformers' modules.json lists. Without that file, mean pooling.
  static Readout for_embeddings(const std::filesystem::path& folder, const ModelSpec& model);
  /// transformers' `pooler_output`: a dense layer and tanh on the first token. The model must have a pooler.
  static Readout for_pooler(const ModelSpec& model);
  /// The score of a language model that reranks, if modules.json makes it one.
  static std::optional<Readout> for_token_margin(const std::filesystem::path& folder, const ModelSpec& model);
  /// A reranker's token margin, or else the head that the config's `architectures` names, if we run that
  /// head.
  static std::optional<Readout> for_logits(const std::filesystem::path& folder, const Settings& config,
                                           const ModelSpec& model);

  int64_t pooled_width(const ModelSpec& model) const {
    return model.width * std::max<int64_t>(std::ssize(pooling), 1);
  }
  int64_t width(const ModelSpec& model) const {
    return std::min(kept, stages.empty() ? pooled_width(model) : stages.back().outputs);
  }

  std::vector<Pooling> pooling;  ///< concatenated; if empty, the result has a row for each token
  std::vector<Stage> stages;
  int64_t kept = kUnbounded;  ///< the result is truncated to this many columns
  /// A token to leave out at the end of a sequence, so that the last one which is pooled is not padding.
  std::optional<int32_t> trailing_padding;
};

}  // namespace tercel
