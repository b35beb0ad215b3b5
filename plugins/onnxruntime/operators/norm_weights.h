#pragma once

#include "operator.h"

namespace tercel::onnx {

class NormWeights {
 public:
  /// The bias is the next input, unless this is a simplified norm.
  NormWeights(const Setup& setup, Norm::Kind kind, size_t input, float usual_epsilon)
      : width_(setup.constant(input, "gamma").count()),
        weight_(setup.vector(input, "gamma", width_)),
        bias_(kind == Norm::Kind::layer ? setup.vector(input + 1, "beta", width_) : Buffer()),
        norm_{kind, weight_.data<float>(), bias_.data<float>(), setup.number("epsilon", usual_epsilon)} {}

  int64_t width() const { return width_; }
  const Norm& norm() const { return norm_; }

 private:
  int64_t width_;
  Buffer weight_;
  Buffer bias_;
  Norm norm_;
};

}  // namespace tercel::onnx
