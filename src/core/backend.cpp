// The checks that stand in front of every back end's ops.
#include "tercel/backend.h"

#include <bit>
#include <cmath>

#include "core/check.h"

namespace tercel {
namespace {

void check(const char* what, const Matrix& matrix, int64_t columns) {
  require(matrix.rows >= 0, "{} has {} rows", what, matrix.rows);
  require(matrix.columns == columns, "{} has {} columns, expected {}", what, matrix.columns, columns);
  require(matrix.stride >= columns, "{} has a stride of {}, less than its {} columns", what, matrix.stride,
          columns);
  require(matrix.data != nullptr || matrix.rows == 0, "{} is null", what);
}

void check(const char* op, const Norm& norm) {
  require(norm.kind == Norm::Kind::none || norm.weight != nullptr, "{}: the norm has no weight", op);
}

void check(const char* op, const HeadShape& shape) {
  require(shape.kv_heads > 0 && shape.query_heads > 0 && shape.query_heads % shape.kv_heads == 0,
          "{}: {} query heads cannot share {} KV heads evenly", op, shape.query_heads, shape.kv_heads);
  require(shape.head_size > 0 && shape.head_size <= Attention::kMaxHeadSize,
          "{}: the head size is {}, expected 1 to {}", op, shape.head_size, Attention::kMaxHeadSize);
}

void check(const DenseMatrix& matrix) { require(matrix.values != nullptr, "pack: the matrix has no values"); }

void check(const Int4Matrix& matrix) {
  const int64_t size = matrix.group_size;
  require(size == 32 || size == 64 || (size > 0 && size % 128 == 0) || size >= matrix.inputs,
          "int4 groups of {} are not supported: expected 32, 64, a multiple of 128, or a whole column", size);
  const auto entries = static_cast<size_t>(matrix.groups() * matrix.outputs);
  require(matrix.codes != nullptr, "pack: the matrix has no codes");
  require(matrix.scales.size() == entries && matrix.zeros.size() == entries,
          "pack: there are {} scales and {} zeros, expected {} of each", matrix.scales.size(),
          matrix.zeros.size(), entries);
}

void check(const Linear& op) {
  require(op.weight != nullptr, "linear: the weight is null");
  const int64_t outputs = op.weight->outputs();
  require(!op.gated || outputs % 2 == 0, "linear: a gated weight has {} outputs, expected pairs", outputs);
  check("linear: the input", op.input, op.weight->inputs());
  check("linear: the output", op.output, op.gated ? outputs / 2 : outputs);
  check("linear", op.norm);
  require(op.rows != nullptr || op.input.rows == op.output.rows,
          "linear: the input has {} rows and the output {}", op.input.rows, op.output.rows);
}

void check(const RotaryAppend& op) {
  const auto [query_heads, kv_heads, head_size] = op.shape;
  check("rotary_append", op.shape);
  check("rotary_append: qkv", op.qkv, (query_heads + int64_t{2} * kv_heads) * head_size);
  check("rotary_append", op.query_norm);
  check("rotary_append", op.key_norm);
  require(op.rotary.size >= 0 && op.rotary.size <= head_size && op.rotary.size % 2 == 0,
          "rotary_append: the rotary size is {}, expected an even number up to {}", op.rotary.size,
          head_size);
  require(op.page_size > 0, "rotary_append: the page size is {}", op.page_size);
  if (op.qkv.rows == 0) return;
  require(op.rotary.size == 0 || (op.rotary.table && op.positions),
          "rotary_append: rotating needs a table and positions");
  require(op.slots && op.keys.data && op.values.data, "rotary_append: the slots or the cache are null");
}

}  // namespace

std::unique_ptr<Weight> Backend::pack(const HostMatrix& matrix, DType dtype) {
  const auto check_and_pack = [&](const auto& form) {
    require(form.outputs > 0 && form.inputs > 0, "pack: the matrix is {} by {}", form.outputs, form.inputs);
    check(form);
    return pack_matrix(form, dtype);
  };
  return std::visit(check_and_pack, matrix);
}

void Backend::embed(const Context& context, const Embed& op) {
  require(op.table != nullptr, "embed: the table is null");
  check("embed: the output", op.output, op.table->inputs());
  if (op.output.rows == 0) return;
  require(op.tokens != nullptr, "embed: the tokens are null");
  require(!op.position_table || (op.positions && op.position_table->inputs() == op.table->inputs()),
          "embed: a position table needs positions, and the width of the token table");
  run(context, op);
}

void Backend::normalize(const Context& context, const Normalize& op) {
  check("normalize: the input", op.input, op.input.columns);
  check("normalize: the output", op.output, op.input.columns);
  check("normalize", op.norm);
  require(op.rows != nullptr || op.input.rows == op.output.rows,
          "normalize: the input has {} rows and the output {}", op.input.rows, op.output.rows);
  if (op.output.rows > 0) run(context, op);
}

void Backend::linear(const Context& context, const Linear& op) {
  check(op);
  if (op.output.rows > 0) run(context, op);
}

void Backend::rotary_append(const Context& context, const RotaryAppend& op) {
  check(op);
  if (op.qkv.rows > 0) run(context, op);
}

void Backend::project_qkv(const Context& context, const Linear& projection, const RotaryAppend& append) {
  check(projection);
  check(append);
  const Matrix& output = projection.output;
  require(output.data == append.qkv.data && output.rows == append.qkv.rows &&
              output.columns == append.qkv.columns,
          "project_qkv: the projection's output is not the matrix to append");
  require(projection.activation == Activation::none && !projection.gated && !projection.accumulate,
          "project_qkv: the projection takes no activation, gate or residual");
  if (output.rows > 0) run_fused(context, projection, append);
}

void Backend::attention(const Context& context, const Attention& op) {
  check("attention", op.shape);
  require(op.batch >= 0, "attention: the batch is {}", op.batch);
  for (const int32_t length : {op.query_extents.max_length, op.key_extents.max_length}) {
    require(length >= 0 && length < Window::kUnbounded, "attention: a length is {}, expected under 2^30",
            length);
  }
  for (const int32_t bound : {op.window.left, op.window.right}) {
    require(bound >= 0 && bound <= Window::kUnbounded, "attention: a window bound is {}, expected 0 to 2^30",
            bound);
  }
  require(std::isfinite(op.scale), "attention: the scale is {}", op.scale);
  require(op.keys.dtype == op.values.dtype, "attention: the keys are {} and the values {}",
          name_of(op.keys.dtype), name_of(op.values.dtype));
  require(!op.pages.table || (op.pages.size > 0 && std::has_single_bit(static_cast<uint32_t>(op.pages.size))),
          "attention: the page size is {}, expected a power of two", op.pages.size);
  if (op.batch == 0 || op.query_extents.max_length == 0) return;
  require(op.queries.data && op.output.data, "attention: the queries or the output are null");
  require(op.key_extents.max_length == 0 || (op.keys.data && op.values.data),
          "attention: the keys or the values are null");
  run(context, op);
}

void Backend::sample(const Context& context, const Sample& op) {
  check("sample: the logits", op.logits, op.logits.columns);
  require(op.logits.dtype == DType::float32, "sample: the logits are {}, expected float32",
          name_of(op.logits.dtype));
  if (op.logits.rows == 0) return;
  require(op.logits.columns > 0 && op.rows != nullptr, "sample: there are no logits, or no settings");
  run(context, op);
}

void Backend::run_fused(const Context& context, const Linear& projection, const RotaryAppend& append) {
  run(context, projection);
  run(context, append);
}

}  // namespace tercel
