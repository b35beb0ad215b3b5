// One projection of a batch's experts on Hopper: a grouped GEMM whose rows are gathered and scattered.
//
// Blocks are persistent, and each job is one tile of an expert's pairs by a slab for each warpgroup. One warp
// feeds the ring with weights by TMA, and three gather the rows. The weight is wgmma's first operand, so a
// job's products are only as wide as its tile is tall, and one kernel serves decode and prefill. A warpgroup
// waits for its own products, while the others keep the tensor cores busy.
#include "backends/gpu/hopper/experts_feed.h"
#include "backends/gpu/kernels/expert_epilogue.h"
#include "backends/gpu/kernels/formats.h"

namespace tercel::gpu::hopper {
namespace {

constexpr int kRunRows = kTile / 2;  ///< of one `mma.sync`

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
