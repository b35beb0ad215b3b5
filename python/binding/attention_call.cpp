#include "attention_call.h"

#include <cmath>

namespace tercel::python {
namespace {

int32_t size(const Array& array, int axis) {
  return static_cast<int32_t>(array.shape[axis < 0 ? array.shape.size() + axis : axis]);
}

/// From [outer, token, head, channel], or from the last three of those.
Heads heads_of(const Array& array) {
  const auto stride = array.strides.rbegin();
  return {array.data, parse_dtype(array.dtype), array.shape.size() == 4 ? stride[3] : 0, stride[2],
          stride[1]};
}

void describe_queries(const Arguments& in, Attention& op) {
  const bool is_packed = in.has("cu_seqlens_q");
  const Array& q = in.array("q", Arguments::Shape(is_packed ? 3 : 4, kAny));
  op.queries = heads_of(q);
  op.output = heads_of(in.array("out", q.shape, q.dtype));
  op.shape = {size(q, -2), 0, size(q, -1)};
  op.batch = size(q, 0);
  op.query_extents = {.max_length = size(q, -3)};
  if (is_packed) {
    const Array& offsets = in.array("cu_seqlens_q", {kAny}, "int32");
    require(size(offsets, 0) > 0, "cu_seqlens_q is empty, expected one more entry than there are sequences");
    const auto* starts = reinterpret_cast<const int32_t*>(offsets.data);
    op.batch = size(offsets, 0) - 1;
    op.query_extents = {.starts = starts,
                        .max_length = std::min(in.scalar("max_seqlen_q", -1), size(q, 0)),
                        .ends = starts + 1,
                        .capacity = size(q, 0)};
    require(op.query_extents.max_length > 0 || size(q, 0) == 0, "max_seqlen_q is {}",
            op.query_extents.max_length);
  }
  if (in.has("lse")) {
    const Array& lse = in.at("lse");
    op.log_sum_exp = {lse.data, DType::float32, is_packed ? 0 : lse.strides[0], 1, lse.strides.rbegin()[1]};
  }
}

void describe_keys(const Arguments& in, Attention& op) {
  const bool is_cache = in.has("k_cache");
  const bool is_paged = in.has("block_table");
  const bool is_packed = in.has("cu_seqlens_q");
  const std::string& dtype = in.at("q").dtype;
  Arguments::Shape shape{kAny, kAny, op.shape.head_size};
  if (is_paged || !is_packed) shape.insert(shape.begin(), is_cache || is_paged ? kAny : op.batch);
  const Array& k = in.array(is_cache ? "k_cache" : "k", shape, dtype);
  op.keys = heads_of(k);
  op.values = heads_of(in.array(is_cache ? "v_cache" : "v", k.shape, dtype));
  op.shape.kv_heads = size(k, -2);

  int64_t capacity = size(k, -3);
  if (is_paged) {
    require(!in.has("cache_batch_idx") && !in.has("cache_leftpad"),
            "block_table goes with neither cache_batch_idx nor cache_leftpad");
    const Array& table = in.array("block_table", {op.batch, kAny}, "int32");
    require(op.batch <= 1 || table.strides[0] != 0, "the rows of block_table are all one row, broadcast");
    op.pages = {reinterpret_cast<const int32_t*>(table.data), op.batch == 1 ? 1 : table.strides[0],
                size(k, 1), size(k, 0)};
    capacity = std::min<int64_t>(capacity * size(table, 1), kUnbounded - 1);
  } else if (in.has("cache_batch_idx")) {
    op.pages = {in.vector<int32_t>("cache_batch_idx", op.batch, "int32"), 1, 0, size(k, 0)};
  } else if (is_cache) {
    require(size(k, 0) >= op.batch, "k_cache has {} rows, and q has {} sequences", size(k, 0), op.batch);
  }

  Extents& extents = op.key_extents;
  extents.max_length = extents.capacity = static_cast<int32_t>(capacity);
  if (is_packed) {
    extents.starts = reinterpret_cast<const int32_t*>(in.array("cu_seqlens_k", {op.batch + 1}, "int32").data);
    extents.ends = extents.starts + 1;
    extents.max_length = std::min(in.scalar("max_seqlen_k", -1), extents.capacity);
    return;
  }
  // Here a sequence ends at its entry in cache_seqlens or, without one, at `max_length`.
  extents.starts = in.vector<int32_t>("cache_leftpad", op.batch, "int32");
  if (in.has_array("cache_seqlens")) {
    extents.ends = in.vector<int32_t>("cache_seqlens", op.batch, "int32");
  } else {
    extents.max_length = in.scalar("cache_seqlens", extents.capacity);
  }
}

/// Of an array that broadcasts to [sequences, heads, queries, keys].
ScoreStrides score_strides(const Arguments& in, const char* name, std::string_view dtype,
                           const Attention& op) {
  const Arguments::Shape& given = in.at(name).shape;
  Arguments::Shape shape{op.batch, op.shape.query_heads, op.query_extents.max_length,
                         op.key_extents.max_length};
  for (size_t axis = 0; axis < 3 && axis < given.size(); ++axis)
    shape[axis] = given[axis] == 1 ? 1 : shape[axis];
  if (!given.empty()) shape.back() = std::max(shape.back(), given.back());
  const Array& array = in.array(name, shape, dtype);
  return {array.strides[0], array.strides[1], array.strides[2]};
}

void describe_window(const Arguments& in, Attention& op) {
  const auto bound = [&](const char* name) {
    const auto keys = in.scalar<int64_t>(name, -1);
    return keys < 0 ? kUnbounded : static_cast<int32_t>(std::min<int64_t>(keys, kUnbounded));
  };
  op.window = {bound("window_left"), bound("window_right"), in.scalar("top_left", false)};
}

void describe_scores(const Arguments& in, Attention& op) {
  op.scale = in.scalar("softmax_scale", 1 / std::sqrt(static_cast<float>(op.shape.head_size)));
  op.sinks = in.vector<float>("sinks", op.shape.query_heads, "float32");

  ScoreChanges& changes = op.changes;
  changes.softcap = std::max(in.scalar("softcap", 0.0F), 0.0F);
  if (in.has("alibi_slopes")) {
    const bool is_shared = in.at("alibi_slopes").shape.size() == 1;
    const int64_t heads = op.shape.query_heads;
    const Array& slopes = in.array(
        "alibi_slopes", is_shared ? Arguments::Shape{heads} : Arguments::Shape{op.batch, heads}, "float32");
    changes.alibi_slopes = reinterpret_cast<const float*>(slopes.data);
    changes.alibi_stride = is_shared ? 0 : slopes.strides[0];
  }
  if (in.has("bias")) {
    changes.bias_strides = score_strides(in, "bias", {}, op);
    changes.bias = in.at("bias").data;
    changes.bias_dtype = parse_dtype(in.at("bias").dtype);
  }
  if (in.has("mask")) {
    changes.mask_strides = score_strides(in, "mask", "bool", op);
    changes.mask = reinterpret_cast<const uint8_t*>(in.at("mask").data);
  }
}

Rotary describe_rotary(const Arguments& in) {
  if (!in.has("rotary_cos") && !in.has("rotary_sin")) return {};
  const Array& cosines = in.array("rotary_cos", {kAny, kAny});
  const Array& sines = in.array("rotary_sin", cosines.shape, cosines.dtype);
  require(cosines.strides == sines.strides, "rotary_cos and rotary_sin have different strides");
  return {cosines.data,
          sines.data,
          cosines.strides[0],
          2 * size(cosines, 1),
          in.scalar("rotary_interleaved", true),
          parse_dtype(cosines.dtype),
          size(cosines, 0)};
}

/// Also makes the attention read what is appended.
std::vector<RotaryAppend> describe_appends(const Arguments& in, Attention& op) {
  const Rotary rotary = describe_rotary(in);
  if (!in.has("k") && !in.has("v")) {
    require(rotary.size == 0, "rotary_cos needs k and v, the new tokens to rotate");
    return {};
  }
  require(in.has("cache_seqlens"), "appending k and v needs cache_seqlens");
  require(in.at("k_cache").is_writable && in.at("v_cache").is_writable, "the cache is read-only");
  const Array& k = in.array("k", {op.batch, kAny, op.shape.kv_heads, op.shape.head_size}, in.at("q").dtype);
  Extents& extents = op.key_extents;
  RotaryAppend append{.batch = op.batch,
                      .tokens = size(k, 1),
                      .shape = op.shape,
                      .keys = heads_of(k),
                      .values = heads_of(in.array("v", k.shape, k.dtype)),
                      .rotary = rotary,
                      .key_cache = op.keys,
                      .value_cache = op.values,
                      .pages = op.pages,
                      .capacity = extents.capacity,
                      .past_lengths = extents.ends,
                      .past_length = extents.ends ? 0 : extents.max_length,
                      .queries_advance = op.window.left < kUnbounded || op.window.right < kUnbounded};
  extents.appended = append.tokens;
  if (!extents.ends) extents.max_length = std::min(extents.max_length, kUnbounded) + append.tokens;
  if (rotary.size == 0) return {append};

  RotaryAppend rotation = append;
  rotation.queries = op.queries;
  rotation.rotated_queries = op.queries = heads_of(in.at("rotated_q"));
  if (append.tokens == op.query_extents.max_length) return {rotation};
  rotation.tokens = op.query_extents.max_length;
  rotation.keys = rotation.values = {};
  rotation.pages = {};
  rotation.capacity = kUnbounded;
  return {append, rotation};
}

}  // namespace

AttentionCall::AttentionCall(const Arguments& arguments) {
  describe_queries(arguments, attention);
  describe_keys(arguments, attention);
  describe_window(arguments, attention);
  if (arguments.has("k_cache")) appends = describe_appends(arguments, attention);
  describe_scores(arguments, attention);
}

}  // namespace tercel::python
