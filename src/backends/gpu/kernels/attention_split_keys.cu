// Attention for decoding, which has too few rows to fill the device. Blocks split a sequence's keys, and
// warps split each block's. The warps merge in shared memory, and the last block to finish merges the blocks.
#include "backends/gpu/kernels/attention.h"

namespace tercel::gpu {
namespace {

template <class T, int kHead>
class SplitKeys {
  using Block = AttentionBlock<T, kHead, true>;

 public:
  using Params = AttentionParams;
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kBlocksPerProcessor = 2;

  TERCEL_DEVICE static void run(const Params& params) {
    const SplitSpace& space = params.split;
    const int tile = block_index() / space.splits;
    const int split = block_index() % space.splits;
    await_predecessor();
    const Block block(params.op, tile);
    if (block.rows() <= 0) return;

    // The plan knew only a bound on the length, so a short sequence leaves some of its blocks unused.
    const Range keys = block.keys();
    const int length = std::max(keys.end - keys.begin, 1);
    const int share = round_up(ceil_div(length, space.splits), Block::kKeys);
    const int used = ceil_div(length, share);
    if (split >= used) return;
    const int first = keys.begin + split * share;

    typename Block::Softmax softmax;
    block.attend({first, std::min(first + share, keys.end)}, softmax);
    auto* shared = reinterpret_cast<float*>(shared_memory());
    sync_block();
    store_warp(softmax, block.rows(), shared + warp_index() * kPart);
    sync_block();

    const auto write_output = [&](int row, int channel, const PartialResult& result) {
      const float factor = normalizer(result.total);
      const float* sums = result.sums.at;
      *reinterpret_cast<Packet<uint32_t, 2>*>(block.head_of(params.op.output, row) +
                                              channel) = {{make_pair<T>(sums[0] * factor, sums[1] * factor),
                                                           make_pair<T>(sums[2] * factor, sums[3] * factor)}};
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

  TERCEL_DEVICE static void store_warp(const typename Block::Softmax& softmax, int rows, float* part) {
    TERCEL_UNROLL
    for (int c = 0; c < kHead / kTile; ++c) {
      for_each_sum(softmax.output[c], [&](int row, int channel, float sum) {
        if (row < rows) part[row * kRow + c * kTile + channel] = sum;
      });
    }
    if ((lane_index() & Lanes::kRowPartners) != 0) return;
    TERCEL_UNROLL
    for (int slot = 0; slot < Lanes::kRows; ++slot) {
      float* state = part + Lanes::row(lane_index(), slot) * kRow + kHead;
      state[0] = softmax.largest[slot];
      state[1] = softmax.totals[slot];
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
  launch_attention<SplitKeys>(stream, plan, params);
}

}  // namespace tercel::gpu
