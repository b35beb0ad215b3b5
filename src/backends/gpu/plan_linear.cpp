#include <algorithm>
#include <limits>
#include <optional>

#include "backends/gpu/plan.h"
#include "core/check.h"

namespace tercel::gpu {
namespace {

Plan lay_out_few_rows(const Device& device, const PackedWeight& weight, int64_t rows, int stages,
                      bool takes_turns) {
  constexpr int kWarps = FewRowsShape::kWarps;
  const int32_t strips = ceil_div(weight.strips, device.multiprocessors);

  RingShape ring{stages,
                 static_cast<int32_t>(rows * shared_stride(weight.padded_inputs(), device.family) * 2)};
  ring.copies_offset = ring.offset + ring.bytes(weight, kWarps);
  const int turn = kWarps * RingShape::records_in_stage(weight.format);
  if (takes_turns && weight.format == Format::int4 && weight.chunks % 2 == 0 && weight.chunks >= turn)
    ring.turns = kWarps;
  // A long product does better with a few multiprocessors idle than with blocks of two sizes.
  int32_t blocks = std::min(weight.strips, device.multiprocessors);
  if (ring.turns > 1 && weight.strips % strips == 0 && weight.strips / strips * 6 >= blocks * 5)
    blocks = weight.strips / strips;
  const int32_t sums_offset = ring.copies_offset + ring.copies_bytes(kWarps);
  return {.kernel = Kernel::few_rows,
          .blocks = blocks,
          .shared_bytes = sums_offset + (int64_t{strips} * ring.turns + kWarps + 1) * rows * kTile * 4,
          .product = {.strips = strips,
                      .ring = ring,
                      .full_blocks = weight.strips - blocks * (strips - 1),
                      .sums_offset = sums_offset}};
}

/// A ring that holds a warp's whole share is full before the kernel has its input. Any other is best kept
/// short: with more on its way, the multiprocessors share the bandwidth less evenly, and the slowest sets the
/// time.
std::optional<Plan> plan_few_rows(const Device& device, const PackedWeight& weight, int64_t rows) {
  if (rows > FewRowsShape::kMaxRows) return std::nullopt;
  const bool is_bulk = device.is_hopper && weight.format == Format::int4;
  const int64_t room = device.is_hopper ? kHopperSharedBytes / 2 - 2 * kBlockOverheadBytes
                                        : portable_shared_bytes(device.family);
  constexpr int kMostStages = 6;
  const bool is_held = device.family != Family::nvidia;  // the next stage waits in registers
  const int least = is_held ? 1 : is_bulk ? 2 : RingShape::kLeastStages;
  const int64_t whole = ceil_div(int64_t{ceil_div(weight.strips, device.multiprocessors)} * weight.chunks,
                                 FewRowsShape::kWarps * RingShape::records_in_stage(weight.format));
  const bool is_short = is_bulk && whole <= kMostStages;
  const int best = is_short             ? std::max(static_cast<int>(whole), least)
                   : is_bulk || is_held ? least
                                        : least + 1;
  const std::pair<int, bool> choices[] = {{best, !is_short}, {least, true}, {least, false}};
  for (const auto& [stages, takes_turns] : choices) {
    if (const Plan plan = lay_out_few_rows(device, weight, rows, stages, takes_turns);
        plan.shared_bytes <= room)
      return plan;
  }
  return std::nullopt;
}

Plan plan_tiles(const Device& device, const PackedWeight& weight, int64_t rows, Kernel kernel) {
  constexpr int kFewestChunks = 3;  // any fewer, and merging costs more than splitting saves
  const TiledShape shape = tiled_shape(kernel == Kernel::tall_tiles, device.family);
  const int64_t tiles = ceil_div(rows, shape.rows) * ceil_div(weight.strips, TiledShape::kStrips);
  const auto splits = static_cast<int32_t>(std::max<int64_t>(
      1, std::min<int64_t>(max_split_blocks(device.multiprocessors) / tiles, weight.chunks / kFewestChunks)));
  return {.kernel = kernel,
          .blocks = tiles * splits,
          .shared_bytes = shape.shared_bytes(weight),
          .splits = splits};
}

Plan lay_out_warpgroups(const PackedWeight& weight, int64_t rows, int tile_rows, int groups, int splits) {
  ProductTiling tiling{.strips = groups * kGroupRows / kTile,
                       .rows = tile_rows,
                       .row_tiles = static_cast<int32_t>(ceil_div(rows, tile_rows)),
                       .splits = splits,
                       .input_stages = tile_rows == 64 || tile_rows == 128 ? 3 : 4};
  RingShape& ring = tiling.ring;
  ring = {weight.format == Format::int4 ? 2 : RingShape::kLeastStages,
          tiling.input_stages * product_shape(tile_rows).stage_bytes(weight.format)};
  tiling.gates_offset =
      std::max(ring.offset + ring.bytes(weight, tiling.strips), tile_rows * tiling.sum_stride() * 4);
  ring.copies_offset = tiling.gates_offset + tiling.input_stages * ProductTiling::kGateBytes;
  return {.kernel = Kernel::product_warpgroups,
          .blocks = int64_t{tiling.row_tiles.value()} * ceil_div(weight.strips, tiling.strips) * splits,
          .shared_bytes = ring.copies_offset + ring.copies_bytes(tiling.strips),
          .splits = splits,
          .product = tiling};
}

/// In microseconds, by a model that was fitted to a sweep of Qwen2-7B's products on an H100.
double estimate(const Device& device, const PackedWeight& weight, const Plan& plan) {
  const double rows = plan.product.rows;
  const int groups = plan.product.strips * kTile / kGroupRows;
  const int64_t resident = std::min<int64_t>(product_shape(plan.product.rows).most_groups / groups,
                                             kHopperSharedBytes / (plan.shared_bytes + kBlockOverheadBytes));
  if (resident == 0) return std::numeric_limits<double>::infinity();

  // A cluster must fit one corner of the chip, so large ones leave some of it idle.
  const int64_t usable =
      plan.splits <= 2 ? device.multiprocessors : std::max(1, device.multiprocessors * 17 / 20);
  const int64_t blocks = ceil_div(plan.blocks, usable);  // on the busiest multiprocessor
  const auto load = static_cast<double>(blocks * groups);
  const auto waves = static_cast<double>(ceil_div(blocks, resident));
  const double steps = ceil_div(weight.chunks, plan.splits) * depth_of(weight.format) / 128.0;
  return waves * (plan.splits > 1 ? 2.9 + 0.25 * plan.splits : 1.8) + load * rows * 0.0048 +
         steps * std::max(load * (0.14 + rows * 0.0018), waves * (0.45 + rows * 0.0018));
}

Plan plan_warpgroups(const Device& device, const PackedWeight& weight, int64_t rows) {
  Plan best{};
  double least = std::numeric_limits<double>::infinity();
  for (int tile_rows = kTile; tile_rows <= 256 && (tile_rows == kTile || tile_rows < 2 * rows);
       tile_rows *= 2) {
    for (int groups = 2; groups <= product_shape(tile_rows).most_groups; ++groups) {
      for (const int splits : {1, 2, 3, 4, 8}) {
        if (splits > weight.chunks) break;
        const Plan plan = lay_out_warpgroups(weight, rows, tile_rows, groups, splits);
        // Of plans that load the device alike, short tiles do best in the larger blocks.
        if (const double time = estimate(device, weight, plan);
            time < least || (time == least && tile_rows <= 32)) {
          best = plan;
          least = time;
        }
      }
    }
  }
  return best;
}

}  // namespace

Plan plan_linear(const Device& device, const PackedWeight& weight, int64_t rows, std::string_view forced,
                 bool ends_simply) {
  const auto kernel = forced_kernel(device, forced, "linear");
  // In the few rows' kernel every block fetches all of the input, which costs more than warpgroups do.
  const bool is_too_wide =
      device.is_hopper && weight.format == Format::int4 && rows > 4 && weight.padded_inputs() >= 3072;
  if (kernel ? kernel == Kernel::few_rows : !is_too_wide) {
    if (const auto plan = plan_few_rows(device, weight, rows)) return *plan;
    require(!kernel, "{} cannot hold {} rows of {} inputs", forced, rows, weight.padded_inputs());
  }
  const bool wants_split = rows <= kGroupRows && weight.chunks > 32;  // which the dense kernel cannot do
  if (kernel == Kernel::dense_tiles || (!kernel && device.is_hopper && ends_simply && !wants_split)) {
    require(ends_simply, "{} cannot serve this weight, or what follows its product", forced);
    return plan_dense_tiles(device, weight, rows);
  }
  const Kernel tiles =
      rows <= int64_t{2} * tiled_shape(false, device.family).rows ? Kernel::short_tiles : Kernel::tall_tiles;
  const Kernel chosen = kernel.value_or(device.is_hopper ? Kernel::product_warpgroups : tiles);
  return chosen == Kernel::product_warpgroups ? plan_warpgroups(device, weight, rows)
                                              : plan_tiles(device, weight, rows, chosen);
}

void spread(const Device& device, Plan& plan) {
  if (device.is_hopper && plan.blocks <= device.multiprocessors)
    plan.shared_bytes = std::max(plan.shared_bytes, kHopperSharedBytes / 2);
}

}  // namespace tercel::gpu
