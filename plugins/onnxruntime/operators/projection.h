#pragma once

#include "operator.h"

namespace tercel::onnx {

/// A packed weight, and its bias if it has one.
struct Projection {
  /// Of the output.
  Shape shape_for(const Tensor& input) const {
    require(!input.shape.empty() && input.shape.back() == weight->inputs(),
            "{} has shape {}, expected {} columns", input.name, input.shape, weight->inputs());
    Shape shape = input.shape;
    shape.back() = weight->outputs();
    return shape;
  }

  Tensor apply(const Call& call, const Tensor& input, Tensor output) const {
    const Linear op{
        .input = input.rows(), .weight = weight.get(), .bias = bias.data<float>(), .output = output.rows()};
    call.device().backend().linear(call.device().context({op.input.rows, op.input.columns}), op);
    return output;
  }

  std::unique_ptr<Weight> weight;
  Buffer bias;
};

}  // namespace tercel::onnx
