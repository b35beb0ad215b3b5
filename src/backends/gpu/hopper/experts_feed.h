// What the warps of Hopper's grouped GEMM share, and the warps that feed the others.
//
// Any read of global memory waits behind all that the ring has asked for, which takes microseconds. So a
// tile's pairs are copied to shared memory well before they are needed.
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
    Job jobs[ExpertsShape::kMostJobs + 1];        ///< the block's, and then one with no rows
    int32_t next_pairs[ExpertsShape::kMostRows];  ///< of the tile that is to be gathered next
    int32_t ring_pairs[ExpertsShape::kRingRows];  ///< a tile's come with its first stage too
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
  TERCEL_DEVICE int32_t* pairs(int stage) const { return tables().ring_pairs + stage * tiling.rows; }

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

  /// The memory idles while the tokens are routed. So the blocks bring the end of every strip into the L2
  /// cache, in case that its expert is chosen.
  TERCEL_DEVICE void look_ahead(int threads) const {
    const PackedWeight& weight = product.weight;
    const int bytes = tiling.records_ahead * weight.record_bytes;
    TERCEL_LOOP
    for (int strip = thread_index() * tiling.clusters + block_index(); bytes > 0 && strip < weight.strips;
         strip += threads * tiling.clusters)
      prefetch(weight.data + int64_t{strip + 1} * weight.chunks * weight.record_bytes - bytes, bytes);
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
        if (chunk == 0) {
          fetch_pairs(pairs(stage), job.tile, lane_index(), kLanes);
          hold_for_copies(full);
          sync_warp();
        }
        if (!is_elected()) return;
        full.arrive_expecting(slabs * bytes);
        TERCEL_UNROLL
        for (int i = 0; i < kGroups; ++i) {
          if (i < slabs) copy_slab(shared_address(weights(stage)) + i * bytes, map, first + i, chunk, full);
        }
      });
    });
  }

  /// Eight lanes copy one row of a panel, and swizzle it as TMA would. A tile's spare rows keep whatever was
  /// there, since no row's sums depend on another's.
  TERCEL_DEVICE void feed_inputs(int thread) {
    const Matrix& input = product.op.input;
    const int column = thread % kAcross * kVector;
    const int first_row = thread / kAcross;
    fetch_own_pairs(tables().jobs[0].tile, thread);
    await_predecessor();
    for_each_job([&](const Job& job, const Job& next) {
      await_copies<0>();
      sync_warp();
      int starts[kHeld];  // of this thread's rows, in vectors. Looking them up would queue behind the copies.
      TERCEL_UNROLL
      for (int i = 0; i < kHeld; ++i)
        starts[i] = first_row + i * kDown < job.tile.rows ? tables().next_pairs[first_row + i * kDown] : -1;
      fetch_own_pairs(next.tile, thread);
      TERCEL_UNROLL
      for (int& start : starts)
        start = start < 0 ? start : start / experts.sharers * static_cast<int>(input.stride / kVector);
      fill_stages([&](int chunk, int stage, Barrier& full) {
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
  static constexpr int kAcross = kPanelWidth / kVector;
  static constexpr int kDown = kGatherers / kAcross;
  static constexpr int kHeld = ceil_div(ExpertsShape::kMostRows, kDown);  // rows, by a thread
  static_assert(kDown % 4 == 0, "the swizzle adds rows by XOR");

  /// Starts to copy the pairs of every `step`-th row.
  TERCEL_DEVICE void fetch_pairs(int32_t* to, const ExpertTile& tile, int first, int step) const {
    TERCEL_LOOP
    for (int row = first; row < tile.rows; row += step)
      copy_word_async(to + row, experts.sorted.members + tile.first + row);
  }

  /// Those of the rows that this thread's warp gathers.
  TERCEL_DEVICE void fetch_own_pairs(const ExpertTile& tile, int thread) const {
    sync_warp();
    fetch_pairs(tables().next_pairs, tile, thread / kAcross + thread % kAcross * kDown, kAcross * kDown);
    commit_copies();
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
