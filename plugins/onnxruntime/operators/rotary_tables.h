#pragma once

#include "tensor.h"

namespace tercel::onnx {

/// From tables whose last axis has a value for each pair, and whose other axes are the positions.
inline Rotary rotary_from(const Tensor& cosines, const Tensor& sines, bool interleaved) {
  require(cosines && cosines.shape.size() >= 2 && cosines.count() > 0, "{} is missing, or has shape {}",
          cosines.name, cosines.shape);
  sines.expect(cosines.shape);
  const int32_t pairs = cosines.size(cosines.shape.size() - 1);
  return {cosines.data,
          sines.data,
          pairs,
          2 * pairs,
          interleaved,
          cosines.dtype(),
          static_cast<int32_t>(std::min<int64_t>(cosines.count() / pairs, kUnbounded))};
}

}  // namespace tercel::onnx
