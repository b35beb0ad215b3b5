#include "backends/gpu/plan.h"

#include <algorithm>
#include <optional>

#include "core/check.h"

namespace tercel::gpu {
namespace {

std::optional<Kernel> forced_kernel(std::string_view name, std::string_view op) {
  if (name.empty()) return std::nullopt;
  const auto* found = std::ranges::find(kKernelNames, name);
  require(found != kKernelNames.end(), "there is no kernel named {}", quote(name));
  if (!name.starts_with(op)) return std::nullopt;
  return static_cast<Kernel>(found - kKernelNames.begin());
}

/// Splits work that would leave multiprocessors idle, into `most` parts at most.
int32_t splits_to_fill(const Device& device, int64_t blocks, int64_t most) {
  return static_cast<int32_t>(
      std::max<int64_t>(1, std::min(max_split_blocks(device.multiprocessors) / blocks, most)));
}

/// One block for each multiprocessor, so that each prepares the input only once.
std::optional<Plan> plan_few_rows(const Device& device, const PackedWeight& weight, int64_t rows) {
  if (rows > FewRowsShape::kMaxRows) return std::nullopt;
  const int32_t strips = ceil_div(weight.strips, device.multiprocessors);
  const FewRowsShape shape(weight, static_cast<int>(rows), strips);
  if (shape.shared_bytes > kPortableSharedBytes) return std::nullopt;
  return Plan{.kernel = Kernel::few_rows,
              .blocks = ceil_div(weight.strips, strips),
              .shared_bytes = shape.shared_bytes,
              .strips_per_block = strips};
}

Plan plan_tiles(const Device& device, const PackedWeight& weight, int64_t rows, Kernel kernel) {
  constexpr int kFewestChunks = 3;  // any fewer, and merging costs more than splitting saves
  const TiledShape& shape = kernel == Kernel::short_tiles ? kShortTile : kTallTile;
  const int64_t tiles = ceil_div(rows, shape.rows) * ceil_div(weight.strips, TiledShape::kStrips);
  const int32_t splits = splits_to_fill(device, tiles, weight.chunks / kFewestChunks);
  return {.kernel = kernel,
          .blocks = tiles * splits,
          .shared_bytes = int64_t{shape.stages} * shape.stage_bytes(weight),
          .splits = splits};
}

}  // namespace

Plan plan_linear(const Device& device, const PackedWeight& weight, int64_t rows, std::string_view forced) {
  const auto kernel = forced_kernel(forced, "linear");
  if (kernel && kernel != Kernel::few_rows) return plan_tiles(device, weight, rows, *kernel);
  if (const auto plan = plan_few_rows(device, weight, rows)) return *plan;
  require(!kernel, "{} cannot hold {} rows of {} inputs", forced, rows, weight.padded_inputs());
  return plan_tiles(device, weight, rows,
                    rows <= int64_t{2} * kShortTile.rows ? Kernel::short_tiles : Kernel::tall_tiles);
}

Plan plan_attention(const Device& device, const Attention& op, std::string_view forced) {
  constexpr int32_t kMostSplits = 32;
  const int64_t rows = int64_t{op.query_extents.max_length} * (op.shape.query_heads / op.shape.kv_heads);
  const Kernel usual = rows <= int64_t{2} * kTile ? Kernel::split_keys : Kernel::query_tiles;
  const Kernel kernel = forced_kernel(forced, "attention").value_or(usual);

  const AttentionShape shape(op.shape.head_size, kernel == Kernel::split_keys);
  const int64_t tiles = ceil_div(rows, shape.rows) * op.shape.kv_heads * op.batch;
  const int32_t key_tiles = ceil_div(op.key_extents.max_length, shape.keys);
  const int32_t splits =
      kernel == Kernel::split_keys ? splits_to_fill(device, tiles, std::min(key_tiles, kMostSplits)) : 1;
  return {.kernel = kernel, .blocks = tiles * splits, .shared_bytes = shape.shared_bytes(), .splits = splits};
}

}  // namespace tercel::gpu
