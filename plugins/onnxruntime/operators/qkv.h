// How Microsoft's attention operators come by their queries, keys and values, padded or packed.
#pragma once

#include "operators/operand.h"
#include "operators/projection.h"

namespace tercel::onnx {

struct Qkv {
  Operand queries;
  Operand keys;
  Operand values;
};

/// By a product. The weights and the bias are inputs 1 and 2.
class ProjectedQkv {
 public:
  static bool accepts(const Node& node);
  explicit ProjectedQkv(const Setup& setup);

  /// The input is [batch, tokens, width].
  Qkv operator()(Call& call, const Tensor& input) const;

 private:
  int32_t heads_;
  Projection projection_;
  std::array<int64_t, 3> widths_;
};

/// As they are given, in any of MultiHeadAttention's forms. The bias is input 3.
class GivenQkv {
 public:
  /// `rank` is that of separate queries.
  static bool accepts(const Node& node, size_t rank);
  explicit GivenQkv(const Setup& setup) : heads_(setup.integer("num_heads", 0)) {}

  Qkv operator()(Call& call, const Tensor& query, const Tensor& key, const Tensor& value) const;

 private:
  int32_t heads_;
};

}  // namespace tercel::onnx
