// The GEMM for batches and prefill on Hopper, with any weight format and any epilogue.
//
// The weight is wgmma's first operand, so a tile can have as few as 16 rows. Blocks are persistent. One
// thread feeds a ring with weights and another with inputs, and each warpgroup multiplies a slab of 64
// outputs. It expands part of a record in registers while the tensor cores multiply the last. Under
// split-K each split is a block, and a cluster adds up its splits in shared memory.
#include "backends/gpu/hopper/gating.h"
#include "backends/gpu/hopper/linear_feed.h"
#include "backends/gpu/hopper/warpgroup.h"
#include "backends/gpu/kernels/epilogue.h"

namespace tercel::gpu::hopper {
namespace {

template <class Weights, int kRows, bool kIsCrowded>
class WarpgroupProduct : ProductBlock<Weights, kRows> {
  using Block = ProductBlock<Weights, kRows>;
  static constexpr int kMostGroups = kIsCrowded ? kCrowdedGroups : product_shape(kRows).most_groups;
  static constexpr bool kLendsRegisters = kRows >= 128 || kIsCrowded || Weights::kFormat == Format::blocks;

 public:
  using Params = MappedProduct;
  static constexpr int kThreads = (kMostGroups + 1) * kGroupThreads;
  static constexpr int kBlocksPerProcessor = 1;

  TERCEL_DEVICE static void run(const Params& params) {
    const Block block(params);
    if (thread_index() == 0) block.ring().init(block.tiling.groups * kGroupWarps, 2, block.tiling.stages);
    if (thread_index() == kLanes) {
      prefetch_map(params.weight);
      prefetch_map(params.input);
    }
    publish_barriers();

    if (group_index() == 0) {
      if constexpr (kLendsRegisters) Registers<kMostGroups>::give();
      const int warp = uniform(warp_index());
      if (warp == 0 && is_elected()) block.feed_weights();
      if (warp == 1 && is_elected()) block.feed_inputs();
    } else {
      if constexpr (kLendsRegisters) Registers<kMostGroups>::take();
      WarpgroupProduct(params).consume();
    }
  }

 private:
  using T = typename Weights::Value;
  using Turn = typename Block::Turn;
  using Block::kStageDepth;
  using Block::product;
  using Block::tiling;
  using Results = OutputTile<kGroupRows, kGroupThreads>;

  static constexpr bool kIsDense = Weights::kFormat == Format::dense;
  static constexpr int kTiles = kRows / kTile;
  static constexpr int kRoundRows = product_shape(kRows).stashed_rows(false);
  static constexpr int kAllConsumers = 1 + kMostGroups;  // a hardware barrier, after each warpgroup's own

  TERCEL_DEVICE explicit WarpgroupProduct(const Params& params) : Block(params) {}

  /// Among those that compute.
  TERCEL_DEVICE static int group() { return thread_index() / kGroupThreads - 1; }

  TERCEL_DEVICE void consume() {
    // With all the readers of blocks in it, this body is too large to be inlined unasked.
    this->for_each_tile([&](const ProductTile& tile) __attribute__((always_inline)) {
      const int slab = tile.first_slab + uniform(group());
      const int strip = slab * ProductShape::kSlabStrips + warp_index() % kGroupWarps;
      const bool is_idle = slab >= tile.first_slab + tile.slabs;
      Sums sums[kTiles];
      const Sums first = first_sums(product, strip, this->split());
      TERCEL_UNROLL
      for (Sums& each : sums) each = first;
      pin(sums);
      if (is_idle) {
        skip();
      } else if constexpr (kIsDense) {
        multiply_panels(sums);
      } else {
        Weights::with_reader(product.weight, [&]<class Reader>(Reader) { multiply_records<Reader>(sums); });
      }
      pin(sums);

      // A block with only one tile keeps its sums where the rings were.
      if (tiling.stash_offset == 0) meet_at(kAllConsumers, tiling.groups * kGroupThreads);
      const Coordinate corner{tile.first_row, slab * kGroupRows};
      const int rows =
          is_idle ? 0 : std::min(static_cast<int>(product.op.output.rows) - tile.first_row, kRows);
      if (this->params.gated_output.matrix.data) {
        if (!is_idle) finish_gated(sums, corner);
      } else {
        product.splits.value() > 1 ? finish_split(sums, corner, rows) : finish_whole(sums, corner, rows);
      }
    });
    await_patches<0>();
  }

  TERCEL_DEVICE Turn await_stage() {
    const Turn turn = next_.take(tiling.stages);
    this->ring().await_full(turn);
    return turn;
  }

  /// A warpgroup that has no slab of a tile must still let the ring turn.
  TERCEL_DEVICE void skip() {
    TERCEL_LOOP
    for (int i = 0; i < this->chunks().size() * Block::kStagesInChunk; ++i) {
      const Turn turn = await_stage();
      sync_warp();  // without this the compiler keeps the ring's state out of the uniform registers
      this->ring().release(turn);
    }
  }

  TERCEL_DEVICE void multiply_panels(Sums (&sums)[kTiles]) {
    const int mine = uniform(group()) * kGroupRows * kPanelBytes;
    Turn previous{-1};
    int chunks = this->chunks().size();
    TERCEL_LOOP
    do {
      const Turn turn = await_stage();
      const Panels x(shared_address(this->weights(turn.stage)) + mine, kGroupRows);
      const Panels y(Block::input(turn.stage), kRows);
      begin_products();
      TERCEL_UNROLL
      for (int k = 0; k < kPanelWidth; k += kTile)
        multiply_async<T, kTiles, true>(sums, x.at(0, k), y.at(0, k));
      commit_products();
      await_products<1>();
      this->ring().release_any(previous);
      previous = turn;
    } while (--chunks > 0);
    await_products<0>();
    this->ring().release(previous);
  }

  template <class Reader>
  TERCEL_DEVICE void multiply_records(Sums (&sums)[kTiles]) {
    // A record must hold a batch more than are pending, so that each batch keeps its own registers.
    constexpr int kSteps = Weights::kDepth / kTile;
    // If the registers run short, ptxas makes every wgmma of the kernel wait for the last. So a reader that
    // holds many scales has fewer steps under way.
    constexpr bool kIsTight = kRows >= 128 && sizeof(Reader) > 14 * sizeof(uint32_t);
    constexpr int kBatch = kRows >= 128 && !kIsTight ? kSteps / 2 : 2;  // steps that are expanded together
    constexpr int kPending = kIsCrowded ? 0 : kIsTight ? 1 : std::min(kSteps / kBatch - 1, 2);  // batches
    const int mine = (warp_index() - kGroupWarps) * product.weight.record_bytes;
    Turn turn{-1};
    int chunks = this->chunks().size();
    TERCEL_LOOP
    do {
      Turn previous = turn;
      turn = await_stage();
      const Reader reader(product.weight, this->weights(turn.stage) + mine);
      TERCEL_UNROLL
      for (int step = 0; step < kSteps; step += kBatch) {
        const int column = step * kTile % kStageDepth;
        Operand<T> batch[kBatch];
        TERCEL_UNROLL
        for (int i = 0; i < kBatch; ++i) batch[i] = reader.step(step + i);
        pin(batch);
        if (step > 0 && column == 0) previous = turn, turn = await_stage();
        const Panels rows(Block::input(turn.stage), kRows);
        begin_products();
        TERCEL_UNROLL
        for (int i = 0; i < kBatch; ++i)
          multiply_async<T, kTiles, false>(sums, batch[i], rows.at(0, column + i * kTile));
        commit_products();
        await_products<kPending>();
        if (column == (kPending - 1) * kBatch * kTile) this->ring().release_any(previous);
      }
      if constexpr (kPending == 0) this->ring().release(turn);
    } while (--chunks > 0);
    await_products<0>();
    if constexpr (kPending > 0) this->ring().release(turn);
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
    const uint32_t patches =
        shared_address(shared_memory()) + tiling.stash_offset + group() * kTiles * kPatchBytes;
    const auto gate_all = [&](Activation activation) {
      TERCEL_UNROLL
      for (int t = 0; t < kTiles; ++t) gate_tile<T>(product, activation, sums[t], patches + t * kPatchBytes);
    };
    await_patches<0>();
    meet_at(1 + group(), kGroupThreads);
    product.op.activation == Activation::silu ? gate_all(Activation::silu) : gate_all(Activation::gelu_tanh);
    publish_shared();
    meet_at(1 + group(), kGroupThreads);
    if (lane_index() == 0) {
      TERCEL_LOOP
      for (int t = warp_index() % kGroupWarps; t < kTiles; t += kGroupWarps)
        send_patch(this->params.gated_output, corner.row + t * kTile, corner.column / 2,
                   patches + t * kPatchBytes, false);
    }
    sync_warp();
  }

  /// Each split's block finishes some of the rows.
  TERCEL_DEVICE void finish_split(const Sums (&sums)[kTiles], Coordinate corner, int rows) const {
    stash<kRows>(sums);
    sync_cluster();
    const Range mine{this->split() * rows / product.splits, (this->split() + 1) * rows / product.splits};
    finish<2>(corner, mine, [&](int row, int output) {
      return add_parts(product.splits.value(),
                       [&](int split) { return in_block(stashed(kRows, row, output), split); });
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
    const auto is_done_as = [&](EpilogueForm form) {
      if (form == actual) results.template finish<kAtOnce>(product, form, rows, total);
      return form == actual;
    };
    if (is_done_as({dtype_of<T>()}) || is_done_as({.dtype = dtype_of<T>(), .appends = true})) return;
    results.template finish<1>(product, actual, rows, total);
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

  Turn next_;
};

}  // namespace
}  // namespace tercel::gpu::hopper

namespace tercel::gpu {

void launch_warpgroups(Stream* stream, const Plan& plan, const ProductParams& params) {
  const WarpgroupTiling& tiling = plan.warpgroups;
  const Grid grid{stream, plan.blocks, plan.shared_bytes, (tiling.groups + 1) * hopper::kGroupThreads,
                  plan.splits};
  const Linear& op = params.op;
  const bool gates_in_registers =
      op.gated && !op.accumulate && !op.addend.data && plan.splits == 1 && params.output_is_whole &&
      op.output.dtype == params.weight.dtype &&
      (op.activation == Activation::silu || op.activation == Activation::gelu_tanh);
  const hopper::MappedProduct mapped{{op.input, tiling.rows},
                                     hopper::SlabsMap(params.weight),
                                     gates_in_registers ? hopper::PatchMap(op.output) : hopper::PatchMap(),
                                     params};
  with_format(params.weight, [&]<class Weights>(Weights) {
    const auto launch_for = [&]<int kRows>(std::integral_constant<int, kRows>) {
      if (tiling.groups > product_shape(kRows).most_groups)
        return launch<hopper::WarpgroupProduct<Weights, kRows, can_crowd(Weights::kFormat, kRows)>>(grid,
                                                                                                    mapped);
      launch<hopper::WarpgroupProduct<Weights, kRows, false>>(grid, mapped);
    };
    switch (tiling.rows) {
      case 16: return launch_for(std::integral_constant<int, 16>{});
      case 32: return launch_for(std::integral_constant<int, 32>{});
      case 64: return launch_for(std::integral_constant<int, 64>{});
      case 128: return launch_for(std::integral_constant<int, 128>{});
      default: return launch_for(std::integral_constant<int, 256>{});
    }
  });
}

}  // namespace tercel::gpu
