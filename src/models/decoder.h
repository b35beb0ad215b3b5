#pragma once

#include <array>

#include "models/architecture.h"
#include "models/decoder_weights.h"
#include "models/kv_cache.h"

namespace tercel {

/// The tokens of one step, packed: pieces of prompts and new tokens alike. The arrays are on the device.
struct Batch {
  /// Sequences that share an attention op. Their keys' starts count tokens along `pages`.
  struct Group {
    int32_t sequences = 0;
    Extents queries;
    Extents keys;
  };

  int64_t size = 0;
  const int32_t* tokens = nullptr;  ///< as `Embed::tokens`
  const Sampled* sampled = nullptr;
  const int32_t* positions = nullptr;
  const int32_t* slots = nullptr;
  const int32_t* pages = nullptr;
  std::array<Group, 2> groups;  ///< those with one token, then the rest: each has a kernel that suits it
  int64_t outputs = 0;
  const int32_t* output_rows = nullptr;  ///< the tokens whose logits are wanted
};

/// The largest batch that a decoder must take.
struct BatchLimits {
  int64_t tokens = 0;
  int64_t outputs = 0;
  int64_t positions = 0;
};

/// A decoder-only transformer on a device, with room for its activations.
class Decoder {
 public:
  Decoder(Backend& backend, const Checkpoint& checkpoint, Architecture model, const LoadOptions& options,
          const BatchLimits& limits);

  const Architecture& model() const { return model_; }
  const DecoderWeights& weights() const { return weights_; }
  const BatchLimits& limits() const { return limits_; }

  /// For its own ops, and for sampling from its logits.
  WorkspaceLimits workspace_limits() const;

  /// Queues one pass, which appends the batch to the cache and fills `logits`.
  void forward(const Context& context, const Batch& batch, const KvCache& cache) const;
  Matrix logits(int64_t rows) const { return logits_.first(rows); }

 private:
  struct Activations {
    Activations(Backend& backend, DType dtype, int64_t rows, int64_t columns)
        : memory(backend.allocate(rows * columns * size_of(dtype))), dtype(dtype), columns(columns) {}

    Matrix first(int64_t rows) const { return {memory.data(), dtype, rows, columns, columns}; }

    Buffer memory;
    DType dtype;
    int64_t columns;
  };

  Backend& backend_;
  Architecture model_;
  BatchLimits limits_;
  DecoderWeights weights_;
  Buffer rotary_table_;
  Activations residual_;  ///< always float32: real models' outliers overflow float16 here
  Activations qkv_;
  Activations attended_;
  Activations hidden_;
  Activations logits_;
};

}  // namespace tercel
