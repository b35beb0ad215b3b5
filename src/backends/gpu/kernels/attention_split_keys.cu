// Attention for decoding, which has too few rows to fill the device. Blocks split a sequence's keys, and
// warps split each block's. The warps merge in shared memory, and the last block to finish merges the blocks.
#include "backends/gpu/kernels/attention.h"

namespace tercel::gpu {
namespace {

template <class T, int kHead, bool kGeneral>
class SplitKeys {
  using Block = AttentionBlock<T, kHead, kGeneral, true>;

 public:
  using Params = AttentionParams;
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kBlocksPerProcessor = kGeneral ? 1 : 2;

  TERCEL_DEVICE static void run(const Params& params) {
    const SplitSpace& space = params.split;
    const int tile = block_index() / space.splits;
    const int split = block_index() % space.splits;
    await_predecessor();
    const Block block(params, tile);
    if (block.rows() <= 0) return;

    // The plan knew only a bound on the length, so a short sequence leaves some of its blocks unused.
    const Range keys = block.keys();
    const int length = std::max(keys.end - keys.begin, 1);
    const int share = round_up(ceil_div(length, space.splits), Block::kKeys);
    const int used = ceil_div(length, share);
    if (split >= used) return;
    const int first = keys.begin + split * share;

    OnlineSoftmax softmax;
    typename Block::Output output = {};
    block.attend({first, std::min(first + share, keys.end)}, softmax, output);
    auto* shared = reinterpret_cast<float*>(shared_memory());
    sync_block();
    store_warp(softmax, output, block.rows(), shared + warp_index() * kPart);
    sync_block();

    const auto write_output = [&](int row, int channel, const PartialResult& result) {
      const float factor = block.conclude(row, result.largest, result.total, channel == 0);
      T* head = block.head_of(params.op.output, row);
      const float* sums = result.sums.at;
      block.write_pair(head, channel, sums[0] * factor, sums[1] * factor);
      block.write_pair(head, channel + 2, sums[2] * factor, sums[3] * factor);
    };
    const int size = params.op.shape.head_size;
    if (used == 1) return merge(shared, Block::kWarps, block.rows(), size, write_output);

    float* parts = space.partials + tile * space.splits * kPart;
    merge(shared, Block::kWarps, block.rows(), size, [&](int row, int channel, const PartialResult& result) {
      result.store(parts + split * kPart + row * kRow, kHead, channel);
    });
    if (is_last_to_arrive(space.arrivals + tile, used, reinterpret_cast<int32_t*>(shared))) {
      merge(parts, used, block.rows(), size, write_output);
    }
  }

 private:
  static constexpr int kRow = kHead + AttentionShape::kPartialExtra;
  static constexpr int kPart = Block::kRows * kRow;
  static_assert(kPart <= kMaxPartialFloats);
  static_assert(Block::kWarps * kPart * 4 <= AttentionShape(kHead, true).shared_bytes());

  TERCEL_DEVICE static void store_warp(const OnlineSoftmax& softmax, const typename Block::Output& output,
                                       int rows, float* part) {
    TERCEL_UNROLL
    for (int c = 0; c < kHead / kTile; ++c) {
      for_each_sum(output[c], [&](int row, int channel, float sum) {
        if (row < rows) part[row * kRow + c * kTile + channel] = sum;
      });
    }
    TERCEL_UNROLL
    for (int slot = 0; slot < Lanes::kRows; ++slot) {
      const Packet<float, 2> state{{softmax.largest[slot], softmax.total(slot)}};
      if (lane_column() == 0)
        *reinterpret_cast<Packet<float, 2>*>(part + Block::row_in(slot) * kRow + kHead) = state;
    }
  }

  /// Calls `emit(row, channel, result)` for every four channels of the merged parts.
  template <class Emit>
  TERCEL_DEVICE static void merge(const float* parts, int count, int rows, int head_size, const Emit& emit) {
    for (int i = thread_index() * 4; i < rows * kHead; i += kThreads * 4) {
      const int row = i / kHead;
      const int channel = i % kHead;
      if (channel < head_size)
        emit(row, channel, PartialResult::merge(parts + row * kRow, count, kPart, kHead, channel));
    }
  }
};

}  // namespace

void launch_split_keys(Stream* stream, const Plan& plan, const AttentionParams& params) {
  with_attention_form(params, [&]<class T, int kHead, bool kGeneral>(AttentionForm<T, kHead, kGeneral>) {
    launch<SplitKeys<T, kHead, kGeneral>>({stream, plan.blocks, plan.shared_bytes}, params);
  });
}

}  // namespace tercel::gpu
