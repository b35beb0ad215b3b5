#pragma once

#include <variant>

#include "models/encoder_model.h"

namespace tercel {

/// A checkpoint of either kind, for callers that take whichever they are given. A decoder generates text. An
/// encoder embeds, classifies or reranks, even if its attention is causal.
struct CheckpointSpec {
  /// Reads no weights. Throws `CheckpointError` for a model that cannot run as the kind that it is.
  static CheckpointSpec read(const std::filesystem::path& folder, const Settings& config);

  bool is_encoder() const { return std::holds_alternative<EncoderSpec>(model); }
  const ModelSpec& transformer() const {
    return is_encoder() ? std::get<EncoderSpec>(model).transformer : std::get<ModelSpec>(model);
  }

  std::variant<ModelSpec, EncoderSpec> model;
};

}  // namespace tercel
