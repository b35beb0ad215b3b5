#include "backends/gpu/plan.h"
#include "core/routing.h"

namespace tercel::gpu {
namespace {

/// Each token gets blocks of its own, with a warp in each crew for each of its experts.
std::optional<Plan> plan_few_experts(const Device& device, const PackedWeight& weight, int32_t chosen,
                                     int64_t input_rows, int64_t tokens) {
  // The kernel is over within a few round trips to memory, so its rings cannot be too long.
  constexpr int32_t kBytesInFlight = 64 << 10;
  auto plan = lay_out_few_rows(device, weight, {chosen, input_rows, 1, sizeof(TokenRouter), kBytesInFlight});
  if (!plan) return plan;
  plan->kernel = Kernel::few_experts;
  plan->blocks *= tokens;
  return plan;
}

}  // namespace

ExpertsPlan plan_experts(const Device& device, const PackedWeight& up, const PackedWeight& down,
                         const MixtureShape& shape, int64_t tokens, bool reorders) {
  const int64_t pairs = tokens * shape.chosen;
  // Unsorted tokens each read their own experts, which costs little while they seldom have one in common.
  if (!reorders && (tokens == 1 || 4 * pairs <= shape.experts)) {
    const auto chosen = static_cast<int32_t>(shape.chosen);
    const auto first = plan_few_experts(device, up, chosen, 1, tokens);
    const auto second = plan_few_experts(device, down, chosen, chosen, tokens);
    if (first && second) return {*first, *second};
  }

  const bool is_tall = pairs > shape.experts * tiled_shape(false, device.family).rows;
  const TiledShape tiled = tiled_shape(is_tall, device.family);
  const int64_t tiles = ExpertTile::most_for(pairs, shape.experts, tiled.rows);
  const auto plan_for = [&](const PackedWeight& weight) {
    return Plan{.kernel = is_tall ? Kernel::tall_expert_tiles : Kernel::short_expert_tiles,
                .blocks = tiles * ceil_div(weight.strips, TiledShape::kStrips),
                .shared_bytes = tiled.shared_bytes(weight)};
  };
  return {plan_for(up), plan_for(down), tiled.rows, static_cast<int32_t>(tiles)};
}

}  // namespace tercel::gpu
