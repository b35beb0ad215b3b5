// The product for batches and prompts on Hopper.
//
// The weight is wgmma's register operand. Each warp streams one strip through a ring of its own, as it does
// for a few rows, and expands half a record while the tensor cores multiply the last. The rows come through a
// ring that the block shares, and the last warp to leave a stage refills it, so no warp waits for another or
// gives up its registers. When there are too few tiles to fill the device, a cluster splits a tile's inputs.
#include "backends/gpu/hopper/copy.h"
#include "backends/gpu/hopper/warpgroup.h"
#include "backends/gpu/kernels/epilogue.h"
#include "backends/gpu/kernels/record_ring.h"

namespace tercel::gpu::hopper {
namespace {

struct MappedProduct {
  RowsMap input;
  ProductParams product;
};

template <class Weights, int kRows>
class WarpgroupProduct {
 public:
  using Params = MappedProduct;
  static constexpr int kThreads = product_shape(kRows).most_groups * kGroupThreads;
  static constexpr int kBlocksPerProcessor = 1;

  TERCEL_DEVICE static void run(const Params& params) {
    WarpgroupProduct block(params);

    if (thread_index() < block.tiling_.input_stages) block.gate(thread_index()).init();
    if (thread_index() == 0) prefetch_map(params.input);
    publish_barriers();
    await_predecessor();
    if (thread_index() == 0) {
      TERCEL_LOOP
      for (int stage = 0; stage < block.tiling_.input_stages && block.k_ + stage * kStageDepth < block.end_k_;
           ++stage)
        block.fetch_input(stage, block.k_ + stage * kStageDepth);
    }

    Weights::with_reader(block.weight_, [&]<class Reader>(Reader) { block.template multiply<Reader>(); });
    block.finish();
  }

 private:
  using T = typename Weights::Value;

  static constexpr int kStageDepth = product_shape(kRows).stage_depth(Weights::kFormat);
  static constexpr int kStageBytes = product_shape(kRows).stage_bytes(Weights::kFormat);
  static constexpr int kBatch = Weights::kDepth / kTile / 2;  // steps that are expanded together

  /// Guards a stage of the input's ring.
  struct Gate {
    TERCEL_DEVICE void init() {
      full.init(1);
      departed = 0;
    }

    Barrier full;
    uint32_t departed;
  };
  static_assert(sizeof(Gate) == ProductTiling::kGateBytes);

  TERCEL_DEVICE explicit WarpgroupProduct(const Params& params)
      : params_(params),
        weight_(params.product.weight),
        tiling_(params.product.tiling),
        first_row_(block_index() / tiling_.splits % tiling_.row_tiles * kRows),  // neighbours share weights
        chunks_(first_chunk(split() + 1) - first_chunk(split())),
        k_(first_chunk(split()) * Weights::kDepth),
        end_k_(k_ + chunks_ * Weights::kDepth),
        ring_(weight_, tiling_.ring, std::min(first_strip() + uniform(warp_index()), weight_.strips - 1),
              first_chunk(split()), chunks_) {}

  TERCEL_DEVICE int first_chunk(int split) const { return split * weight_.chunks / tiling_.splits; }
  TERCEL_DEVICE int splits() const { return tiling_.splits.value(); }
  TERCEL_DEVICE int split() const { return block_index() % tiling_.splits; }
  TERCEL_DEVICE int first_strip() const {
    return block_index() / tiling_.splits / tiling_.row_tiles * tiling_.strips;
  }

  // Shared memory holds the input's ring, the warps' rings, and the gates.
  TERCEL_DEVICE static uint32_t input(int stage) {
    return shared_address(shared_memory()) + stage * kStageBytes;
  }
  TERCEL_DEVICE Gate& gate(int stage) const {
    return reinterpret_cast<Gate*>(shared_memory() + tiling_.gates_offset)[stage];
  }

  TERCEL_DEVICE void fetch_input(int stage, int k) const {
    Barrier& full = gate(stage).full;
    full.arrive_expecting(kStageBytes);
    TERCEL_UNROLL
    for (int column = 0; column < kStageDepth; column += kPanelWidth)
      copy_panel(input(stage) + column * kRows * 2, params_.input, first_row_, k + column, full);
  }

  /// Gives up the stage before the current one.
  TERCEL_DEVICE void leave(int stage) const {
    const int k = k_ + (tiling_.input_stages - 1) * kStageDepth;
    if (stage < 0 || k >= end_k_ || lane_index() != 0) return;
    const uint32_t others = tiling_.strips - 1;
    if (atomicInc(&gate(stage).departed, others) == others) fetch_input(stage, k);
  }

  template <class Reader>
  TERCEL_DEVICE void multiply() {
    Sums sums[kRows / kTile] = {};
    pin(sums);
    Operand<T> weights[2][kBatch] = {};

    int stage = 0;
    int previous = -1;
    uint32_t parity = 0;
    const std::byte* record = nullptr;
    int unread = 0;  // in this stage of the weights
    TERCEL_LOOP
    do {
      if (unread == 0) record = ring_.await(), unread = ring_.kRecords;
      Reader reader(weight_, record);
      TERCEL_UNROLL
      for (int step = 0; step < Weights::kDepth / kTile; step += kBatch) {
        const int column = step * kTile % kStageDepth;
        auto& batch = weights[step / kBatch % 2];
        TERCEL_UNROLL
        for (int i = 0; i < kBatch; ++i) batch[i] = reader.step(step + i);
        pin(batch);
        if (column == 0) gate(stage).full.await(parity);

        const Panels rows(input(stage), kRows);
        begin_products();
        TERCEL_UNROLL
        for (int i = 0; i < kBatch; ++i)
          multiply_async<T, kRows / kTile, false>(sums, batch[i], rows.at(0, column + i * kTile));
        commit_products();
        await_products<1>();
        pin(weights[1 - step / kBatch % 2]);

        if (column == 0) leave(previous);
        if (column + kBatch * kTile == kStageDepth) {
          previous = stage;
          k_ += kStageDepth;
          if (++stage == tiling_.input_stages) stage = 0, parity ^= 1;
        }
      }
      record += weight_.record_bytes;
      if (--unread == 0) ring_.release();
    } while (--chunks_ > 0);
    await_products<0>();
    pin(sums);
    store(sums);
  }

  /// The sums take the place of the rings.
  TERCEL_DEVICE static float* stored(int row, int output, const ProductTiling& tiling) {
    return reinterpret_cast<float*>(shared_memory()) + row * tiling.sum_stride() + output;
  }

  TERCEL_DEVICE void store(const Sums (&sums)[kRows / kTile]) const {
    sync_block();
    TERCEL_UNROLL
    for (int t = 0; t < kRows / kTile; ++t) {
      for_each_sum(sums[t], [&](int output, int row, float sum) {
        *stored(t * kTile + row, warp_index() * kTile + output, tiling_) = sum;
      });
    }
  }

  /// Each of a cluster's blocks finishes some of the rows.
  TERCEL_DEVICE void finish() const {
    const ProductParams& product = params_.product;
    const OutputTile tile{first_row_, first_strip() * kTile, tiling_.strips * kTile};
    const int rows = std::min(static_cast<int>(product.op.output.rows) - first_row_, kRows);
    const Range mine{split() * rows / tiling_.splits, (split() + 1) * rows / tiling_.splits};
    const int threads = tiling_.strips * kLanes;
    if (splits() == 1) {
      sync_block();
      constexpr int kAtOnce = kRows >= 128 ? 8 : 2;
      return tile.finish_quickly<T, kAtOnce>(product, mine, threads, [&](int row, int output) {
        return read_vector<Epilogue::kWidth>(stored(row, output, tiling_), DType::float32, kWhole);
      });
    }
    sync_cluster();
    tile.finish_quickly<T, 2>(product, mine, threads, [&](int row, int output) {
      return add_parts(splits(), [&](int rank) { return in_block(stored(row, output, tiling_), rank); });
    });
    linger();
  }

  const Params& params_;
  const PackedWeight& weight_;
  const ProductTiling& tiling_;
  int first_row_;
  int chunks_;  ///< that are left
  int k_;       ///< the first input of the current stage
  int end_k_;
  RecordRing<Weights> ring_;
};

}  // namespace
}  // namespace tercel::gpu::hopper

namespace tercel::gpu {

void launch_warpgroups(Stream* stream, const Plan& plan, const ProductParams& params) {
  const Grid grid{stream, plan.blocks, plan.shared_bytes, plan.product.strips * kLanes, plan.splits};
  const hopper::MappedProduct mapped{{params.op.input, plan.product.rows}, params};
  with_format(params.weight, [&]<class Weights>(Weights) {
    switch (plan.product.rows) {
      case 16: return launch<hopper::WarpgroupProduct<Weights, 16>>(grid, mapped);
      case 32: return launch<hopper::WarpgroupProduct<Weights, 32>>(grid, mapped);
      case 64: return launch<hopper::WarpgroupProduct<Weights, 64>>(grid, mapped);
      case 128: return launch<hopper::WarpgroupProduct<Weights, 128>>(grid, mapped);
      default: return launch<hopper::WarpgroupProduct<Weights, 256>>(grid, mapped);
    }
  });
}

}  // namespace tercel::gpu
