#pragma once

#include "models/readout_runner.h"
#include "models/transformer.h"
#include "tercel/encoder.h"

namespace tercel {

/// Whole sequences, packed. The arrays are on the device.
struct WholeBatch {
  int64_t size = 0;  ///< any tokens after the last sequence affect nothing
  const int32_t* tokens = nullptr;
  const int32_t* positions = nullptr;
  const int32_t* types = nullptr;
  int32_t sequences = 0;
  const int32_t* starts = nullptr;  ///< and then where the last ends
  int32_t longest = 0;              ///< or any bound on it
  bool is_even = false;             ///< every sequence is just that long
};

/// All that the small files of a checkpoint say of a model that takes whole sequences.
struct EncoderSpec {
  /// Throws `CheckpointError` for a model that we do not run so.
  static EncoderSpec read(const std::filesystem::path& folder, const Settings& config);
  /// The same, for a caller that has already read `model` from the config.
  static EncoderSpec of(const ModelSpec& model, const std::filesystem::path& folder, const Settings& config);

  int32_t max_length() const { return transformer.positions - transformer.first_position(); }
  OutputHead head() const;

  ModelSpec transformer;
  Readout embedding;
  std::optional<Readout> logits;
};

/// A transformer on a device that keeps no cache, with room for the activations of so many tokens.
class EncoderModel {
 public:
  static constexpr int32_t kMostSequences = 2048;  ///< in a batch

  EncoderModel(Backend& backend, const Checkpoint& checkpoint, const EncoderSpec& model,
               const LoadOptions& options, int64_t tokens);

  bool is_int4() const { return weights_.int4; }
  WorkspaceLimits workspace_limits() const;

  /// Queues one pass, and returns where its result will be.
  Matrix forward(const Context& context, const WholeBatch& batch, Encoding encoding) const;

 private:
  Matrix hidden_states(const Context& context, const WholeBatch& whole) const;

  Backend& backend_;
  ModelSpec model_;
  int64_t tokens_;
  ModelWeights weights_;
  Transformer transformer_;
  Activations residual_;
  ReadoutRunner embedding_;
  ReadoutRunner logits_;
};

}  // namespace tercel
