// One projection of a batch's experts on Hopper: a grouped GEMM whose rows are gathered and scattered.
//
// Blocks are persistent, and each job is one tile of an expert's pairs by a slab for each warpgroup. One warp
// feeds the ring with weights by TMA, and three gather the rows. The weight is wgmma's first operand, so a
// job's products are only as wide as its tile is tall, and one kernel serves decode and prefill. A warpgroup
// waits for its own products, while the others keep the tensor cores busy.
#include "backends/gpu/hopper/copy.h"
#include "backends/gpu/hopper/warpgroup.h"
#include "backends/gpu/kernels/expert_epilogue.h"
#include "backends/gpu/kernels/expert_tiles.h"
#include "backends/gpu/kernels/formats.h"

namespace tercel::gpu::hopper {
namespace {

constexpr int kRunRows = kTile / 2;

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

template <class Weights>
class ExpertsConsumer : ExpertsBlock {
 public:
  using ExpertsBlock::ExpertsBlock;

  TERCEL_DEVICE void consume() {
    for_each_job([&](const Job& job, const Job& /*next*/) __attribute__((always_inline)) {
      const int slab = job.first_slab + uniform(warp() / kGroupWarps);
      if (slab >= tiling.slabs) return for_each_stage([](int) { sync_warp(); });
      fetch_pairs(job.tile);
      const int strip = slab * ProductShape::kSlabStrips + warp() % kGroupWarps;
      Sums sums[kMostTiles];
      const Sums first = first_sums(product, job.tile.expert * experts.strips + strip, 0);
      TERCEL_UNROLL
      for (Sums& each : sums) each = first;
      pin(sums);
      Weights::with_reader(product.weight, [&]<class Reader>(Reader) {
        if constexpr (Weights::kFormat != Format::dense) {
          if (job.tile.rows <= kRunRows) return multiply_few_rows<Reader, 1>(sums[0]);
          if (job.tile.rows <= 2 * kRunRows) return multiply_few_rows<Reader, 2>(sums[0]);
        }
        switch (ceil_div(job.tile.rows, ExpertsShape::kRowStep)) {
          case 1: return multiply<Reader, 2>(sums);
          case 2: return multiply<Reader, 4>(sums);
          case 3: return multiply<Reader, 6>(sums);
          default: return multiply<Reader, 8>(sums);
        }
      });
      pin(sums);
      finish(sums, job.tile, strip);
    });
  }

 private:
  using T = typename Weights::Value;
  static constexpr int kMostTiles = ExpertsShape::kMostRows / kTile;

  /// Among those that compute.
  TERCEL_DEVICE static int warp() { return warp_index() - kGroupWarps; }
  TERCEL_DEVICE const std::byte* record(int stage) const {
    return weights(stage) + warp() * product.weight.record_bytes;
  }

  template <class Use>
  TERCEL_DEVICE void for_each_stage(const Use& use) {
    int chunks = product.weight.chunks;
    TERCEL_LOOP
    do {
      const Turn turn = next_.take(tiling.stages);
      ring().await_full(turn);
      use(turn.stage);
      ring().release_any(turn);
    } while (--chunks > 0);
  }

  template <class Reader, int kTiles>
  TERCEL_DEVICE void multiply(Sums* sums) {
    for_each_stage([&](int stage) {
      follow_reads();  // the rows did not come through the proxy that wgmma reads by
      const Panels rows(shared_address(inputs(stage, Weights::kDepth)), tiling.rows);
      if constexpr (Weights::kFormat == Format::dense) {
        multiply_panel<kTiles>(sums, weights(stage), rows);
      } else {
        multiply_record<kTiles>(sums, Reader(product.weight, record(stage)), rows);
      }
    });
  }

  /// A wgmma takes as long for 8 rows as for 64, and can then only just keep up with the memory. So for a few
  /// runs of 8 rows each warp multiplies by itself, with `mma.sync`, which rounds alike.
  template <class Reader, int kRuns>
  TERCEL_DEVICE void multiply_few_rows(Sums& sums) {
    const int lane = settle(lane_index());
    const int row = lane & (kRunRows - 1);
    const int place = row * kPanelWidth + (lane / kRunRows ^ row) * kVector;
    for_each_stage([&](int stage) {
      const Reader reader(product.weight, record(stage));
      const T* panels = reinterpret_cast<const T*>(inputs(stage, Weights::kDepth));
      TERCEL_UNROLL
      for (int k = 0; k < Weights::kDepth; k += 2 * kTile) {
        const Operand<T> weights[] = {reader.step(k / kTile), reader.step(k / kTile + 1)};
        const int column = k % kPanelWidth;
        TERCEL_UNROLL
        for (int run = 0; run < kRuns; ++run) {
          const Operand<T> both = load_matrices(panels + (k - column) * tiling.rows +
                                                run * kRunRows * kPanelWidth + (place ^ column));
          mma_m16n8k16(sums.values + 4 * run, weights[0], both.pairs);
          mma_m16n8k16(sums.values + 4 * run, weights[1], both.pairs + 2);
        }
      }
      follow_reads();
      sync_warp();
    });
  }

  template <int kTiles>
  TERCEL_DEVICE static void multiply_panel(Sums* sums, const std::byte* slabs, const Panels& rows) {
    const Panels slab(shared_address(slabs) + uniform(warp() / kGroupWarps) * kGroupRows * kPanelBytes,
                      kGroupRows);
    begin_products();
    TERCEL_UNROLL
    for (int k = 0; k < kPanelWidth; k += kTile)
      multiply_async<T, kTiles, true>(sums, slab.at(0, k), rows.at(0, k));
    commit_products();
    await_products<0>();
  }

  template <int kTiles, class Reader>
  TERCEL_DEVICE static void multiply_record(Sums* sums, const Reader& reader, const Panels& rows) {
    constexpr int kBatch = 4;  // steps that are expanded together
    TERCEL_UNROLL
    for (int step = 0; step < Weights::kDepth / kTile; step += kBatch) {
      Operand<T> batch[kBatch];
      TERCEL_UNROLL
      for (int i = 0; i < kBatch; ++i) batch[i] = reader.step(step + i);
      pin(batch);
      begin_products();
      TERCEL_UNROLL
      for (int i = 0; i < kBatch; ++i)
        multiply_async<T, kTiles, false>(sums, batch[i], rows.at(0, (step + i) * kTile));
      commit_products();
      await_products<0>();
    }
  }

  TERCEL_DEVICE std::byte* own_stash() const {
    return shared_memory() + tiling.stash_offset + warp() * ExpertsShape::kStashBytes;
  }

  /// The epilogue's pairs wait in the stash, so that it need not wait for them.
  TERCEL_DEVICE void fetch_pairs(const ExpertTile& tile) const {
    sync_warp();
    TERCEL_LOOP
    for (int row = settle(lane_index()); row < tile.rows; row += kLanes)
      copy_word_async(own_stash() + row * sizeof(int32_t), experts.sorted.members + tile.first + row);
    commit_copies();
  }

  /// A warp's sums pass through its own stash, so that a lane gets neighbouring outputs of one pair.
  TERCEL_DEVICE void finish(const Sums (&sums)[kMostTiles], const ExpertTile& tile, int strip) const {
    constexpr int kAcross = kTile / Epilogue::kWidth;
    constexpr int kDown = kLanes / kAcross;
    constexpr int kStride = ExpertsShape::kSumStride;
    auto* stash = reinterpret_cast<float*>(own_stash());
    const int lane = settle(lane_index());
    const int output = lane % kAcross * Epilogue::kWidth;
    const int first_row = lane / 8 + lane / kAcross % 2 * 4;  // rows that are four apart share no bank
    const PairEpilogue epilogue(product, strip * kTile + output);
    await_copies<0>();
    sync_warp();
    int pairs[ExpertsShape::kMostRows / kLanes];
    TERCEL_UNROLL
    for (int i = 0; i < ExpertsShape::kMostRows / kLanes; ++i)
      pairs[i] = reinterpret_cast<const int32_t*>(stash)[i * kLanes + lane];

    const auto write_all = [&](const auto& write) {
      TERCEL_UNROLL
      for (int t = 0; t < kMostTiles; ++t) {
        if (t * kTile >= tile.rows) break;
        sync_warp();
        for_each_sum(sums[t], [&](int column, int row, float sum) { stash[row * kStride + column] = sum; });
        sync_warp();
        TERCEL_UNROLL
        for (int row = t * kTile; row < (t + 1) * kTile; row += kDown) {
          const int pair = from_lane(pairs[row / kLanes], row % kLanes + first_row);
          const auto values = read_vector<Epilogue::kWidth>(
              stash + (row % kTile + first_row) * kStride + output, DType::float32, kWhole);
          if (row + first_row < tile.rows) write(pair, values);
        }
      }
    };
    const auto gate_all = [&](const Gating& gating) {
      write_all(
          [&](int pair, const auto& values) { epilogue.write_gated(pair, values, gating, dtype_of<T>()); });
    };
    // The usual gating gets code of its own, with no branches left in it.
    if (!product.op.gated) {
      write_all([&](int pair, const auto& values) { epilogue.write_plain(pair, values, dtype_of<T>()); });
    } else if (experts.gating.activation == Activation::silu && experts.gating.limit == 0) {
      gate_all({});
    } else {
      gate_all(experts.gating);
    }
  }

  Turn next_;
};

template <class Weights>
struct WarpgroupExperts {
  using Params = MappedExperts;
  static constexpr int kGroups = ExpertsShape::groups(Weights::kFormat);
  using Producer = ExpertsProducer<Weights::kDepth, kGroups>;
  using Shares = Registers<kGroups, kGroups == 4 ? 32 : 40>;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kBlocksPerProcessor = 1;

  TERCEL_DEVICE static void run(const Params& params) {
    const ExpertsBlock block(params);
    if (thread_index() == 0) block.ring().init(kGroups * kGroupWarps, 1 + Producer::kGatherers);
    if (thread_index() == kLanes) prefetch_map(params.weight);
    // The second projection starts only once the first has seen the routing finish, so its weights can come
    // while the first still runs.
    params.product.op.gated ? await_predecessor_only() : forget_cached();
    block.list_jobs(kThreads / kLanes);
    publish_barriers();

    if (group_index() == 0) {
      Shares::give();
      const int warp = uniform(warp_index());
      if (warp == 0) {
        Producer(params).feed_weights(params.weight);
      } else {
        await_predecessor();
        Producer(params).feed_inputs(thread_index() - kLanes);
      }
    } else {
      Shares::take();
      ExpertsConsumer<Weights>(params).consume();
    }
  }
};

}  // namespace
}  // namespace tercel::gpu::hopper

namespace tercel::gpu {

void launch_expert_warpgroups(Stream* stream, const Plan& plan, const ProductParams& params,
                              const ExpertProjection& experts) {
  with_format(params.weight, [&]<class Weights>(Weights) {
    launch<hopper::WarpgroupExperts<Weights>>({stream, plan.blocks, plan.shared_bytes},
                                              {hopper::SlabsMap(params.weight), params, experts});
  });
}

}  // namespace tercel::gpu
