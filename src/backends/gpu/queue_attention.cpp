// The launches of attention: any pass over shared prefixes or over an FP8 cache, and then the op's own.
#include <algorithm>

#include "backends/gpu/queue.h"
#include "core/check.h"

namespace tercel::gpu {
namespace {

/// Attention over each shared prefix, for all the queries that share it.
Attention prefix_pass_of(Attention op) {
  op.batch = op.shared.count;
  op.query_extents = op.shared.queries;
  op.key_extents = op.shared.keys;
  op.window = {};
  return op;
}

/// The same op, for only some of its sequences.
Attention some_sequences_of(Attention op, int32_t first, int32_t count) {
  const auto skip = [&]<class T>(const T*& array, int64_t stride = 1) {
    if (array) array += first * stride;
  };
  const auto skip_heads = [&](Heads& heads) {
    if (heads.data)
      heads.data = static_cast<std::byte*>(heads.data) + first * heads.outer * size_of(heads.dtype);
  };
  op.batch = count;
  for (Extents* extents : {&op.query_extents, &op.key_extents}) {
    for (const int32_t** array : {&extents->starts, &extents->lengths, &extents->ends}) skip(*array);
  }
  for (Heads* heads : {&op.queries, &op.output, &op.log_sum_exp}) skip_heads(*heads);
  skip(op.pages.table, op.pages.stride);
  if (!op.pages.table) {
    skip_heads(op.keys);
    skip_heads(op.values);
  }
  ScoreChanges& changes = op.changes;
  skip(changes.alibi_slopes, changes.alibi_stride);
  skip(changes.mask, changes.mask_strides.sequence);
  const auto* bias = static_cast<const std::byte*>(changes.bias);
  skip(bias, changes.bias_strides.sequence * size_of(changes.bias_dtype));
  changes.bias = bias;
  return op;
}

class AttentionQueue {
 public:
  AttentionQueue(const Device& device, const Context& context)
      : device_(device), context_(context), workspace_(device, context) {}

  void attend(const Attention& op) const {
    if (op.shape.head_size > Attention::kMaxGeneralHeadSize) return attend_to_wide_heads(op);
    if (has_fp8_cache(op) && !splits_keys(device_, op, context_.kernel)) return attend_widened(op);
    const PrefixResults prefix = can_share_prefixes(op) ? attend_to_prefixes(op) : PrefixResults{};
    launch(plan_attention(device_, op, context_.kernel), {.op = op, .prefix = prefix});
  }

 private:
  /// In decode, blocks split the keys unless the queries alone fill the device.
  void attend_to_wide_heads(const Attention& op) const {
    require(
        is_aligned(op) && is_plain(op),
        "attention: a GPU takes heads of over {} only if they are aligned to 16 bytes, with a positive scale "
        "and no softcap, ALiBi, bias or mask",
        Attention::kMaxGeneralHeadSize);
    const bool decodes = splits_keys(device_, op, context_.kernel);
    const int32_t group = op.shape.query_heads / op.shape.kv_heads;
    const int32_t length = op.query_extents.max_length;
    const int32_t rows = WideHeadsShape(decodes, device_.family).rows;
    const int32_t tiles = decodes ? length * ceil_div(group, rows) : ceil_div(length * group, rows);
    const int64_t partial_bytes = int64_t{op.batch} * length * op.shape.query_heads *
                                  WideHeadsShape::kMostParts * WideHeadsShape::kPartialFloats * 4;
    const bool splits = decodes && partial_bytes <= workspace_.scratch_bytes() &&
                        int64_t{op.batch} * op.shape.kv_heads * tiles < device_.multiprocessors * 3 / 4;
    launch_wide_heads(context_.stream, {op, decodes, group, tiles,
                                        splits ? reinterpret_cast<float*>(workspace_.scratch(0)) : nullptr});
  }

  /// Takes as many sequences at a time as the workspace has room for.
  void attend_widened(const Attention& op) const {
    const int64_t size = op.shape.head_size;
    const int64_t head = op.key_extents.max_length * size;
    const int64_t each = op.shape.kv_heads * head;
    std::byte* scratch = workspace_.scratch(widening_bytes(each));
    const auto room =
        static_cast<int32_t>(std::min<int64_t>(workspace_.scratch_bytes() / widening_bytes(each), op.batch));
    const auto plane = [&](int64_t index) { return scratch + index * room * each * 2; };
    for (int32_t first = 0; first < op.batch; first += room) {
      Attention some = some_sequences_of(op, first, std::min(room, op.batch - first));
      const WidenParams widened{.op = some,
                                .keys = {plane(0), op.queries.dtype, each, size, head},
                                .values = {plane(1), op.queries.dtype, each, size, head},
                                .lengths = reinterpret_cast<int32_t*>(plane(2))};
      launch_widen_cache(context_.stream, widened);
      some.keys = widened.keys;
      some.values = widened.values;
      some.pages = {};
      some.key_extents = {.lengths = widened.lengths, .max_length = op.key_extents.max_length};
      some.follows_append = some.has_final_extents = false;
      launch(plan_attention(device_, some, context_.kernel), {.op = some});
    }
  }

  /// Takes as many of the prefixes' spans as the workspace has room for.
  PrefixResults attend_to_prefixes(const Attention& op) const {
    const int64_t row = partial_row_floats(op);
    PrefixResults results{
        .first_span = {.data = workspace_.scratch(0), .token = op.shape.query_heads * row, .head = row}};
    results.span_floats = std::max(op.query_extents.capacity, 1) * results.first_span.token;
    results.spans =
        static_cast<int32_t>(std::min<int64_t>(op.shared.keys.max_length / SharedPrefixes::kMultiple,
                                               workspace_.scratch_bytes() / 4 / results.span_floats));
    if (results.spans == 0 || op.shared.queries.max_length == 0) return {};
    const Attention runs = prefix_pass_of(op);
    const Plan plan = plan_shared_prefixes(device_, runs, results.spans);
    results.tiles = plan.row_tiles * runs.shape.kv_heads * runs.batch;
    launch(plan, {.op = runs, .prefix = results});
    return results;
  }

  void launch(const Plan& plan, AttentionParams params) const {
    const Attention& op = params.op;
    params.is_aligned = is_aligned(op);
    if (plan.keys.slots > 0 || plan.kernel == Kernel::attention_warpgroups)
      params.split = workspace_.split_space();
    params.group = op.shape.query_heads / op.shape.kv_heads;
    params.row_tiles = plan.row_tiles;
    params.kv_heads = op.shape.kv_heads;
    params.strands = plan.row_tiles * op.shape.kv_heads;
    params.splits = plan.splits;
    params.keys = plan.keys;
    params.backwards_from = plan.keys.spares_lead ? static_cast<int32_t>(plan.blocks - 1) : 0;
    if (plan.kernel == Kernel::split_keys) return launch_split_keys(context_.stream, plan, params);
    if (plan.kernel == Kernel::shared_prefix) return launch_shared_prefix(context_.stream, plan, params);
    if (plan.kernel == Kernel::query_tiles) return launch_query_tiles(context_.stream, plan, params);
    if constexpr (TERCEL_WITH_HOPPER) {
      if (plan.kernel == Kernel::mapped_split_keys)
        return launch_mapped_split_keys(context_.stream, plan, params);
      launch_warpgroups(context_.stream, plan, params);
    }
  }

  const Device& device_;
  const Context& context_;
  Workspace workspace_;
};

}  // namespace

void queue_attention(const Device& device, const Context& context, const Attention& op) {
  const DType dtype = op.queries.dtype;
  for (const DType other : {dtype, op.output.dtype, has_fp8_cache(op) ? dtype : op.keys.dtype}) {
    require(other == dtype && other != DType::float32,
            "attention: a tensor is {}, and a GPU needs all in float16 or all in bfloat16", name_of(other));
  }
  require(!has_fp8_cache(op) || is_aligned(op),
          "attention: with an FP8 cache, a GPU needs aligned heads whose size is a multiple of 8");
  AttentionQueue(device, context).attend(op);
}

}  // namespace tercel::gpu
