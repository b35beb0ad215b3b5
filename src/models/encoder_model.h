#pragma once

#include "models/readout_runner.h"
#include "models/transformer.h"
#include "tercel/encoder.h"

namespace tercel {

/// A batch of whole sequences, packed end to end with no padding. The arrays are on the device.
struct WholeBatch {
  int64_t size = 0;  ///< in tokens; any that follow the last sequence affect no result
  const int32_t* tokens = nullptr;
  const int32_t* positions = nullptr;
  const int32_t* types = nullptr;
  int32_t sequences = 0;
  const int32_t* starts = nullptr;  ///< [sequences + 1] offsets, like FlashAttention's cu_seqlens
  int32_t longest = 0;              ///< the longest sequence's length, or an upper bound on it
  bool is_even = false;             ///< every sequence has exactly `longest` tokens
};

/// A model that embeds, classifies or reranks: its transformer and its readouts, as its config files describe
/// them.
struct EncoderSpec {
  /// Throws `CheckpointError` for a model that cannot run as an encoder.
  static EncoderSpec read(const std::filesystem::path& folder, const Settings& config);
  /// The same, for a caller that has already read `model` from the config.
  static EncoderSpec of(const ModelSpec& model, const std::filesystem::path& folder, const Settings& config);

  int32_t max_length() const { return transformer.positions - transformer.first_position(); }
  OutputHead head() const;

  ModelSpec transformer;
  Readout embedding;
  std::optional<Readout> logits;
};

/// An encoder on a device. It has no KV cache, and its activation buffers hold a batch of at most `tokens`.
class EncoderModel {
 public:
  static constexpr int32_t kMostSequences = 2048;  ///< in a batch

  EncoderModel(Backend& backend, const Checkpoint& checkpoint, const EncoderSpec& model,
               const LoadOptions& options, int64_t tokens);

  const std::string& quantization() const { return weights_.quantization; }
  WorkspaceLimits workspace_limits() const;

  /// Queues one forward pass, and returns the matrix that will hold its result.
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
