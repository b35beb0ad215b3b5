#pragma once

#include <optional>
#include <span>
#include <vector>

#include "api.h"
#include "tercel/attention.h"

namespace tercel::onnx {

using Shape = std::vector<int64_t>;
using ElementType = ONNXTensorElementDataType;

constexpr int64_t kAny = -1;

/// Nothing, unless it is one of our types of real number.
std::optional<DType> real_type(ElementType type);

/// By NumPy's rule. Whether the two fit it is not checked.
Shape broadcast(Shape a, Shape b);

/// A contiguous input or output. One that was left out is false.
struct Tensor {
  Tensor() = default;
  Tensor(Ort::ConstValue value, const char* name);

  explicit operator bool() const { return type != ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; }
  DType dtype() const;
  int64_t count() const;
  int32_t size(size_t axis) const;

  /// Throws `InvalidArgument` unless it has this shape.
  const Tensor& expect(const Shape& wanted) const;

  /// Its last axis is the columns.
  Matrix rows() const;
  /// [batch, tokens, heads * size], from one of its heads on.
  Heads side_by_side(int64_t head_size, int64_t first_head = 0) const;
  /// [batch, heads, tokens, size]
  Heads head_by_head() const;
  /// For a tensor that broadcasts to [batch, heads, queries, some keys].
  ScoreStrides score_strides(int64_t batch, int64_t heads, int64_t queries) const;

  // Of a tensor in the host's memory.
  std::vector<int32_t> integers(int64_t least, int64_t most) const;
  std::vector<float> floats() const;

  const char* name = "";
  std::byte* data = nullptr;
  size_t bytes = 0;  ///< of one of ONNX Runtime's own
  ElementType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  Shape shape;
};

}  // namespace tercel::onnx
