#pragma once

#include "models/activations.h"
#include "models/model_weights.h"
#include "models/readout.h"

namespace tercel {

/// A readout on a device, with room for the results of so many sequences and tokens.
class ReadoutRunner {
 public:
  ReadoutRunner(Backend& backend, const Checkpoint& checkpoint, const ModelSpec& model,
                const ModelWeights& weights, const Readout& readout, DType dtype, int64_t sequences,
                int64_t tokens);

  /// The widest that any of its products takes.
  int64_t widest_input() const { return widest_input_; }

  /// Queues its ops, and returns where their result will be.
  Matrix run(const Context& context, const Matrix& states, const int32_t* starts, int32_t sequences) const;

 private:
  struct Stage {
    std::unique_ptr<Weight> own_weight;
    Buffer norm_weight;
    Buffer bias;
    Linear op;  ///< with no weight, only its norm
    Activations output;
  };

  Backend& backend_;
  std::vector<Pooling> pooling_;
  Activations pooled_;
  std::vector<Stage> stages_;
  int64_t widest_input_ = 0;
  int64_t width_;
};

}  // namespace tercel
