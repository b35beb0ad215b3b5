#pragma once

#include "models/activations.h"
#include "models/model_weights.h"
#include "models/readout.h"

namespace tercel {

/// A `Readout` on a device: its weights, and output buffers for a batch of at most `sequences` and `tokens`.
class ReadoutRunner {
 public:
  ReadoutRunner(Backend& backend, const Checkpoint& checkpoint, const ModelSpec& model,
                const ModelWeights& weights, const Readout& readout, DType dtype, int64_t sequences,
                int64_t tokens);

  /// The largest input width of any of its GEMMs, which sizes the workspace.
  int64_t widest_input() const { return widest_input_; }

  /// Queues the pooling and the stages, and returns the matrix that will hold their result.
  Matrix run(const Context& context, const Matrix& states, const int32_t* starts, int32_t sequences) const;

 private:
  struct Stage {
    std::unique_ptr<Weight> own_weight;
    Linear op;  ///< if it has no weight, the stage runs only its norm
    Activations output;
  };

  Backend& backend_;
  std::vector<Pooling> pooling_;
  Activations pooled_;
  std::vector<Stage> stages_;
  std::vector<Buffer> vectors_;  ///< owns the stages' biases and norm weights
  int64_t widest_input_ = 0;
  int64_t width_;
};

}  // namespace tercel
