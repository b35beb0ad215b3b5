// Attention for decoding, which has too few rows to fill the device. Blocks split a sequence's keys, and
// warps split each block's. Each warp streams its own keys and values, and waits for no other.
// The warps merge in shared memory, and the last block to finish merges the blocks.
#include "backends/gpu/kernels/attention.h"
#include "backends/gpu/kernels/key_parts.h"

namespace tercel::gpu {
namespace {

template <class T, int kHead, bool kGeneral>
class SplitKeys {
  using Block = AttentionBlock<T, kHead, kGeneral, true>;

 public:
  using Params = AttentionParams;
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kBlocksPerProcessor = kGeneral ? 1 : 2;
  static constexpr int kSharedBytes = Block::shape().shared_bytes();

  TERCEL_DEVICE static void run(const Params& params) {
    KeyPart part(params);
    const bool starts_early = kStartsEarly && params.op.follows_append;
    if (!starts_early) await_with_pages(params.op, part.sequence);
    // An unused block must leave before the next kernel starts, or that one's blocks would land unevenly.
    if (!part.settle()) return forgo_predecessor();
    if (!starts_early) release_successor();
    const Block block(params, part.sequence * params.strands.value() + part.strand);

    // A sequence may have too few keys for all of its parts.
    Range keys = block.keys();
    if (Block::kIsInOnePage) keys.begin -= keys.begin % kTile;
    const int rounds = ceil_div(std::max(keys.size(), 1), Block::kKeys);
    const int share = ceil_div(rounds, part.count);
    if (block.rows() <= 0 || part.index * share >= rounds) return await_predecessor();
    const int start = keys.begin + part.index * share * Block::kKeys;
    const Range mine{start + warp_index() * kTile, std::min(start + share * Block::kKeys, keys.end)};

    // A lookup would queue behind the copies, so the lanes find the pages of many rounds at once.
    Place places{};
    const auto run_of = [&](int round) -> typename Block::Run {
      const int first = mine.begin + round * Block::kKeys;
      if (!Block::kIsInOnePage) return {{first, mine.end}};
      if (round % kLanes == 0) places = block.place_of({first + lane_index() * Block::kKeys, mine.end});
      return {{first, mine.end}, from_lane(places, round % kLanes)};
    };

    const auto opening = run_of(0);
    auto settled = opening;
    if (starts_early) settled.keys.end = std::min(mine.end, block.first_new_key());
    if (!starts_early) block.fetch_queries();
    typename Block::CacheCopies key_copies;
    typename Block::CacheCopies value_copies;
    block.fetch_keys(key_copies, settled);
    block.fetch_values(value_copies, settled);
    const int used = ceil_div(rounds, share);
    const int first_result = part.first_result();
    if (starts_early) {
      await_copies<0>();
      await_predecessor();
      block.fetch_queries();
      const bool lacks_keys = settled.keys.end < std::min(mine.begin + kTile, mine.end);
      const auto rest = lacks_keys ? opening : decltype(opening){};
      block.fetch_keys(key_copies, rest);
      block.fetch_values(value_copies, rest);
    }
    await_copies<2>();
    sync_block();

    OnlineSoftmax softmax;
    typename Block::Output output = {};
    TERCEL_LOOP
    for (int round = 1, first = mine.begin; first < mine.end; ++round, first += Block::kKeys) {
      const auto next = run_of(round);
      typename Block::Scores scores = {};
      await_copies<1>(key_copies);
      if constexpr (kFetchesAhead) {
        value_copies.land();
        block.fetch_keys(key_copies, next);
        block.fetch_values(value_copies, next);
      }
      sync_warp();
      block.score(scores);
      sync_warp();
      if constexpr (!kFetchesAhead) {
        block.fetch_keys(key_copies, next);
        await_copies<1>(value_copies);
        sync_warp();
      }
      block.accumulate(scores, first, softmax, output);
      sync_warp();
      if constexpr (!kFetchesAhead) block.fetch_values(value_copies, next);
    }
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

    if (used == 1) return merge<Block::kWarps>(shared, Block::kWarps, block.rows(), size, write_output);

    float* parts = params.split.partials + first_result * kPart;
    merge<Block::kWarps>(shared, Block::kWarps, block.rows(), size,
                         [&](int row, int channel, const PartialResult& result) {
                           result.store(parts + part.index * kPart + row * kRow, kHead, channel);
                         });
    if (is_last_to_arrive(params.split.arrivals + first_result / 2, used,
                          reinterpret_cast<int32_t*>(shared))) {
      merge<4>(parts, used, block.rows(), size, write_output);
    }
  }

 private:
  /// Copies that wait in registers need not wait for their tile to be free.
  static constexpr bool kFetchesAhead = Block::CacheCopies::kAreAllHeld && !kGeneral;
  static constexpr int kRow = kHead + AttentionShape::kPartialExtra;
  static constexpr int kPart = Block::kRows * kRow;
  static_assert(2 * kPart <= kMaxPartialFloats);
  static_assert(Block::kWarps * kPart * 4 <= kSharedBytes);

  /// Has the page numbers arrive together with the length, which says which of them are needed.
  TERCEL_DEVICE static void await_with_pages(const Attention& op, int sequence) {
    const Pages& pages = op.pages;
    const int entry = thread_index() * 8;
    const bool exists = pages.table && sequence < op.batch && entry < pages.stride &&
                        int64_t{entry} * pages.size < op.key_extents.max_length;
    const int32_t* mine = pages.table + (exists ? sequence * pages.stride + entry : 0);
    if (exists) prefetch(mine);
    await_predecessor_only();
    if (exists) touch(mine);
  }

  TERCEL_DEVICE static void store_warp(const OnlineSoftmax& softmax, const typename Block::Output& output,
                                       int rows, float* part) {
    TERCEL_UNROLL
    for (int slot = 0; slot < Lanes::kRows; ++slot) {
      const int row = Block::row_in(slot);
      Block::for_each_pair(output, slot, [&](int channel, float first, float second) {
        if (row < rows) *reinterpret_cast<Packet<float, 2>*>(part + row * kRow + channel) = {{first, second}};
      });
      const Packet<float, 2> state{{softmax.largest[slot], softmax.total(slot)}};
      if (lane_column() == 0) *reinterpret_cast<Packet<float, 2>*>(part + row * kRow + kHead) = state;
    }
  }

  /// Calls `emit(row, channel, result)` for every four channels of the merged parts. `kFew` of them take less
  /// code.
  template <int kFew, class Emit>
  TERCEL_DEVICE static void merge(const float* parts, int count, int rows, int head_size, const Emit& emit) {
    TERCEL_LOOP
    for (int i = thread_index() * 4; i < rows * kHead; i += kThreads * 4) {
      const int row = i / kHead;
      const int channel = i % kHead;
      if (channel >= head_size) continue;
      const float* first = parts + row * kRow;
      emit(row, channel,
           count <= kFew ? PartialResult::merge<kFew>(first, count, kPart, kHead, channel)
                         : PartialResult::merge<16>(first, count, kPart, kHead, channel));
    }
  }
};

}  // namespace

void launch_split_keys(Stream* stream, const Plan& plan, const AttentionParams& params) {
  with_attention_form(
      params,
      [&]<class T, int kHead, bool kGeneral>(AttentionForm<T, kHead, kGeneral>) {
        launch<SplitKeys<T, kHead, kGeneral>>({stream, plan.blocks, plan.shared_bytes}, params);
      },
      params.op.pages.table && params.op.pages.size % kTile != 0);
}

}  // namespace tercel::gpu
