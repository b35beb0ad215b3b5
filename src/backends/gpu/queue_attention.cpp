// The launches of attention: any pass over shared prefixes, and then the op's own.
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

class AttentionQueue {
 public:
  AttentionQueue(const Device& device, const Context& context)
      : device_(device), context_(context), workspace_(device, context) {}

  void attend(const Attention& op) const {
    const PrefixResults prefix = can_share_prefixes(op) ? attend_to_prefixes(op) : PrefixResults{};
    launch(plan_attention(device_, op, context_.kernel), {.op = op, .prefix = prefix});
  }

 private:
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
  for (const Heads& heads : {op.queries, op.keys, op.values, op.output}) {
    require(heads.dtype == op.queries.dtype && heads.dtype != DType::float32,
            "attention: a tensor is {}, and a GPU needs all in float16 or all in bfloat16",
            name_of(heads.dtype));
  }
  AttentionQueue(device, context).attend(op);
}

}  // namespace tercel::gpu
