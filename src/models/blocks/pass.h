// What the blocks of one forward pass share.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "cache/kv_cache.h"
#include "core/adapter_ops.h"
#include "core/arithmetic.h"
#include "core/model_ops.h"
#include "tercel/backend.h"

namespace tercel {

/// The tokens of one pass, packed: whole sequences, or chunks of prompts and new tokens alike. The arrays are
/// on the device.
struct Batch {
  /// Sequences that share an attention op. If their extents have no starts, they are all equally long.
  struct Group {
    int32_t sequences = 0;
    Extents queries;
  };

  int64_t size = 0;
  int64_t decode_rows = 0;          ///< the generated tokens, which come first
  const int32_t* tokens = nullptr;  ///< as `Embed::tokens`
  const Sampled* sampled = nullptr;
  const int32_t* positions = nullptr;
  const int32_t* types = nullptr;
  SharedPrefixes shared;          ///< among the decode group; the tables have their keys
  std::vector<StepTable> tables;  ///< for `KvCache::layer`
  std::array<Group, 2> groups;    ///< decode, then prefill: each has a kernel that suits it
  int64_t outputs = 0;
  const int32_t* output_rows = nullptr;  ///< the tokens whose logits are wanted
  bool is_screened = false;              ///< estimates of those will do, as `Sample::screen` takes them
  AdapterTiles adapted;                  ///< empty unless a token has an adapter
  AdapterTiles adapted_outputs;          ///< likewise, counting only the `output_rows`
};

/// Hands out matrices from memory that each block uses in turn, so that more of a batch stays in a GPU's L2.
class Scratch {
 public:
  static int64_t bytes_for(DType dtype, int64_t rows, int64_t columns) {
    return round_up(rows * columns * size_of(dtype), kAlignment);
  }

  explicit Scratch(std::byte* memory) : next_(memory) {}

  Matrix take(DType dtype, int64_t rows, int64_t columns) {
    const Matrix matrix{next_, dtype, rows, columns, columns};
    next_ += bytes_for(dtype, rows, columns);
    return matrix;
  }

 private:
  static constexpr int64_t kAlignment = 256;

  std::byte* next_;
};

struct Pass {
  Backend& backend;
  const Context& context;
  const Batch& batch;
  /// Optional. Without it, the batch holds whole sequences, whose keys and values are not kept.
  const KvCache* cache = nullptr;
  /// Optional: sees each of the layers' GEMMs before it is queued, in the order of `LayerSpec::projections`.
  std::function<void(const Linear&)> observe;

  /// A GEMM as this pass queues it.
  Linear prepare(Linear op, const Weight* next) const {
    op.phase = Phase::prefill;
    op.decode_rows = batch.decode_rows;
    op.next_weight = next;
    if (observe) observe(op);
    return op;
  }
};

}  // namespace tercel
