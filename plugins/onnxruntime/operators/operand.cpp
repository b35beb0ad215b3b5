#include "operators/operand.h"

#include <algorithm>
#include <cmath>

namespace tercel::onnx {

Operand::Operand(const Tensor& tensor, int32_t stated_heads) {
  if (tensor.shape.size() == 3) {
    *this = {tensor, stated_heads, 0, tensor.shape[2]};
    return;
  }
  batch = tensor.expect({kAny, kAny, kAny, kAny}).size(0);
  heads = tensor.size(1);
  tokens = tensor.size(2);
  size = tensor.size(3);
  layout = tensor.head_by_head();
}

Operand::Operand(const Tensor& tensor, int32_t heads, int64_t first_column, int64_t columns)
    : batch(tensor.size(0)), heads(heads), tokens(tensor.size(1)) {
  require(heads > 0 && columns % heads == 0, "{} has {} columns, which are not {} heads", tensor.name,
          columns, heads);
  size = static_cast<int32_t>(columns / heads);
  layout = tensor.side_by_side(1, first_column);
  layout.head = size;
}

Operand Operand::interleaved(const Tensor& tensor, int32_t part, int32_t parts) {
  const int32_t size = tensor.expect({kAny, kAny, kAny, parts, kAny}).size(4);
  Tensor flat = tensor;
  flat.shape = {tensor.shape[0], tensor.shape[1], tensor.shape[2] * parts * size};
  Operand operand(flat, tensor.size(2), int64_t{part} * size, tensor.shape[2] * size);
  operand.layout.head *= parts;
  return operand;
}

Operand Operand::after(Call& call, const Tensor& past, size_t output) const {
  return after(call, past, call.output(output, {batch, heads, (past ? past.size(2) : 0) + tokens, size}));
}

Operand Operand::after(Call& call, const Tensor& past, const Tensor& present) const {
  if (!past && !present) return *this;
  const int32_t held = past ? past.expect({batch, heads, kAny, size}).size(2) : 0;
  const Operand all = present ? Operand(present, 0) : blank(call, held + tokens, size);
  if (past) Operand(past, 0).copy_to(call, all);
  copy_to(call, all, held);
  return all;
}

Operand Operand::blank(Call& call, int32_t new_tokens, int32_t new_size) const {
  Operand blank = *this;
  const int64_t head = int64_t{new_tokens} * new_size;
  const size_t bytes = head * batch * heads * size_of(layout.dtype);
  blank.layout = {call.scratch(bytes), layout.dtype, heads * head, new_size, head};
  blank.tokens = new_tokens;
  blank.size = new_size;
  call.device().zero(blank.layout.data, bytes);
  return blank;
}

void Operand::copy_to(const Call& call, const Operand& other, int32_t first_token) const {
  Heads target = other.layout;
  target.data = static_cast<std::byte*>(target.data) + first_token * target.token * size_of(target.dtype);
  // A rotation of no channels is a copy.
  call.device().backend().rotary_append(call.device().context(),
                                        {.batch = batch,
                                         .tokens = tokens,
                                         .shape = {heads, 1, std::min(size, other.size)},
                                         .queries = layout,
                                         .rotated_queries = target});
}

Attention describe(const Operand& queries, const Operand& keys, const Operand& values, float scale) {
  require(keys.batch == queries.batch && values.batch == queries.batch && keys.size == queries.size &&
              values.heads == keys.heads && values.tokens == keys.tokens,
          "the shapes of the queries, the keys and the values do not agree");
  return {.batch = queries.batch,
          .shape = {queries.heads, keys.heads, std::max(queries.size, values.size)},
          .query_extents = {.max_length = queries.tokens},
          .key_extents = {.max_length = keys.tokens},
          .scale = scale != 0 ? scale : 1 / std::sqrt(static_cast<float>(queries.size))};
}

void add_bias(Attention& op, const Tensor& bias) {
  if (!bias) return;
  op.changes.bias_strides = bias.score_strides(op.batch, op.shape.query_heads, op.query_extents.max_length);
  require(bias.shape.back() >= op.key_extents.max_length, "{} has {} keys, expected {}", bias.name,
          bias.shape.back(), op.key_extents.max_length);
  op.changes.bias = bias.data;
  op.changes.bias_dtype = bias.dtype();
}

void attend(Call& call, Attention op, const Operand& queries, const Operand& keys, const Operand& values,
            const Operand& output) {
  // The kernels take one head size, and zeros change no result.
  const auto widened = [&](const Operand& operand, bool is_input) {
    const bool is_narrow = operand.size < op.shape.head_size;
    Operand wide = is_narrow ? operand.blank(call, operand.tokens, op.shape.head_size) : operand;
    if (is_narrow && is_input) operand.copy_to(call, wide);
    if (op.query_extents.starts) wide.layout.outer = 0;
    return wide;
  };
  const Operand wide_output = widened(output, false);
  op.queries = widened(queries, true).layout;
  op.keys = widened(keys, true).layout;
  op.values = widened(values, true).layout;
  op.output = wide_output.layout;
  call.device().backend().attention(call.device().context(), op);
  if (wide_output.size != output.size) wide_output.copy_to(call, output);
}

std::array<int64_t, 3> qkv_widths(const std::vector<int64_t>& stated, int64_t total) {
  const auto widths = stated.size() == 3 ? std::array{stated[0], stated[1], stated[2]}
                                         : std::array{total / 3, total / 3, total / 3};
  require(std::ranges::min(widths) > 0 && std::ranges::max(widths) < total &&
              widths[0] + widths[1] + widths[2] == total,
          "the weights have {} columns, which are not Q, K and V of {}", total, widths);
  return widths;
}

}  // namespace tercel::onnx
