// Decode attention on Hopper, where TMA fetches the keys and values. The lanes' own copies would fill the
// queue that their reads of shared memory go through, and hold up the products.
#include "backends/gpu/hopper/copy.h"
#include "backends/gpu/kernels/split_keys.h"

namespace tercel::gpu::hopper {
namespace {

struct MappedAttention : AttentionParams {
  HeadsMap key_map;
  HeadsMap value_map;
};

template <class T, class Block>
class MappedLeaves {
 public:
  using Params = MappedAttention;
  static constexpr int kSlotReads = 16;

  TERCEL_DEVICE static void set_up(const Params& params) {
    if (lane_index() == 0) {
      shared().keys_in[warp_index()].init(1);
      shared().values_in[warp_index()].init(1);
      prefetch_map(warp_index() % 2 == 0 ? params.key_map : params.value_map);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    sync_warp();
  }

  TERCEL_DEVICE MappedLeaves(const Params& params, const Block& block) : params_(params), block_(block) {}

  TERCEL_DEVICE void fetch_keys(const typename Block::Run& run) {
    fetch(params_.key_map, run, shared().keys[warp_], shared().keys_in[warp_]);
    key_parity_ ^= 1;
  }
  TERCEL_DEVICE void fetch_values(const typename Block::Run& run) {
    fetch(params_.value_map, run, shared().values[warp_], shared().values_in[warp_]);
    value_parity_ ^= 1;
  }
  TERCEL_DEVICE static void fetch_nothing() {}

  TERCEL_DEVICE void await_keys() const { shared().keys_in[warp_].await(key_parity_); }
  TERCEL_DEVICE void await_values() const { shared().values_in[warp_].await(value_parity_); }
  TERCEL_DEVICE static void await_queries() { await_copies<0>(); }
  TERCEL_DEVICE void await_both() const {
    await_keys();
    await_values();
  }

  TERCEL_DEVICE Operand<T> own_keys(int channel) const {
    const int lane = lane_index();
    return load_matrices(at(shared().keys[warp_], lane / 16 * 8 + lane % 8, channel, lane / 8 % 2));
  }
  TERCEL_DEVICE static void values_at(int tile, int channel, Operand<T> (&values)[1]) {
    values[0] =
        load_matrices_transposed(at(shared().values[tile], lane_index() % 16, channel, lane_index() / 16));
  }

 private:
  static constexpr int kPanels = Block::shape().head / kPanelWidth;
  using Tile = T[kPanels][kTile][kPanelWidth];

  /// It takes the place of the block's padded tiles.
  struct Shared {
    Tile keys[Block::kWarps];
    Tile values[Block::kWarps];
    Barrier keys_in[Block::kWarps];
    Barrier values_in[Block::kWarps];
  };
  static_assert(sizeof(Shared) <= 2 * Block::kKeys * Block::shape().stride * sizeof(T));

  TERCEL_DEVICE static Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

  /// The first or second eight of the 16 values from `channel` on, in a swizzled panel.
  TERCEL_DEVICE static const T* at(const Tile& tile, int row, int channel, int half) {
    return &tile[channel / kPanelWidth][row][(channel % kPanelWidth + half * kVector) ^ row % 8 * kVector];
  }

  TERCEL_DEVICE void fetch(const HeadsMap& cache, const typename Block::Run& run, Tile& tile,
                           Barrier& arrival) const {
    const Range rows = run.rows();
    const Place place{uniform(run.place.outer), uniform(run.place.token)};
    const int tokens = rows.size() > 0 ? rows.end : 0;
    const uint32_t to = shared_address(tile);
    follow_reads();
    if (is_elected()) {
      arrival.arrive_expecting(sizeof(Tile));
      copy_boxes<kPanels>(to, kTile, cache, place, block_.kv_head(), tokens, arrival);
    }
    sync_warp();
  }

  const Params& params_;
  const Block& block_;
  int warp_ = uniform(warp_index());
  uint32_t key_parity_ = 1;  ///< of the latest fetch
  uint32_t value_parity_ = 1;
};

}  // namespace
}  // namespace tercel::gpu::hopper

namespace tercel::gpu {

void launch_mapped_split_keys(Stream* stream, const Plan& plan, const AttentionParams& params) {
  const Attention& op = params.op;
  const Grid grid{stream, plan.blocks, plan.shared_bytes};
  const hopper::MappedAttention mapped{params,
                                       {op.keys, op.shape.head_size, 1, kTile, op.output.data},
                                       {op.values, op.shape.head_size, 1, kTile, op.output.data}};
  with_attention_form(params, [&]<class T, int kHead, bool kGeneral>(AttentionForm<T, kHead, kGeneral>) {
    constexpr int kMostTiles = AttentionShape::most_shared_tiles(kHead, false, kFamily);
    plan.keys.slot_rows > kTile
        ? launch<SplitKeys<T, kHead, false, kMostTiles, hopper::MappedLeaves>>(grid, mapped)
        : launch<SplitKeys<T, kHead, false, 1, hopper::MappedLeaves>>(grid, mapped);
  });
}

}  // namespace tercel::gpu
