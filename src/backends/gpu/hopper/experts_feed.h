// What the warps of Hopper's grouped GEMM share, and the warps that feed the others.
#pragma once

#include "backends/gpu/hopper/copy.h"
#include "backends/gpu/hopper/warpgroup.h"
#include "backends/gpu/kernels/expert_tiles.h"

namespace tercel::gpu::hopper {

struct MappedExperts {
  SlabsMap weight;
  ProductParams product;
  ExpertProjection experts;
};

/// What the warps of a block share.
class ExpertsBlock {
 public:
  using Stages = Ring<ExpertsShape::kMostStages>;
  using Turn = Stages::Turn;

  struct alignas(16) Job {
    ExpertTile tile;
    int first_slab;  ///< within the expert
  };

  struct Tables {
    Stages ring;
    Job jobs[ExpertsShape::kMostJobs + 1];  ///< the block's, and then one with no rows
  };
  static_assert(sizeof(Tables) <= ExpertsShape::kTableBytes);

  TERCEL_DEVICE explicit ExpertsBlock(const MappedExperts& params)
      : product(params.product), experts(params.experts), tiling(params.product.warpgroups) {}

  TERCEL_DEVICE Tables& tables() const {
    return *reinterpret_cast<Tables*>(shared_memory() + tiling.barriers_offset);
  }
  TERCEL_DEVICE Stages& ring() const { return tables().ring; }
  TERCEL_DEVICE std::byte* inputs(int stage, int depth) const {
    return shared_memory() + stage * tiling.rows * depth * 2;
  }
  TERCEL_DEVICE std::byte* weights(int stage) const {
    return shared_memory() + (tiling.weights_offset + stage * tiling.chunk_bytes);
  }

  /// The warps take turns, and each stops at its first job that does not exist. Neighbouring blocks share
  /// their inputs, and those a little further apart their weights.
  TERCEL_DEVICE void list_jobs(int warps) const {
    const ExpertTiles tiles(experts);
    TERCEL_LOOP
    for (int i = uniform(warp_index()); i <= ExpertsShape::kMostJobs; i += warps) {
      const int index = block_index() + i * tiling.clusters;
      const ExpertTile tile = tiles[index / tiling.wide.count];
      if (lane_index() == 0) tables().jobs[i] = {tile, index % tiling.wide.count * tiling.groups};
      if (tile.rows == 0) return;
      touch_members(tile);
    }
  }

  /// Calls `f(job, next)` for each of the block's jobs.
  template <class F>
  TERCEL_DEVICE void for_each_job(const F& f) const {
    TERCEL_LOOP
    for (int i = 0;; ++i) {
      const auto [tile, first_slab] = tables().jobs[i];
      if (uniform(tile.rows) == 0) return;
      f(Job{{uniform(tile.expert), uniform(tile.first), uniform(tile.rows)}, uniform(first_slab)},
        tables().jobs[i + 1]);
    }
  }

  /// Brings a tile's pairs into the L1 cache, since a miss takes microseconds while the ring keeps the memory
  /// busy.
  TERCEL_DEVICE void touch_members(const ExpertTile& tile) const {
    if (const int row = lane_index() * 8; row < tile.rows) touch(experts.sorted.members + tile.first + row);
  }

  const ProductParams& product;
  const ExpertProjection& experts;
  const WarpgroupTiling& tiling;
};

template <int kDepth, int kGroups>
class ExpertsProducer : ExpertsBlock {
 public:
  static constexpr int kGatherers = (kGroupWarps - 1) * kLanes;

  using ExpertsBlock::ExpertsBlock;

  TERCEL_DEVICE void feed_weights(const SlabsMap& map) {
    const int bytes = ProductShape::slab_bytes(product.weight);
    for_each_job([&](const Job& job, const Job& /*next*/) {
      const int slabs = std::min(tiling.slabs - job.first_slab, int{kGroups});
      const int first = job.tile.expert * tiling.slabs + job.first_slab;
      fill_stages([&](int chunk, int stage, Barrier& full) {
        if (!is_elected()) return;
        full.arrive_expecting(slabs * bytes);
        TERCEL_UNROLL
        for (int i = 0; i < kGroups; ++i) {
          if (i < slabs) copy_slab(shared_address(weights(stage)) + i * bytes, map, first + i, chunk, full);
        }
      });
    });
    if (product.next_weight.data) look_ahead();
  }

  /// Eight lanes copy one row of a panel, and swizzle it as TMA would. A tile's spare rows keep whatever was
  /// there, since no row's sums depend on another's.
  TERCEL_DEVICE void feed_inputs(int thread) {
    constexpr int kAcross = kPanelWidth / kVector;
    constexpr int kDown = kGatherers / kAcross;
    static_assert(kDown % 4 == 0, "the swizzle adds rows by XOR");
    constexpr int kHeld = ceil_div(ExpertsShape::kMostRows, kDown);
    const Matrix& input = product.op.input;
    const int first_row = thread / kAcross;
    const int column = thread % kAcross * kVector;
    for_each_job([&](const Job& job, const Job& next) {
      int starts[kHeld];  // of this thread's rows, in vectors. Looking them up would queue behind the copies.
      const int32_t* members = experts.sorted.members + job.tile.first;
      TERCEL_UNROLL
      for (int i = 0; i < kHeld; ++i)
        starts[i] = first_row + i * kDown < job.tile.rows ? members[first_row + i * kDown] : -1;
      TERCEL_UNROLL
      for (int& start : starts)
        start = start < 0 ? start : start / experts.sharers * static_cast<int>(input.stride / kVector);
      fill_stages([&](int chunk, int stage, Barrier& full) {
        if (chunk + 2 == product.weight.chunks) touch_members(next.tile);
        const int k = chunk * kDepth + column;
        const uint16_t* from = static_cast<const uint16_t*>(input.data) + k;
        std::byte* to = inputs(stage, kDepth) + first_row * kPanelBytes;
        TERCEL_UNROLL
        for (int i = 0; i < kHeld; ++i) {
          if (i * kDown >= job.tile.rows) break;
          pin(starts[i]);  // or the compiler would hold whole addresses, and run out of registers
          if (starts[i] < 0) continue;
          const uint16_t* source = from + int64_t{starts[i]} * kVector;
          const int place = i * kDown * kPanelBytes + (column ^ ((first_row ^ i * kDown) & 7) * kVector) * 2;
          TERCEL_UNROLL
          for (int j = 0; j < kDepth; j += kPanelWidth)
            copy_async(to + place + j * tiling.rows * 2, source + j, k + j < static_cast<int>(input.columns));
        }
        arrive_after_copies(full);
      });
    });
    commit_copies();
    await_copies<0>();
  }

 private:
  /// The memory would idle while this launch ends and the second projection starts, so the block brings the
  /// start of its first job there into the L2 cache. A lane takes a strip.
  TERCEL_DEVICE void look_ahead() const {
    constexpr int kChunksAhead = 6;
    const PackedWeight& next = product.next_weight;
    const int strips = tiling.groups * ProductShape::kSlabStrips;
    const int across = ceil_div(next.strips, strips);
    const ExpertTile tile = ExpertTiles(experts)[block_index() / across];
    const int strip = block_index() % across * strips + lane_index();
    if (tile.rows == 0 || lane_index() >= strips || strip >= next.strips) return;
    prefetch(next.data + (int64_t{tile.expert} * next.strips + strip) * next.chunks * next.record_bytes,
             std::min(next.chunks, kChunksAhead) * next.record_bytes);
  }

  /// Calls `fetch(chunk, stage, barrier)` for each of a job's stages, once there is room for it.
  template <class Fetch>
  TERCEL_DEVICE void fill_stages(const Fetch& fetch) {
    TERCEL_LOOP
    for (int chunk = 0; chunk < product.weight.chunks; ++chunk) {
      const Turn turn = next_.take(tiling.stages);
      ring().await_empty(turn);
      fetch(chunk, turn.stage, ring().full[turn.stage]);
      sync_warp();
    }
  }

  Turn next_;
};

}  // namespace tercel::gpu::hopper
