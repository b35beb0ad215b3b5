#include "backends/gpu/plan.h"
#include "core/routing.h"

namespace tercel::gpu {
namespace {

/// Each token gets blocks of its own, with a warp in each crew for each of its experts.
std::optional<Plan> plan_few_experts(const Device& device, const PackedWeight& weight, int32_t chosen,
                                     int64_t input_rows, int64_t tokens) {
  auto plan = lay_out_few_rows(device, weight, {chosen, input_rows, 1, sizeof(TokenRouter)});
  if (!plan) return plan;
  plan->kernel = Kernel::few_experts;
  plan->blocks *= tokens;
  return plan;
}

ExpertsPlan plan_expert_tiles(const Device& device, const Mixture& mixture, bool is_tall) {
  const TiledShape tiled = tiled_shape(is_tall, device.family);
  const int64_t tiles =
      most_expert_tiles(mixture.tokens * mixture.shape.chosen, mixture.shape.experts, tiled.rows);
  const auto plan_for = [&](const PackedWeight& weight) {
    return Plan{.kernel = is_tall ? Kernel::tall_expert_tiles : Kernel::short_expert_tiles,
                .blocks = tiles * ceil_div(weight.strips, TiledShape::kStrips),
                .shared_bytes = tiled.shared_bytes(weight)};
  };
  return {plan_for(mixture.up), plan_for(mixture.down), tiled.rows};
}

/// Shared memory holds the ring's inputs, its weights, each warp's stash, and the tables.
Plan lay_out_expert_warpgroups(const Device& device, const PackedWeight& weight, int32_t rows,
                               int64_t tiles) {
  WarpgroupTiling tiling{.rows = rows,
                         .groups = ExpertsShape::groups(weight.format),
                         .slabs = weight.strips / ProductShape::kSlabStrips};
  const int32_t stash = tiling.groups * ProductShape::kSlabStrips * ExpertsShape::kStashBytes;
  const auto room =
      static_cast<int32_t>(kHopperSharedBytes - kBlockOverheadBytes) - stash - ExpertsShape::kTableBytes;
  const int32_t input_bytes = rows * depth_of(weight.format) * 2;
  tiling.chunk_bytes = tiling.groups * ProductShape::slab_bytes(weight);
  tiling.stages = std::min(room / (input_bytes + tiling.chunk_bytes), int{ExpertsShape::kMostStages});
  tiling.weights_offset = tiling.stages * input_bytes;
  tiling.stash_offset = tiling.weights_offset + tiling.stages * tiling.chunk_bytes;
  tiling.barriers_offset = tiling.stash_offset + stash;
  tiling.wide = {0, tiling.groups, ceil_div(tiling.slabs, tiling.groups)};
  const int64_t jobs = tiles * tiling.wide.count.value();
  tiling.clusters = static_cast<int32_t>(
      std::min(jobs, round_up(ceil_div(jobs, ExpertsShape::kMostJobs), device.multiprocessors)));
  return {.kernel = Kernel::expert_warpgroups,
          .blocks = tiling.clusters,
          .shared_bytes = tiling.barriers_offset + ExpertsShape::kTableBytes,
          .warpgroups = tiling};
}

/// A tile costs only the rows that it has, but room for more makes the ring shorter. There is enough for an
/// expert that gets a few times its share.
ExpertsPlan plan_expert_warpgroups(const Device& device, const Mixture& mixture) {
  const int64_t pairs = mixture.tokens * mixture.shape.chosen;
  const int64_t wanted = std::min(4 * pairs / mixture.shape.experts, mixture.tokens);
  const auto rows = static_cast<int32_t>(std::clamp<int64_t>(
      round_up(wanted, ExpertsShape::kRowStep), ExpertsShape::kRowStep, ExpertsShape::kMostRows));
  const int64_t tiles = most_expert_tiles(pairs, mixture.shape.experts, rows);
  return {lay_out_expert_warpgroups(device, mixture.up, rows, tiles),
          lay_out_expert_warpgroups(device, mixture.down, rows, tiles), rows};
}

}  // namespace

ExpertsPlan plan_experts(const Device& device, const Mixture& mixture, std::string_view forced) {
  const auto kernel = forced_kernel(device, forced, "linear");
  if (kernel == Kernel::short_tiles || kernel == Kernel::tall_tiles)
    return plan_expert_tiles(device, mixture, kernel == Kernel::tall_tiles);

  const auto& [up, down, shape, tokens, reorders] = mixture;
  const int64_t pairs = tokens * shape.chosen;
  // Unsorted tokens each read their own experts, which costs little while they seldom have one in common.
  if (!reorders && (tokens == 1 || 5 * pairs <= shape.experts)) {
    const auto chosen = static_cast<int32_t>(shape.chosen);
    const auto first = plan_few_experts(device, up, chosen, 1, tokens);
    const auto second = plan_few_experts(device, down, chosen, chosen, tokens);
    if (first && second) return {*first, *second};
  }
  if (device.is_hopper) return plan_expert_warpgroups(device, mixture);
  return plan_expert_tiles(device, mixture, pairs > shape.experts * tiled_shape(false, device.family).rows);
}

}  // namespace tercel::gpu
