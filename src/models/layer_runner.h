#pragma once

#include <array>
#include <vector>

#include "cache/kv_cache.h"
#include "models/activations.h"
#include "models/architecture.h"
#include "models/model_weights.h"

namespace tercel {

/// The tokens of one step, packed: pieces of prompts and new tokens alike. The arrays are on the device.
struct Batch {
  /// Sequences that share an attention op.
  struct Group {
    int32_t sequences = 0;
    Extents queries;
  };

  int64_t size = 0;
  const int32_t* tokens = nullptr;  ///< as `Embed::tokens`
  const Sampled* sampled = nullptr;
  const int32_t* positions = nullptr;
  std::vector<StepTable> tables;  ///< for `KvCache::layer`
  std::array<Group, 2> groups;    ///< those with one token, then the rest: each has a kernel that suits it
  int64_t outputs = 0;
  const int32_t* output_rows = nullptr;  ///< the tokens whose logits are wanted
};

/// Queues the two halves of a decoder's layers. Each adds to the residual stream, which should be float32:
/// real models' outliers overflow float16 there. Each returns the input of its last product.
class LayerRunner {
 public:
  LayerRunner(Backend& backend, const Architecture& model, DType dtype, int64_t tokens, int64_t positions);

  /// Appends the batch to one layer of the cache.
  Matrix attend(const Context& context, const LayerArchitecture& form, const LayerWeights& layer,
                const Matrix& residual, const Batch& batch, const KvCache& cache, int64_t cache_layer) const;
  Matrix feed_forward(const Context& context, const LayerArchitecture& form, const LayerWeights& layer,
                      const Matrix& residual) const;

 private:
  void add_to(const Matrix& residual, const Context& context, const Matrix& input,
              const Projection& projection) const;

  Backend& backend_;
  const Architecture& model_;
  Buffer rotary_table_;
  Activations qkv_;
  Activations attended_;
  Activations hidden_;
};

}  // namespace tercel
