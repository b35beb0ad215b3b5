// The main loops of Hopper's GEMM by warpgroups for 16-bit inputs. A warpgroup expands part of a record in
// registers while the tensor cores multiply the last.
#include "backends/gpu/hopper/linear.h"

namespace tercel::gpu::hopper {
namespace {

template <class Weights, int kRows, bool kIsCrowded>
class ExpandingBlock : public ProductBlock<Weights, kRows> {
  using Block = ProductBlock<Weights, kRows>;
  using T = typename Weights::Value;
  static constexpr int kTiles = kRows / kTile;

 public:
  using Block::Block;
  using Block::group;
  using Block::kStageDepth;
  using Block::product;
  using typename Block::Turn;
  static constexpr int kMostGroups = kIsCrowded ? kCrowdedGroups : product_shape(kRows).most_groups;
  static constexpr bool kLendsRegisters = kRows >= 128 || kIsCrowded || Weights::kFormat == Format::blocks;

  TERCEL_DEVICE Sums opening(int strip) const { return first_sums(product, strip, this->split()); }

  TERCEL_DEVICE void multiply(int /*strip*/, Sums (&sums)[kTiles]) {
    if constexpr (Weights::kFormat == Format::dense) {
      multiply_panels(sums);
    } else {
      Weights::with_reader(product.weight, [&]<class Reader>(Reader) { multiply_records<Reader>(sums); });
    }
  }

 private:
  TERCEL_DEVICE void multiply_panels(Sums (&sums)[kTiles]) {
    const int mine = uniform(group()) * kGroupRows * kPanelBytes;
    Turn previous{-1};
    int chunks = this->chunks().size();
    TERCEL_LOOP
    do {
      const Turn turn = this->await_stage();
      const Panels x(shared_address(this->weights(turn.stage)) + mine, kGroupRows);
      const Panels y(Block::input(turn.stage), kRows);
      begin_products();
      TERCEL_UNROLL
      for (int k = 0; k < kPanelWidth; k += kTile)
        multiply_async<T, kTiles, true>(sums, x.at(0, k), y.at(0, k));
      commit_products();
      await_products<1>();
      Block::release(previous);
      previous = turn;
    } while (--chunks > 0);
    await_products<0>();
    Block::release(previous);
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
      turn = this->await_stage();
      const Reader reader(product.weight, this->weights(turn.stage) + mine);
      TERCEL_UNROLL
      for (int step = 0; step < kSteps; step += kBatch) {
        const int column = step * kTile % kStageDepth;
        Operand<T> batch[kBatch];
        TERCEL_UNROLL
        for (int i = 0; i < kBatch; ++i) batch[i] = reader.step(step + i);
        pin(batch);
        if (step > 0 && column == 0) previous = turn, turn = this->await_stage();
        const Panels rows(Block::input(turn.stage), kRows);
        begin_products();
        TERCEL_UNROLL
        for (int i = 0; i < kBatch; ++i)
          multiply_async<T, kTiles, false>(sums, batch[i], rows.at(0, column + i * kTile));
        commit_products();
        await_products<kPending>();
        if (column == (kPending - 1) * kBatch * kTile) Block::release(previous);
      }
      if constexpr (kPending == 0) Block::release(turn);
    } while (--chunks > 0);
    await_products<0>();
    if constexpr (kPending > 0) Block::release(turn);
  }
};

template <class Weights, int kRows, bool kIsCrowded>
using ExpandingProduct = WarpgroupProduct<ExpandingBlock<Weights, kRows, kIsCrowded>>;

}  // namespace
}  // namespace tercel::gpu::hopper

namespace tercel::gpu {

void launch_warpgroups(Stream* stream, const Plan& plan, const ProductParams& params) {
  const WarpgroupTiling& tiling = plan.warpgroups;
  with_format(params.weight, [&]<class Weights>(Weights) {
    const auto launch_for = [&]<int kRows>(std::integral_constant<int, kRows>) {
      const auto start =
          tiling.groups > product_shape(kRows).most_groups
              ? hopper::ExpandingProduct<Weights, kRows, can_crowd(Weights::kFormat, kRows)>::start
              : hopper::ExpandingProduct<Weights, kRows, false>::start;
      start(stream, plan, params, params.op.input);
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
