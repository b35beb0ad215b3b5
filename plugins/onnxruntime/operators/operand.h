// What the attention operators share.
#pragma once

#include <array>

#include "operator.h"

namespace tercel::onnx {

/// Queries, keys, values or an output.
struct Operand {
  /// From [batch, heads, tokens, size], or from [batch, tokens, heads * size].
  Operand(const Tensor& tensor, int32_t stated_heads);
  /// From some columns of [batch, tokens, any].
  Operand(const Tensor& tensor, int32_t heads, int64_t first_column, int64_t columns);
  /// From one of the parts of [batch, tokens, heads, parts, size].
  static Operand interleaved(const Tensor& tensor, int32_t part, int32_t parts);

  /// These tokens after a past of [batch, heads, any, size], which may be missing. They are joined in
  /// `present`, if that is there.
  Operand after(Call& call, const Tensor& past, const Tensor& present) const;
  /// Likewise, in one of the node's outputs.
  Operand after(Call& call, const Tensor& past, size_t output) const;

  /// The same in scratch memory, but for these sizes. It holds zeros.
  Operand blank(Call& call, int32_t new_tokens, int32_t new_size) const;
  void copy_to(const Call& call, const Operand& other, int32_t first_token = 0) const;

  int32_t batch = 0;
  int32_t heads = 0;
  int32_t tokens = 0;
  int32_t size = 0;
  Heads layout;
};

/// Checks that the shapes agree, and describes plain attention over them. A scale of 0 is the usual one.
Attention describe(const Operand& queries, const Operand& keys, const Operand& values, float scale);

/// Adds a bias that broadcasts to [batch, heads, queries, keys], if there is one.
void add_bias(Attention& op, const Tensor& bias);

/// Runs the op on these. If its extents have starts, all its sequences lie in their one.
void attend(Call& call, Attention op, const Operand& queries, const Operand& keys, const Operand& values,
            const Operand& output);

/// The widths of Q, K and V in a projection of all three, from the attribute that may state them.
std::array<int64_t, 3> qkv_widths(const std::vector<int64_t>& stated, int64_t total);

}  // namespace tercel::onnx
