// What turns hidden states into an embedding, or into the logits of some labels.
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
    bool is_prefixed = false;  ///< its name starts as the transformer's own do
    std::string folder;        ///< optional: within the checkpoint's, where its tensors are
    NormSpec norm;             ///< of a stage of that kind
    /// A token margin is the logit of the first of these as the next token, less that of the second, if any.
    std::vector<int32_t> tokens;

    /// The whole name of its layer.
    std::string layer(const ModelSpec& model) const {
      return is_prefixed ? model.naming.prefix + name : name;
    }
  };

  /// The stages that sentence-transformers' modules.json lists. Without that file, the mean.
  static Readout for_embeddings(const std::filesystem::path& folder, const ModelSpec& model);
  /// BERT's own summary of a sequence, from its first token. The model must have a pooler.
  static Readout for_pooler(const ModelSpec& model);
  /// The score of a language model that reranks, if modules.json makes it one.
  static std::optional<Readout> for_token_margin(const std::filesystem::path& folder, const ModelSpec& model);
  /// That, or else the head that the config's `architectures` names, if it is one that we run.
  static std::optional<Readout> for_logits(const std::filesystem::path& folder, const Settings& config,
                                           const ModelSpec& model);

  int64_t pooled_width(const ModelSpec& model) const {
    return model.width * std::max<int64_t>(std::ssize(pooling), 1);
  }
  int64_t width(const ModelSpec& model) const {
    return std::min(kept, stages.empty() ? pooled_width(model) : stages.back().outputs);
  }

  std::vector<Pooling> pooling;  ///< side by side; none keeps a row for each token
  std::vector<Stage> stages;
  int64_t kept = kUnbounded;  ///< of the last one's outputs
  /// A token to leave out at the end of a sequence, so that the last one which is pooled is not padding.
  std::optional<int32_t> trailing_padding;
};

}  // namespace tercel
