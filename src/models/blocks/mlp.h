#pragma once

#include "models/blocks/pass.h"
#include "models/model_weights.h"

namespace tercel {

/// Runs the MLP of any of a model's layers.
class MlpBlock {
 public:
  MlpBlock(const ModelSpec& model, DType dtype) : model_(model), dtype_(dtype) {}

  /// What `run` takes from its scratch.
  static int64_t scratch_bytes(const MlpSpec& spec, DType dtype, int64_t tokens) {
    return Scratch::bytes_for(dtype, tokens, spec.output.inputs);
  }

  /// Queues the block up to its output projection, and returns that projection's input.
  Matrix run(const Pass& pass, int64_t layer, const MlpWeights& weights, const Matrix& input,
             const Norm& norm, Scratch& scratch) const {
    const MlpSpec& spec = model_.layers[layer].mlp;
    const Linear op{.input = input,
                    .norm = norm,
                    .weight = weights.input.weight,
                    .bias = weights.input.bias,
                    .activation = spec.activation,
                    .gated = spec.is_gated,
                    .output = scratch.take(dtype_, input.rows, spec.output.inputs)};
    pass.backend.linear(pass.context, pass.prepare(op, weights.output.weight));
    return op.output;
  }

 private:
  const ModelSpec& model_;
  DType dtype_;
};

}  // namespace tercel
