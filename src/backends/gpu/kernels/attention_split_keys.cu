// Decode attention for any GPU, in which the lanes copy the keys and values themselves.
#include "backends/gpu/kernels/split_keys.h"

namespace tercel::gpu {
namespace {

/// Every fetch commits one group of copies, and keys and values take turns.
template <class T, class Block>
class CopiedLeaves {
 public:
  using Params = AttentionParams;
  static constexpr bool kDealsChannels = false;

  TERCEL_DEVICE static void set_up(const Params&) {}
  TERCEL_DEVICE CopiedLeaves(const Params&, const Block& block) : block_(block) {}

  TERCEL_DEVICE void fetch_keys(const typename Block::Run& run) { block_.fetch_keys(keys_, run); }
  TERCEL_DEVICE void fetch_values(const typename Block::Run& run) { block_.fetch_values(values_, run); }
  TERCEL_DEVICE static void fetch_nothing() { commit_copies(); }

  TERCEL_DEVICE static void await_both() { await_copies<0>(); }
  TERCEL_DEVICE static void await_queries() { await_copies<2>(); }
  TERCEL_DEVICE void await_keys() {
    await_copies<1>(keys_);
    sync_warp();
  }
  TERCEL_DEVICE void await_values() { await_copies<1>(values_); }

  TERCEL_DEVICE static OperandY<T> own_keys(int channel) { return Block::keys_at(warp_index(), channel); }
  TERCEL_DEVICE static void values_at(int tile, int channel, OperandY<T> (&values)[Block::kDealt]) {
    Block::values_at(tile, channel, values);
  }

 private:
  const Block& block_;
  typename Block::CacheCopies keys_;
  typename Block::CacheCopies values_;
};

}  // namespace

void launch_split_keys(Stream* stream, const Plan& plan, const AttentionParams& params) {
  const Grid grid{stream, plan.blocks, plan.shared_bytes};
  with_attention_form(
      params,
      [&]<class T, int kHead, bool kGeneral>(AttentionForm<T, kHead, kGeneral>) {
        constexpr int kMostTiles = AttentionShape::most_shared_tiles(kHead, kGeneral, kFamily);
        plan.keys.slot_rows > kTile
            ? launch<SplitKeys<T, kHead, kGeneral, kMostTiles, CopiedLeaves>>(grid, params)
            : launch<SplitKeys<T, kHead, kGeneral, 1, CopiedLeaves>>(grid, params);
      },
      splits_tiles_across_pages(params.op) || has_fp8_cache(params.op));
}

}  // namespace tercel::gpu
