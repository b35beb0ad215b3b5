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

/// An FP8 cache stays codes in shared memory, and its map takes each two for one value. A lane reads four
/// neighbouring codes, and expands them in registers.
template <class T, class Block, bool kIsFp8>
class MappedLeaves {
 public:
  using Params = MappedAttention;
  static constexpr bool kDealsChannels = kIsFp8;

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
    if constexpr (kIsFp8) {
      const Words words = load_two_matrices<false>(codes_at(shared().keys[warp_], channel));
      return {key_codes_.pair(words.at[0], 0), key_codes_.pair(words.at[0], 1),
              key_codes_.pair(words.at[1], 0), key_codes_.pair(words.at[1], 1)};
    }
    return load_matrices(at(shared().keys[warp_], lane / 16 * 8 + lane % 8, channel, lane / 8 % 2));
  }
  TERCEL_DEVICE void values_at(int tile, int channel, Operand<T> (&values)[1]) const {
    if constexpr (kIsFp8) {
      const Words words = load_two_matrices<true>(codes_at(shared().values[tile], channel));
      values[0] = {value_codes_.pair(words.at[0], 0), value_codes_.pair(words.at[1], 0),
                   value_codes_.pair(words.at[0], 1), value_codes_.pair(words.at[1], 1)};
    } else {
      values[0] =
          load_matrices_transposed(at(shared().values[tile], lane_index() % 16, channel, lane_index() / 16));
    }
  }

 private:
  static constexpr int kPanels = ceil_div(Block::shape().head / (kIsFp8 ? 2 : 1), kPanelWidth);
  using Words = Packet<uint32_t, 2>;
  using Tile = T[kPanels][kTile][kPanelWidth];

  /// It takes the place of the block's padded tiles. The last block fills the room of 16-bit tiles with
  /// partial results, so the barriers come after that.
  struct Shared {
    Tile keys[Block::kWarps];
    Tile values[Block::kWarps * (2 * Block::shape().head / kPanelWidth / kPanels - 1)];
    Barrier keys_in[Block::kWarps];
    Barrier values_in[Block::kWarps];
  };
  static_assert(sizeof(Shared) <= 2 * Block::kKeys * Block::shape().stride * sizeof(T));

  TERCEL_DEVICE static Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

  /// The first or second eight of the 16 values from `channel` on, in a swizzled panel.
  TERCEL_DEVICE static const T* at(const Tile& tile, int row, int channel, int half) {
    return &tile[channel / kPanelWidth][row][(channel % kPanelWidth + half * kVector) ^ row % 8 * kVector];
  }

  TERCEL_DEVICE static const T* codes_at(const Tile& tile, int channel) {
    return at(tile, lane_index() % kTile, channel / 2, 0);
  }

  /// For the first eight keys, and for the others.
  template <bool kIsTransposed>
  TERCEL_DEVICE static Words load_two_matrices(const T* row) {
    Words words;
    if constexpr (kIsTransposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                   : "=r"(words.at[0]), "=r"(words.at[1])
                   : "r"(shared_address(row))
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                   : "=r"(words.at[0]), "=r"(words.at[1])
                   : "r"(shared_address(row))
                   : "memory");
    }
    return words;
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
  CacheCodes<T> key_codes_{params_.op.keys};
  CacheCodes<T> value_codes_{params_.op.values};
};

template <class T, class Block>
using WideLeaves = MappedLeaves<T, Block, false>;
template <class T, class Block>
using Fp8Leaves = MappedLeaves<T, Block, true>;

HeadsMap map_of(const Heads& cache, const Attention& op) {
  if (!has_fp8_cache(op)) return {cache, op.shape.head_size, 1, kTile, op.output.data};
  const Heads pairs{cache.data, DType::float16, cache.outer / 2, cache.token / 2, cache.head / 2};
  return {pairs, op.shape.head_size / 2, 1, kTile, op.output.data};
}

template <template <class, class> class Leaves>
void start(const Grid& grid, const Plan& plan, const MappedAttention& params) {
  with_attention_form(params, [&]<class T, int kHead, bool kGeneral>(AttentionForm<T, kHead, kGeneral>) {
    constexpr int kMostTiles = AttentionShape::most_shared_tiles(kHead, false, kFamily);
    plan.keys.slot_rows > kTile ? launch<SplitKeys<T, kHead, false, kMostTiles, Leaves>>(grid, params)
                                : launch<SplitKeys<T, kHead, false, 1, Leaves>>(grid, params);
  });
}

}  // namespace
}  // namespace tercel::gpu::hopper

namespace tercel::gpu {

void launch_mapped_split_keys(Stream* stream, const Plan& plan, const AttentionParams& params) {
  const Attention& op = params.op;
  const Grid grid{stream, plan.blocks, plan.shared_bytes};
  const hopper::MappedAttention mapped{params, hopper::map_of(op.keys, op), hopper::map_of(op.values, op)};
  has_fp8_cache(op) ? hopper::start<hopper::Fp8Leaves>(grid, plan, mapped)
                    : hopper::start<hopper::WideLeaves>(grid, plan, mapped);
}

}  // namespace tercel::gpu
