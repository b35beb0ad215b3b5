// What the warps of Hopper's GEMM by warpgroups share, and the two threads that feed the others.
#pragma once

#include "backends/gpu/hopper/copy.h"
#include "backends/gpu/kernels/formats.h"
#include "backends/gpu/launchers.h"

namespace tercel::gpu::hopper {

struct MappedProduct {
  RowsMap input;
  SlabsMap weight;
  PatchMap gated_output;  ///< optional: with it, the epilogue is that of gating.h
  ProductParams product;
};

using ProductTile = WarpgroupTiling::Tile;

/// A block's place in the grid, and its shared memory: the ring's inputs, its weights, room for sums, and the
/// barriers. A cluster has a block for each split.
template <class Weights, int kRows>
class ProductBlock {
 public:
  using Stages = Ring<ProductShape::kMostStages>;
  using Turn = Stages::Turn;
  static constexpr int kStageDepth = product_shape(kRows).stage_depth(Weights::kFormat);
  static constexpr int kStageBytes = product_shape(kRows).stage_bytes(Weights::kFormat);
  static constexpr int kStagesInChunk = product_shape(kRows).stages_in_chunk(Weights::kFormat);
  static_assert(sizeof(Stages) == ProductShape::kBarrierBytes);

  TERCEL_DEVICE explicit ProductBlock(const MappedProduct& params)
      : params(params), product(params.product), tiling(params.product.warpgroups) {}

  TERCEL_DEVICE int split() const { return block_index() % product.splits; }
  TERCEL_DEVICE Range chunks() const {
    return {first_chunk_of(split(), product.splits, product.weight),
            first_chunk_of(split() + 1, product.splits, product.weight)};
  }

  /// Calls `f(tile)` for each of the block's tiles.
  template <class F>
  TERCEL_DEVICE void for_each_tile(const F& f) const {
    TERCEL_LOOP
    for (int index = block_index() / product.splits; index < tiling.tiles; index += tiling.clusters)
      f(tiling.locate(index));
  }

  TERCEL_DEVICE static uint32_t input(int stage) {
    return shared_address(shared_memory()) + stage * kStageBytes;
  }
  TERCEL_DEVICE std::byte* weights(uint32_t stage) const {
    return shared_memory() + (tiling.weights_offset + stage / kStagesInChunk * tiling.chunk_bytes);
  }
  TERCEL_DEVICE Stages& ring() const {
    return *reinterpret_cast<Stages*>(shared_memory() + tiling.barriers_offset);
  }

  /// Weights can come while the previous kernel still runs.
  TERCEL_DEVICE void feed_weights() const {
    const int bytes = ProductShape::slab_bytes(product.weight);
    feed([&](const ProductTile& tile, int k, int stage, Barrier& full) {
      if (k % Weights::kDepth != 0) return full.arrive();
      full.arrive_expecting(tile.slabs * bytes);
      TERCEL_LOOP
      for (int i = 0; i < tile.slabs; ++i) {
        copy_slab(shared_address(weights(stage)) + i * bytes, params.weight, tile.first_slab + i,
                  k / Weights::kDepth, full);
      }
    });
  }

  TERCEL_DEVICE void feed_inputs() const {
    await_predecessor();
    feed([&](const ProductTile& tile, int k, int stage, Barrier& full) {
      full.arrive_expecting(kStageBytes);
      TERCEL_UNROLL
      for (int column = 0; column < kStageDepth; column += kPanelWidth)
        copy_panel(input(stage) + column * kRows * 2, params.input, tile.first_row, k + column, full);
    });
  }

  const MappedProduct& params;
  const ProductParams& product;
  const WarpgroupTiling& tiling;

 private:
  /// Calls `fetch(tile, k, stage, barrier)` for each of the block's stages, once there is room for it.
  template <class Fetch>
  TERCEL_DEVICE void feed(const Fetch& fetch) const {
    const Range mine = chunks();
    Turn next;
    for_each_tile([&](const ProductTile& tile) {
      TERCEL_LOOP
      for (int k = mine.begin * Weights::kDepth; k < mine.end * Weights::kDepth; k += kStageDepth) {
        const Turn turn = next.take(tiling.stages);
        ring().await_empty(turn);
        fetch(tile, k, turn.stage, ring().full[turn.stage]);
      }
    });
  }
};

}  // namespace tercel::gpu::hopper
