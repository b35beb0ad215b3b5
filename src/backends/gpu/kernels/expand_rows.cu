// Expands the rows of a quantized embedding table that a step's tokens name. The table has the layout of any
// other weight, so that a tied output layer shares it. A warp expands one record, and keeps one of its rows.
#include "backends/gpu/kernels/formats.h"
#include "backends/gpu/launchers.h"
#include "core/op_rules.h"

namespace tercel::gpu {
namespace {

template <class Weights>
struct ExpandRows {
  using Params = ExpandParams;
  using T = typename Weights::Value;
  static constexpr int kThreads = kLanes;
  static constexpr int kBlocksPerProcessor = 8;
  static constexpr int kSharedBytes = kLargestBlockRecord;

  TERCEL_DEVICE static void run(const Params& params) {
    await_predecessor();
    const PackedWeight& table = params.table;
    const int row = block_index() / table.chunks;
    const int chunk = block_index() % table.chunks;
    const int32_t token = token_to_embed(params.op, row);

    Copies<Weights::kCopies> copies;
    typename Weights::Stream(table, token / kTile, chunk).fetch_if(true, copies, 0, table, shared_memory());
    commit_copies();
    await_copies<0>(copies);
    sync_warp();

    T* to = static_cast<T*>(params.rows.data) + row * params.rows.stride;
    Weights::with_reader(table, [&]<class Reader>(Reader) {
      const Reader reader(table, shared_memory());
      TERCEL_UNROLL
      for (int step = 0; step < Weights::kDepth / kTile; ++step) {
        const Operand<T> weights = reader.step(step);
        TERCEL_UNROLL
        for (int value = 0; value < Lanes::kValues; value += 2) {
          const int column = chunk * Weights::kDepth + Lanes::depth(step, lane_index(), value);
          if (Lanes::row(lane_index(), Lanes::row_slot(value)) == token % kTile &&
              column < params.rows.columns)
            *reinterpret_cast<uint32_t*>(to + column) = weights.pairs[value / 2];
        }
      }
    });
  }
};

}  // namespace

void launch_expand_rows(Stream* stream, const ExpandParams& params) {
  with_format(params.table, [&]<class Weights>(Weights) {
    if constexpr (Weights::kFormat != Format::dense)
      launch<ExpandRows<Weights>>({stream, params.rows.rows * params.table.chunks, kLargestBlockRecord},
                                  params);
  });
}

}  // namespace tercel::gpu
