// LoRA's two small products. A task first takes a tile of rows down to its adapter's rank, and then other
// tasks take each tile up again to a panel of outputs. Every sum is one chain, so a row's bits are its own.
#include <algorithm>
#include <functional>

#include "backends/cpu/adapters.h"
#include "backends/cpu/kernels.h"
#include "core/arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/adapt.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {
namespace {

using Change = AdapterPanels::Change;

/// Writes [rows, rank].
void shrink(const Adapt& op, const AdapterTile& tile, const Change& change, float* shrunk) {
  constexpr int64_t kDepth = 256;
  HWY_ALIGN float inputs[AdapterTile::kRows * kDepth];
  float ones[AdapterTile::kRows];
  std::ranges::fill(ones, 1);
  for (int64_t first = 0; first < op.input.columns; first += kDepth) {
    const int64_t depth = std::min(kDepth, op.input.columns - first);
    for (int32_t i = 0; i < tile.count; ++i) {
      const int64_t row = op.rows ? op.rows[tile.rows[i]] : tile.rows[i];
      read_floats(op.input.data, op.input.dtype, row * op.input.stride + first, depth, inputs + i * kDepth);
    }
    multiply({inputs, kDepth, 1, &change.down[first * change.rank], shrunk, change.rank, depth,
              first > 0 ? ones : nullptr},
             tile.count, change.rank);
  }
}

/// A change of rank 0 gives zeros.
void expand(const Adapt& op, const AdapterTile& tile, const Change& change, const float* shrunk,
            int64_t panel) {
  constexpr int64_t kWidth = AdapterPanels::kWidth;
  const int64_t width = std::min(kWidth, op.output.columns - panel * kWidth);
  HWY_ALIGN float sums[AdapterTile::kRows * kWidth];
  if (change.rank == 0) {
    std::fill_n(sums, tile.count * kWidth, 0.0F);
  } else {
    multiply({shrunk, change.rank, 1, &change.up[panel * change.rank * kWidth], sums, kWidth, change.rank},
             tile.count, round_up(width, kLanes));
  }
  for (int32_t i = 0; i < tile.count; ++i) {
    float* row = sums + i * kWidth;
    const int64_t place = tile.rows[i] * op.output.stride + panel * kWidth;
    if (op.accumulate) {
      float before[kWidth];
      read_floats(op.output.data, op.output.dtype, place, width, before);
      std::transform(row, row + width, before, row, std::plus{});
    }
    write_floats(row, op.output.data, op.output.dtype, place, width);
  }
}

void adapt_tiles(ThreadPool& pool, const Adapt& op, float* scratch) {
  const auto& adapters = static_cast<const AdapterPanels&>(*op.adapters);
  const Change none;
  const auto change_of = [&](const AdapterTile& tile) -> const Change& {
    return tile.adapter == AdapterTile::kNoAdapter ? none : adapters.changes[tile.adapter];
  };
  const auto shrunk = [&](int64_t tile) {
    return scratch + tile * AdapterTile::kRows * adapters.largest_rank;
  };
  pool.for_each(op.tiles.count, [&](int64_t index) {
    const AdapterTile& tile = op.tiles.data[index];
    if (change_of(tile).rank > 0) shrink(op, tile, change_of(tile), shrunk(index));
  });
  const int64_t panels = ceil_div(op.output.columns, AdapterPanels::kWidth);
  pool.for_each(op.tiles.count * panels, [&](int64_t task) {
    const AdapterTile& tile = op.tiles.data[task / panels];
    if (change_of(tile).rank > 0 || !op.accumulate)
      expand(op, tile, change_of(tile), shrunk(task / panels), task % panels);
  });
}

}  // namespace
}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tercel::cpu {

HWY_EXPORT(adapt_tiles);

void adapt(ThreadPool& pool, const Adapt& op, float* scratch) {
  HWY_DYNAMIC_DISPATCH(adapt_tiles)(pool, op, scratch);
}

AdapterPanels::AdapterPanels(int64_t outputs, int64_t inputs, std::span<const LowRankMatrix> matrices)
    : Weight(outputs, inputs) {
  for (const auto& [down, up] : matrices) {
    Change& change = changes.emplace_back();
    change.rank = round_up(down.outputs, kRankStep);
    change.down.resize(inputs * change.rank);
    change.up.resize(round_up(outputs, kWidth) * change.rank);
    largest_rank = std::max(largest_rank, change.rank);
    for (int64_t r = 0; r < down.outputs; ++r) {
      for (int64_t k = 0; k < inputs; ++k)
        widen(down.values.get(), down.dtype, r * inputs + k, 1, &change.down[k * change.rank + r]);
      for (int64_t n = 0; n < outputs; ++n)
        widen(up.values.get(), up.dtype, n * up.inputs + r, 1,
              &change.up[(n / kWidth * change.rank + r) * kWidth + n % kWidth]);
    }
  }
}

}  // namespace tercel::cpu
#endif
