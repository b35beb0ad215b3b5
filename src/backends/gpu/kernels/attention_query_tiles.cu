// Attention for prompts: each warp takes 16 rows through all their keys.
#include "backends/gpu/kernels/attention.h"

namespace tercel::gpu {
namespace {

template <class T, int kHead>
struct QueryTiles {
  using Block = AttentionBlock<T, kHead, false>;
  using Params = AttentionParams;
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kBlocksPerProcessor = kHead == 256 ? 2 : 3;

  TERCEL_DEVICE static void run(const Params& params) {
    await_predecessor();
    const Block block(params.op, block_index());
    if (block.rows() <= 0) return;
    typename Block::Softmax softmax;
    block.attend(block.keys(), softmax);

    TERCEL_UNROLL
    for (int slot = 0; slot < Lanes::kRows; ++slot) {
      const int row = Block::warp_row() + Lanes::row(lane_index(), slot);
      if (row >= block.rows()) continue;
      T* output = block.head_of(params.op.output, row);
      const float factor = normalizer(softmax.totals[slot]);
      TERCEL_UNROLL
      for (int i = 0; i < kHead / kTile * Lanes::kValues; i += 2) {
        const int v = i % Lanes::kValues;
        const int channel = i / Lanes::kValues * kTile + Lanes::column(lane_index(), v);
        if (Lanes::row_slot(v) != slot || channel >= params.op.shape.head_size) continue;
        const float* sums = softmax.output[i / Lanes::kValues].values + v;
        *reinterpret_cast<uint32_t*>(output + channel) = make_pair<T>(sums[0] * factor, sums[1] * factor);
      }
    }
  }
};

}  // namespace

void launch_query_tiles(Stream* stream, const Plan& plan, const AttentionParams& params) {
  launch_attention<QueryTiles>(stream, plan, params);
}

}  // namespace tercel::gpu
