// Fused attention: the scores never leave the registers.
//
// A block takes a tile of rows of one KV head. Its rows are that head's query heads for one query, then for
// the next, so keys and values are read once for the whole group, whatever its size. While the scores of a
// tile of keys are computed its values arrive, and while those are summed the next keys do.
#pragma once

#include "backends/gpu/kernels/online_softmax.h"
#include "backends/gpu/launchers.h"
#include "core/op_rules.h"

namespace tercel::gpu {

template <class T, int kHead, bool kSplitKeys>
class AttentionBlock {
 public:
  static constexpr int kWarps = AttentionShape(kHead, kSplitKeys).warps;
  static constexpr int kRows = AttentionShape(kHead, kSplitKeys).rows;
  static constexpr int kKeys = AttentionShape(kHead, kSplitKeys).keys;
  static constexpr int kThreads = kWarps * kLanes;
  using Softmax = OnlineSoftmax<kHead / kTile>;

  /// Tiles are numbered by sequence, then KV head, then rows from the last, which see the most keys.
  TERCEL_DEVICE AttentionBlock(const Attention& op, int tile)
      : op_(op),
        group_(op.shape.query_heads / op.shape.kv_heads),
        row_tiles_(ceil_div(op.query_extents.max_length * group_, kRows)),
        kv_head_(tile / row_tiles_ % op.shape.kv_heads),
        first_row_((row_tiles_ - 1 - tile % row_tiles_) * kRows),
        sequence_(op, tile / row_tiles_ / op.shape.kv_heads) {}

  /// May be zero or less, if the sequence is shorter than the longest.
  TERCEL_DEVICE int rows() const { return std::min(sequence_.queries * group_ - first_row_, int{kRows}); }

  /// The keys that any of the rows sees.
  TERCEL_DEVICE Range keys() const { return {visible(0).begin, visible(rows() - 1).end}; }

  TERCEL_DEVICE T* head_of(const Heads& heads, int row) const {
    const int packed = first_row_ + row;
    return static_cast<T*>(heads.data) +
           sequence_.query_offset(heads, packed / group_, kv_head_ * group_ + packed % group_);
  }

  /// The first of this warp's rows.
  TERCEL_DEVICE static int warp_row() { return kSplitKeys ? 0 : warp_index() * kTile; }

  TERCEL_DEVICE void attend(Range keys, Softmax& softmax) const {
    if (keys.begin >= keys.end) return;
    fetch_cache(op_.keys, keys.begin, keys.end, key_tile());
    fetch_cache(op_.values, keys.begin, keys.end, value_tile());
    fetch<kRows>(query_tile(), rows(), [&](int row) { return head_of(op_.queries, row); });

    Range mine[Lanes::kRows];
    TERCEL_UNROLL
    for (int slot = 0; slot < Lanes::kRows; ++slot)
      mine[slot] = visible(warp_row() + Lanes::row(lane_index(), slot));
    const Range seen_by_all{visible(rows() - 1).begin, visible(0).end};

    for (int first = keys.begin; first < keys.end; first += kKeys) {
      await_tile();
      if (first != keys.begin) fetch_cache(op_.values, first, keys.end, value_tile());
      Sums scores[kKeyTiles] = {};
      score(scores);
      await_tile();
      if (first + kKeys < keys.end) fetch_cache(op_.keys, first + kKeys, keys.end, key_tile());
      if (first < seen_by_all.begin || first + kKeys > seen_by_all.end)
        mask(scores, first + warp_key(), mine);
      softmax.weigh(scores);
      accumulate(scores, softmax);
    }
    softmax.complete_totals();
  }

 private:
  static constexpr int kStride = kHead + kVector;
  static constexpr int kKeyTiles = kSplitKeys ? 1 : kKeys / kTile;  // for each warp

  TERCEL_DEVICE static T* query_tile() { return reinterpret_cast<T*>(shared_memory()); }
  TERCEL_DEVICE static T* key_tile() { return query_tile() + kRows * kStride; }
  TERCEL_DEVICE static T* value_tile() { return key_tile() + kKeys * kStride; }
  TERCEL_DEVICE static int warp_key() { return kSplitKeys ? warp_index() * kTile : 0; }

  TERCEL_DEVICE Range visible(int row) const {
    return sequence_.visible(op_.window, (first_row_ + row) / group_);
  }

  /// Starts to copy `count` heads to a tile. The rest of it becomes zeros, whatever lies beyond them.
  template <int kCount, class Locate>
  TERCEL_DEVICE void fetch(T* tile, int count, const Locate& locate) const {
    constexpr int kVectors = kHead / kVector;
    constexpr int kAtOnce = kThreads / kVectors;
    constexpr int kRounds = ceil_div(kCount, kAtOnce);
    const int first = thread_index() / kVectors;
    const int channel = thread_index() % kVectors * kVector;
    const T* heads[kRounds];  // all the page numbers are on their way before any is needed
    TERCEL_UNROLL
    for (int i = 0; i < kRounds; ++i) heads[i] = locate(std::min(first + i * kAtOnce, count - 1));
    TERCEL_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const int row = first + i * kAtOnce;
      if (kAtOnce > kCount && row >= kCount) continue;
      copy_async(tile + row * kStride + channel, heads[i] + channel,
                 row < count && channel < op_.shape.head_size);
    }
  }

  TERCEL_DEVICE void fetch_cache(const Heads& cache, int first, int end, T* tile) const {
    fetch<kKeys>(tile, end - first, [&](int key) {
      return static_cast<const T*>(cache.data) +
             sequence_.key_offset(cache, op_.pages, first + key, kv_head_);
    });
  }

  TERCEL_DEVICE static void await_tile() {
    commit_copies();
    await_copies<0>();
    sync_block();
  }

  TERCEL_DEVICE void score(Sums (&scores)[kKeyTiles]) const {
    TERCEL_UNROLL
    for (int channel = 0; channel < kHead; channel += kTile) {
      const Operand<T> queries = load_x(query_tile() + warp_row() * kStride + channel, kStride);
      TERCEL_UNROLL
      for (int t = 0; t < kKeyTiles; ++t) {
        multiply(scores[t], queries,
                 load_y(key_tile() + (warp_key() + t * kTile) * kStride + channel, kStride));
      }
    }
    TERCEL_UNROLL
    for (int i = 0; i < kKeyTiles * Lanes::kValues; ++i) {
      scores[i / Lanes::kValues].values[i % Lanes::kValues] *= op_.scale * kLog2E;
    }
  }

  TERCEL_DEVICE static void mask(Sums (&scores)[kKeyTiles], int first_key,
                                 const Range (&mine)[Lanes::kRows]) {
    TERCEL_UNROLL
    for (int i = 0; i < kKeyTiles * Lanes::kValues; ++i) {
      const int t = i / Lanes::kValues;
      const int v = i % Lanes::kValues;
      const int key = first_key + t * kTile + Lanes::column(lane_index(), v);
      const Range& range = mine[Lanes::row_slot(v)];
      if (key < range.begin || key >= range.end) scores[t].values[v] = -INFINITY;
    }
  }

  TERCEL_DEVICE static void accumulate(const Sums (&weights)[kKeyTiles], Softmax& softmax) {
    TERCEL_UNROLL
    for (int t = 0; t < kKeyTiles; ++t) {
      Operand<T> narrowed;
      TERCEL_UNROLL
      for (int v = 0; v < Lanes::kValues; v += 2) {
        narrowed.pairs[v / 2] = make_pair<T>(weights[t].values[v], weights[t].values[v + 1]);
      }
      const T* values = value_tile() + (warp_key() + t * kTile) * kStride;
      TERCEL_UNROLL
      for (int c = 0; c < kHead / kTile; ++c) {
        multiply(softmax.output[c], narrowed, load_y_transposed(values + c * kTile, kStride));
      }
    }
  }

  const Attention& op_;
  int group_;
  int row_tiles_;
  int kv_head_;
  int first_row_;
  AttentionSequence sequence_;
};

/// Launches the instance of `Kernel<T, kHead>` that suits an op.
template <template <class, int> class Kernel>
void launch_attention(Stream* stream, const Plan& plan, const AttentionParams& params) {
  const Grid grid{stream, plan.blocks, plan.shared_bytes};
  with_half_type(params.op.queries.dtype, [&](auto value) {
    using T = decltype(value);
    switch (AttentionShape(params.op.shape.head_size, false).head) {
      case 64: return launch<Kernel<T, 64>>(grid, params);
      case 128: return launch<Kernel<T, 128>>(grid, params);
      default: return launch<Kernel<T, 256>>(grid, params);
    }
  });
}

}  // namespace tercel::gpu
