// The GEMM for batches and prefill on Hopper, with any weight format and any epilogue.
//
// The weight is wgmma's first operand, so a tile can have as few as 16 rows. Blocks are persistent. One
// thread feeds a ring with weights and another with inputs, and each warpgroup multiplies a slab of 64
// outputs. Under split-K each split is a block, and a cluster adds up its splits in shared memory.
#pragma once

#include "backends/gpu/hopper/appending.h"
#include "backends/gpu/hopper/gating.h"
#include "backends/gpu/hopper/linear_feed.h"
#include "backends/gpu/kernels/epilogue.h"

namespace tercel::gpu::hopper {

/// `Block` is a `ProductBlock` with a main loop. It has `kMostGroups`, `kLendsRegisters`,
/// `opening(strip)`, which gives a tile's first sums, and `multiply(strip, sums)`.
template <class Block>
class WarpgroupProduct : Block {
  static constexpr int kRows = Block::shape().rows;
  using Block::kLendsRegisters;
  using Block::kMostGroups;

 public:
  using Params = MappedProduct;
  static constexpr int kThreads = (kMostGroups + 1) * kGroupThreads;
  static constexpr int kBlocksPerProcessor = 1;

  TERCEL_DEVICE static void run(const Params& params) {
    const Block block(params);
    if (thread_index() == 0)
      block.ring().init(block.tiling.groups * kGroupWarps << block.paired(), 2, block.tiling.stages);
    if (thread_index() == kLanes) {
      prefetch_map(params.weight);
      prefetch_map(params.input);
    }
    publish_barriers();
    if (block.paired()) sync_cluster();

    if (group_index() == 0) {
      if constexpr (kLendsRegisters) Registers<kMostGroups>::give();
      const int warp = uniform(warp_index());
      if (warp == 0 && is_elected()) block.feed_weights();
      if (warp == 1 && is_elected()) block.feed_inputs();
      if (warp == 2 && params.product.lookahead.pages > 0) block.look_ahead();
    } else {
      if constexpr (kLendsRegisters) Registers<kMostGroups>::take();
      WarpgroupProduct(params).consume();
    }
  }

  static void start(Stream* stream, const Plan& plan, const ProductParams& params, const Matrix& input) {
    const WarpgroupTiling& tiling = plan.warpgroups;
    const Linear& op = params.op;
    const bool gates_in_registers =
        op.gated && !op.accumulate && !op.addend.data && plan.splits == 1 && params.output_is_whole &&
        op.output.dtype == params.weight.dtype &&
        (op.activation == Activation::silu || op.activation == Activation::gelu_tanh);
    launch<WarpgroupProduct>({stream, plan.blocks, plan.shared_bytes, (tiling.groups + 1) * kGroupThreads,
                              plan.splits * tiling.sharers},
                             {{input, tiling.rows / tiling.sharers},
                              SlabsMap(params.weight),
                              gates_in_registers ? PatchMap(op.output) : PatchMap(),
                              params});
  }

 private:
  using T = typename Block::Value;
  using Turn = typename Block::Turn;
  using Block::group;
  using Block::product;
  using Block::tiling;
  using Results = OutputTile<kGroupRows, kGroupThreads>;

  static constexpr int kTiles = kRows / kTile;
  static constexpr int kRoundRows = Block::shape().stashed_rows(Block::kFormat, false);
  static constexpr int kAllConsumers = 1 + kMostGroups;  // a hardware barrier, after each warpgroup's own

  TERCEL_DEVICE explicit WarpgroupProduct(const Params& params) : Block(params) {}

  TERCEL_DEVICE void consume() {
    // With all the readers of blocks in it, this body is too large to be inlined unasked.
    this->for_each_tile([&](const ProductTile& tile) __attribute__((always_inline)) {
      const int slab = tile.first_slab + uniform(group());
      const int strip = slab * ProductShape::kSlabStrips + warp_index() % kGroupWarps;
      const bool is_idle = slab >= tile.first_slab + tile.slabs;
      Sums sums[kTiles];
      const Sums first = Block::opening(strip);
      TERCEL_UNROLL
      for (Sums& each : sums) each = first;
      pin(sums);
      if (is_idle) {
        skip();
      } else {
        this->multiply(strip, sums);
      }
      pin(sums);

      // A block with only one tile keeps its sums where the rings were.
      if (tiling.stash_offset == 0) meet_at(kAllConsumers, tiling.groups * kGroupThreads);
      const Coordinate corner{tile.first_row, slab * kGroupRows};
      const int rows =
          is_idle ? 0 : std::min(static_cast<int>(product.op.output.rows) - tile.first_row, int{kRows});
      if (this->params.gated_output.matrix.data) {
        if (!is_idle) finish_gated(sums, corner);
      } else {
        !Block::shape().is_fp8&& product.splits.value() > 1 ? finish_split(sums, corner, rows)
                                                            : finish_whole(sums, corner, rows);
      }
    });
    await_patches();
  }

  /// A warpgroup that has no slab of a tile must still let the ring turn.
  TERCEL_DEVICE void skip() {
    TERCEL_LOOP
    for (int i = 0; i < this->chunks().size() * Block::kStagesInChunk; ++i) {
      const Turn turn = this->await_stage();
      sync_warp();  // without this the compiler keeps the ring's state out of the uniform registers
      Block::release(turn);
    }
  }

  /// The sums pass through shared memory, so that a thread gets neighbouring outputs of one row.
  TERCEL_DEVICE float* stashed(int rows, int row, int output) const {
    return reinterpret_cast<float*>(shared_memory() + tiling.stash_offset) +
           (group() * rows + row) * ProductShape::kSumStride + output;
  }

  template <int kCount>
  TERCEL_DEVICE void stash(const Sums* sums) const {
    float* mine = stashed(kCount, 0, warp_index() % kGroupWarps * kTile);
    TERCEL_UNROLL
    for (int t = 0; t < kCount / kTile; ++t) {
      for_each_sum(sums[t], [&](int output, int row, float sum) {
        mine[(t * kTile + row) * ProductShape::kSumStride + output] = sum;
      });
    }
  }

  TERCEL_DEVICE void finish_whole(const Sums (&sums)[kTiles], Coordinate corner, int rows) const {
    TERCEL_LOOP
    for (int first = 0; first < kRows && first < rows; first += kRoundRows) {
      TERCEL_UNROLL
      for (int row = 0; row < kRows; row += kRoundRows) {
        if (row == first) stash<kRoundRows>(sums + row / kTile);
      }
      meet_at(1 + group(), kGroupThreads);
      finish<kRows == 128 ? 2 : 4>(corner, {first, std::min(first + kRoundRows, rows)},
                                   [&](int row, int output) {
                                     return read_vector<Epilogue::kWidth>(
                                         stashed(kRoundRows, row - first, output), DType::float32, kWhole);
                                   });
      meet_at(1 + group(), kGroupThreads);
    }
  }

  /// A slab of 64 outputs makes 32 results, so each tile of rows makes one patch.
  TERCEL_DEVICE void finish_gated(const Sums (&sums)[kTiles], Coordinate corner) const {
    constexpr int kPatchBytes = PatchMap::kValues * sizeof(T);
    constexpr int kAtOnce = std::min(kRoundRows * kGroupRows * 4 / kPatchBytes, int{kTiles});
    const uint32_t patches =
        shared_address(shared_memory()) + tiling.stash_offset + group() * kAtOnce * kPatchBytes;
    TERCEL_UNROLL
    for (int first = 0; first < kTiles; first += kAtOnce) {
      const auto gate_all = [&](Activation activation) {
        TERCEL_UNROLL
        for (int t = 0; t < kAtOnce; ++t)
          gate_tile<T>(product, activation, sums[first + t], patches + t * kPatchBytes);
      };
      await_patches();
      meet_at(1 + group(), kGroupThreads);
      product.op.activation == Activation::silu ? gate_all(Activation::silu)
                                                : gate_all(Activation::gelu_tanh);
      publish_shared();
      meet_at(1 + group(), kGroupThreads);
      if (lane_index() == 0) {
        TERCEL_LOOP
        for (int t = warp_index() % kGroupWarps; t < kAtOnce; t += kGroupWarps)
          send_patch(this->params.gated_output, corner.row + (first + t) * kTile, corner.column / 2,
                     patches + t * kPatchBytes, false);
        commit_patches();
      }
      sync_warp();
    }
  }

  /// Each split's block finishes some of the rows.
  TERCEL_DEVICE void finish_split(const Sums (&sums)[kTiles], Coordinate corner, int rows) const {
    stash<kRows>(sums);
    sync_cluster();
    const Range mine{this->split() * rows / product.splits, (this->split() + 1) * rows / product.splits};
    finish<kRows <= 32 ? 1 : 2>(corner, mine, [&](int row, int output) {
      return add_parts<kLargestCluster>(
          product.splits.value(), [&](int split) { return in_block(stashed(kRows, row, output), split); });
    });
    linger();
  }

  /// Each form that a decoder has gets a loop of its own, with no branches left in it.
  template <int kAtOnce, class Total>
  TERCEL_DEVICE void finish(Coordinate corner, Range rows, const Total& total) const {
    // Settling the thread's index keeps every form's addresses from being hoisted, and held in registers.
    const Results results{corner.row, corner.column, settle(thread_index()) & (kGroupThreads - 1)};
    const EpilogueForm actual = EpilogueForm::of(product);
    if (actual == EpilogueForm{.dtype = DType::float32, .accumulate = true})
      return add_to_residual<kAtOnce>(results, rows, total);
    if (product.appends_simply) return append<kAtOnce>(results, rows, total);
    constexpr EpilogueForm kPlain{dtype_of<T>()};
    actual == kPlain ? results.template finish<kAtOnce>(product, kPlain, rows, total)
                     : results.template finish<1>(product, actual, rows, total);
  }

  template <int kAtOnce, class Total>
  TERCEL_DEVICE void append(const Results& results, Range rows, const Total& total) const {
    const int output = results.first_output + results.my_output();
    if (output >= product.outputs) return;
    const Appender<T> appender(product, output);
    const auto first = static_cast<int>(results.first_row);
    TERCEL_LOOP
    for (int row = rows.begin + results.my_row(); row < rows.end; row += kAtOnce * Results::kDown) {
      appender.template finish<kAtOnce, Results::kDown>(
          first + row, first + rows.end, [&](int each) { return total(each - first, results.my_output()); });
    }
  }

  /// Each value gets a single addition, so the result does not depend on timing.
  template <int kAtOnce, class Total>
  TERCEL_DEVICE void add_to_residual(const Results& results, Range rows, const Total& total) const {
    const Matrix& residual = product.op.output;
    const int output = results.first_output + results.my_output();
    if (output >= product.outputs) return;
    float* first = static_cast<float*>(residual.data) + results.first_row * residual.stride + output;
    TERCEL_LOOP
    for (int row = rows.begin + results.my_row(); row < rows.end; row += kAtOnce * Results::kDown) {
      Epilogue::Values sums[kAtOnce];
      TERCEL_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        sums[i] = total(std::min(row + i * Results::kDown, rows.end - 1), results.my_output());
      TERCEL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (row + i * Results::kDown < rows.end)
          add_in_memory(first + (row + i * Results::kDown) * residual.stride,
                        Epilogue::in_full(product, sums[i]).at);
      }
    }
  }
};

}  // namespace tercel::gpu::hopper
