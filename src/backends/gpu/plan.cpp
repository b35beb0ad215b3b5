#include "backends/gpu/plan.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>

#include "core/check.h"

namespace tercel::gpu {
namespace {

std::optional<Kernel> forced_kernel(const Device& device, std::string_view name, std::string_view op) {
  if (name.empty()) return std::nullopt;
  const auto names = kernel_names(device);
  const auto found = std::ranges::find(names, name);
  require(found != names.end(), "there is no kernel named {}", quote(name));
  if (!name.starts_with(op)) return std::nullopt;
  return static_cast<Kernel>(found - names.begin());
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

/// Whether tensor maps can describe the op.
bool suits_tensor_maps(const Attention& op) {
  const auto is_describable = [](const Heads& heads) {
    return heads.data &&
           std::ranges::all_of(std::array{heads.outer, heads.token, heads.head},
                               [](int64_t stride) { return stride >= 0 && stride < int64_t{1} << 39; });
  };
  return is_aligned(op) && std::ranges::all_of(std::array{op.queries, op.keys, op.values}, is_describable) &&
         (!op.pages.table || op.pages.size % 8 == 0);
}

}  // namespace

std::span<const std::string_view> kernel_names(const Device& device) {
  static constexpr std::string_view kNames[] = {"linear/few-rows",      "linear/short-tiles",
                                                "linear/tall-tiles",    "attention/query-tiles",
                                                "attention/split-keys", "attention/warpgroups"};
  return std::span(kNames).first(device.is_hopper ? std::size(kNames)
                                                  : static_cast<size_t>(Kernel::warpgroups));
}

bool is_aligned(const void* data, std::initializer_list<int64_t> distances) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 &&
         std::ranges::all_of(distances, [](int64_t distance) { return distance % kVector == 0; });
}

bool is_aligned(const Attention& op) {
  return std::ranges::all_of(std::array{op.queries, op.keys, op.values, op.output}, [&](const Heads& heads) {
    return is_aligned(heads.data, {heads.outer, heads.token, heads.head, op.shape.head_size});
  });
}

Plan plan_warpgroups(const Device& device, const Attention& op, const WarpgroupShape& shape) {
  const int32_t length = op.query_extents.max_length;
  const int32_t sharers = op.shape.query_heads / op.shape.kv_heads;
  const auto tiles_of = [&](const QueryTiling& tiling) {
    return int64_t{op.batch} * tiling.strands * ceil_div(length, tiling.queries);
  };

  // The fewest tiles win. Heads that share one also share its keys, but they may not fill its rows exactly.
  const auto tiling_for = [&](int32_t groups) {
    const int32_t rows = groups * kGroupRows;
    QueryTiling best;
    for (int32_t heads = std::min(sharers, rows); heads > 0; --heads) {
      const QueryTiling tiling{groups, heads, rows / heads, op.shape.query_heads / heads};
      if (sharers % heads == 0 && (best.heads == 0 || tiles_of(tiling) < tiles_of(best))) best = tiling;
    }
    return best;
  };
  QueryTiling tiling = tiling_for(shape.groups);
  for (int32_t groups = shape.groups - 1; groups > 0; --groups) {
    const QueryTiling smaller = tiling_for(groups);
    if (tiles_of(smaller) <= std::max<int64_t>(tiles_of(tiling), device.multiprocessors)) tiling = smaller;
  }
  require(tiles_of(tiling) < kUnbounded, "attention: the op needs {} tiles, too many for one launch",
          tiles_of(tiling));

  // Where tiles differ in length, a section must be a few waves for its short ones to even out its long ones.
  const int32_t least_tiles = op.window.right < kUnbounded ? 3 * device.multiprocessors : 1;
  tiling.section = round_up(ceil_div(least_tiles, ceil_div(length, tiling.queries)), sharers / tiling.heads);
  tiling.most_tiles = static_cast<int32_t>(tiles_of(tiling));
  tiling.box_keys = std::gcd(shape.keys, op.pages.table ? op.pages.size : 0);
  tiling.per_head = ceil_div(1 << 16, tiling.heads);
  return {.kernel = Kernel::warpgroups,
          .blocks = std::min(tiling.most_tiles, device.multiprocessors),
          .tiling = tiling};
}

Plan plan_linear(const Device& device, const PackedWeight& weight, int64_t rows, std::string_view forced) {
  const auto kernel = forced_kernel(device, forced, "linear");
  if (kernel && kernel != Kernel::few_rows) return plan_tiles(device, weight, rows, *kernel);
  if (const auto plan = plan_few_rows(device, weight, rows)) return *plan;
  require(!kernel, "{} cannot hold {} rows of {} inputs", forced, rows, weight.padded_inputs());
  return plan_tiles(device, weight, rows,
                    rows <= int64_t{2} * kShortTile.rows ? Kernel::short_tiles : Kernel::tall_tiles);
}

Plan plan_attention(const Device& device, const Attention& op, std::string_view forced) {
  constexpr int32_t kMostSplits = 32;
  const int64_t rows = int64_t{op.query_extents.max_length} * (op.shape.query_heads / op.shape.kv_heads);
  const Kernel for_prompts =
      device.is_hopper && suits_tensor_maps(op) ? Kernel::warpgroups : Kernel::query_tiles;
  const Kernel kernel = forced_kernel(device, forced, "attention")
                            .value_or(rows <= int64_t{2} * kTile ? Kernel::split_keys : for_prompts);
  if (kernel == Kernel::warpgroups) {
    require(kernel == for_prompts, "{} cannot serve these strides or pages", forced);
    return plan_warpgroups(device, op, warpgroup_shape(op.shape.head_size, !is_plain(op)));
  }

  const AttentionShape shape(op.shape.head_size, kernel == Kernel::split_keys);
  const int64_t tiles = ceil_div(rows, shape.rows) * op.shape.kv_heads * op.batch;
  const int32_t key_tiles = ceil_div(op.key_extents.max_length, shape.keys);
  const int32_t splits =
      kernel == Kernel::split_keys ? splits_to_fill(device, tiles, std::min(key_tiles, kMostSplits)) : 1;
  return {.kernel = kernel, .blocks = tiles * splits, .shared_bytes = shape.shared_bytes(), .splits = splits};
}

}  // namespace tercel::gpu
