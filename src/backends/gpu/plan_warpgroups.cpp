// The tilings of Hopper's GEMM by warpgroups, and what each is expected to cost.
#include <algorithm>
#include <optional>

#include "backends/gpu/plan.h"
#include "core/check.h"

namespace tercel::gpu {
namespace {

/// From here on the L2 cache limits a GEMM, and reading it takes a good part of the power.
constexpr int32_t kRowsWorthSharing = 256;
constexpr int32_t kBandRows = 2048;
constexpr int32_t kSwizzleBytes = 512;  ///< after which the swizzle of the epilogue's patches repeats

/// Fills as many whole waves as it can with wide tiles, and the last with tiles no wider than it needs. A
/// split tile has a cluster to itself.
void deal_tiles(const Device& device, int32_t splits, WarpgroupTiling& tiling) {
  const int32_t usable = device.multiprocessors / tiling.sharers;
  int32_t wide = ceil_div(tiling.slabs, tiling.groups * tiling.sharers);
  int32_t narrow = 0;
  const int32_t waves = ceil_div(wide * tiling.row_tiles, usable);
  const int32_t filling = (waves - 1) * usable / tiling.row_tiles;
  const int32_t first_narrow = filling * tiling.groups * tiling.sharers;
  for (int32_t slabs = 1; splits == 1 && filling > 0 && narrow == 0 && slabs < tiling.groups; ++slabs) {
    const int32_t rest = ceil_div(tiling.slabs - first_narrow, slabs * tiling.sharers);
    if ((filling + rest) * tiling.row_tiles > waves * usable) continue;
    wide = filling;
    narrow = rest;
    tiling.narrow = {first_narrow, slabs, rest};
  }
  tiling.wide = {0, tiling.groups, wide};
  tiling.wide_tiles = wide * tiling.row_tiles;
  tiling.tiles = (wide + narrow) * tiling.row_tiles;
  tiling.clusters = splits > 1 ? tiling.tiles : std::min(tiling.tiles, usable);
}

/// Returns whether a deep enough ring fits in shared memory.
bool share_memory(const PackedWeight& weight, int32_t splits, WarpgroupTiling& tiling) {
  const ProductShape shape = product_shape(tiling.rows, tiling.is_fp8);
  const int32_t stash =
      tiling.groups * shape.stashed_rows(weight.format, splits > 1) * ProductShape::kSumStride * 4;
  const bool is_persistent = tiling.tiles > tiling.clusters;
  const int32_t room = static_cast<int32_t>(kHopperSharedBytes - kBlockOverheadBytes) -
                       ProductShape::kBarrierBytes - (is_persistent ? stash + kSwizzleBytes : 0);
  const int32_t stages_in_chunk = shape.stages_in_chunk(weight.format);
  const int32_t input_bytes = stages_in_chunk * shape.stage_bytes(weight.format);
  tiling.chunk_bytes =
      tiling.groups * ProductShape::slab_bytes(weight) * shape.records_in_chunk(weight.format) +
      shape.scale_bytes();
  int32_t chunks =
      std::min(room / (input_bytes + tiling.chunk_bytes), ProductShape::kMostStages / stages_in_chunk);
  // With more on its way from the memory, the multiprocessors share the bandwidth less evenly.
  if (weight.format != Format::dense && splits == 1 && tiling.groups > 2) chunks = std::min(chunks, 6);
  tiling.stages = chunks * stages_in_chunk;
  tiling.weights_offset = chunks * input_bytes;

  const int32_t ring = tiling.weights_offset + chunks * tiling.chunk_bytes;
  tiling.stash_offset = is_persistent ? round_up(ring, kSwizzleBytes) : 0;
  tiling.barriers_offset = std::max(ring, tiling.stash_offset + stash);
  return tiling.stages >= 3;
}

/// With promotion, a warpgroup's products wait for its own arithmetic, and only the others' can fill the gap.
double fp8_step_time(const PackedWeight& weight, int32_t rows, int32_t slabs) {
  const double products = rows * 0.0013;
  const double fetching = (slabs * kGroupRows + rows) * kPanelBytes / 80e3;
  return std::max({slabs * products, products * (weight.promotes ? 2.5 : 1.2), fetching, 0.2});
}

/// The constants were fitted to sweeps of Qwen2-7B's GEMMs on an H100 and an H200. A step is 128 inputs.
Cost estimate(const Device& device, const Product& product, int32_t splits, const WarpgroupTiling& tiling) {
  const PackedWeight& weight = product.weight;
  const int32_t waves = ceil_div(tiling.tiles, std::max(device.clusters[splits * tiling.sharers], 1));
  const auto over_waves = [&](const auto& time_of) {
    return (waves - 1) * time_of(tiling.groups) +
           time_of(tiling.tiles > tiling.wide_tiles ? tiling.narrow.slabs : tiling.groups);
  };
  const double steps = ceil_div(weight.chunks, splits) * depth_of(weight.format) / 128.0;
  const double slab_bytes = ProductShape::slab_bytes(weight) * 128.0 / depth_of(weight.format);
  // A long prefill runs at the card's power limit, where expanding a weight again for each tile costs more.
  const bool is_long = tiling.row_tiles * tiling.rows >= 1536;
  const double expanding = weight.format == Format::dense ? 0 : is_long ? 0.085 : 0.052;
  const auto step_time = [&](int32_t slabs) {
    if (tiling.is_fp8) return fp8_step_time(weight, tiling.rows, slabs);
    const double tensor_cores = slabs * std::max(tiling.rows * 0.0018 + expanding, 0.15);
    const double latency = std::max(tiling.rows * 0.0018 + 2.5 * expanding, 0.2);
    const double fetching = (slabs * slab_bytes + tiling.rows * 256) / 120e3;
    return std::max({tensor_cores, latency, fetching});
  };
  // Appending waits for memory row by row, which takes as long for any number of warpgroups.
  const double appending = product.appends && splits == 1 ? 0.06 : 0;
  const auto epilogue_time = [&](int32_t slabs) {
    return 0.3 + tiling.rows * (0.012 + appending + slabs * 0.009);
  };
  const double streaming = static_cast<double>(weight.bytes()) / 3e6;
  const double fetched = static_cast<double>(weight.bytes()) * tiling.row_tiles +
                         (tiling.is_fp8 ? 1.0 : 2.0) * tiling.tiles * tiling.rows * weight.padded_inputs();
  return {.main_loop = std::max(steps * over_waves(step_time), streaming),
          .epilogues = (splits > 1 ? waves * 1.7 : 1.5) + over_waves(epilogue_time),
          .traffic = fetched / 4.5e7};
}

std::optional<Plan> lay_out_warpgroups(const Device& device, const Product& product, int32_t splits,
                                       WarpgroupTiling tiling) {
  tiling.slabs = ceil_div(product.weight.strips, ProductShape::kSlabStrips);
  // One launch counts its tiles in 32 bits.
  const int64_t rows = std::min(product.rows, int64_t{kUnbounded} / (tiling.slabs * kLargestCluster) * kTile);
  tiling.row_tiles = static_cast<int32_t>(ceil_div(rows, tiling.rows));
  tiling.band = std::min(kBandRows / tiling.rows, tiling.row_tiles);
  tiling.last_band = std::max(tiling.row_tiles % tiling.band, 1);
  deal_tiles(device, splits, tiling);
  if (!share_memory(product.weight, splits, tiling)) return std::nullopt;
  return Plan{.kernel = Kernel::product_warpgroups,
              .blocks = int64_t{tiling.clusters} * splits * tiling.sharers,
              .shared_bytes =
                  std::max<int64_t>(tiling.barriers_offset + ProductShape::kBarrierBytes, kLoneBlockBytes),
              .splits = splits,
              .rows = rows,
              .cost = estimate(device, product, splits, tiling),
              .warpgroups = tiling};
}

/// Tries tiles from `fewest` to `most` rows.
Plan cheapest_warpgroups(const Device& device, const Product& product, int32_t splits, int32_t fewest,
                         int32_t most, bool is_fp8) {
  std::optional<Plan> best;
  for (int32_t rows = fewest; rows <= most && (rows == fewest || rows < 2 * product.rows); rows *= 2) {
    const bool may_crowd =
        !is_fp8 && can_crowd(product.weight.format, rows) && product.rows <= rows && splits == 1;
    const int32_t sharers = splits == 1 && product_shape(rows).can_share() &&
                                    product.rows >= kRowsWorthSharing && device.multiprocessors > 1
                                ? 2
                                : 1;
    for (int32_t groups = 1; groups <= (may_crowd ? kCrowdedGroups : product_shape(rows).most_groups);
         ++groups) {
      const auto plan = lay_out_warpgroups(
          device, product, splits, {.rows = rows, .groups = groups, .sharers = sharers, .is_fp8 = is_fp8});
      if (plan && (!best || plan->cost.total() < best->cost.total())) best = plan;
    }
  }
  require<Error>(best.has_value(), "no tile of the GEMM fits in shared memory");
  return *best;
}

}  // namespace

Plan plan_warpgroups(const Device& device, const Product& product, int32_t splits) {
  return cheapest_warpgroups(device, product, splits, kTile, 256, false);
}

/// Promotion keeps two sets of sums in the registers.
Plan plan_fp8_warpgroups(const Device& device, const Product& product) {
  return cheapest_warpgroups(device, product, 1, 64, product.weight.promotes ? 128 : 256, true);
}

}  // namespace tercel::gpu
