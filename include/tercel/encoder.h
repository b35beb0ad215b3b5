#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tercel/backend.h"

namespace tercel {

struct EncoderOptions {
  std::string device = "auto";  ///< see `open_backend`
  int threads = 0;
  std::optional<DType> dtype;  ///< on a GPU, as for an `Engine`; a CPU always computes in float32
  Quantization quantize = Quantization::none;
  std::optional<int32_t> batch_tokens;  ///< in one pass, unless a single sequence is longer

  /// Called on the loading thread with the share of the weights loaded. It may throw to stop the load.
  std::function<void(double)> on_progress;
};

/// What a model's logits are of.
enum class OutputHead : uint8_t { none, sequence_labels, token_labels, next_token };

struct EncoderInfo {
  std::string family;
  DeviceInfo device;
  DType dtype = DType::float32;
  std::string quantization;  ///< the commonest type of quantized matrix, such as "int4" or "Q4_K", if any
  int32_t vocabulary = 0;
  int32_t token_types = 0;  ///< 0 if the model ignores them
  int32_t max_length = 0;   ///< of a sequence, as far as the model has positions
  int32_t batch_tokens = 0;
  int32_t width = 0;  ///< of the hidden states
  int32_t embedding_width = 0;
  OutputHead head = OutputHead::none;
  int32_t logits_width = 0;
};

struct EncoderInput {
  std::vector<int32_t> tokens;
  std::vector<int32_t> types;  ///< optional: without it, all are 0
  std::vector<uint8_t> mask;   ///< optional: 0 marks padding, which keeps its position and is never computed
};

enum class Encoding : uint8_t { hidden_states, embedding, logits };

/// A row for each sequence; or, of hidden states and of tokens' logits, for each token that is not padding.
struct Encoded {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<float> values;
};

/// Runs whole sequences through an embedding model, a classifier or a reranker. Any thread may call it, and
/// their passes take turns.
class Encoder {
 public:
  /// Loads a folder in Hugging Face's layout, with sentence-transformers' stages if it has any.
  explicit Encoder(const std::filesystem::path& checkpoint, const EncoderOptions& options = {});
  ~Encoder();

  const EncoderInfo& info() const;

  /// Throws `InvalidArgument` if `encode` would.
  void check(std::span<const EncoderInput> inputs, Encoding encoding) const;
  /// Takes any number of sequences, in as many passes as they need. After each it calls `on_progress` with
  /// the number that are done, which may throw to stop the rest.
  Encoded encode(std::span<const EncoderInput> inputs, Encoding encoding,
                 const std::function<void(int64_t)>& on_progress = {});

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tercel
