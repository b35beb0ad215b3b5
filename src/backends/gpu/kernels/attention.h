// Fused attention: the scores never leave the registers.
//
// A block takes a tile of rows of one KV head. Its rows are that head's query heads for one query, then for
// the next, so keys and values are read once for the whole group, whatever its size. While the scores of a
// tile of keys are computed its values arrive, and while those are summed the next keys do.
#pragma once

#include "backends/gpu/kernels/scores.h"
#include "backends/gpu/launchers.h"

namespace tercel::gpu {

/// Only a block that is `kGeneral` changes scores, or takes heads that are not aligned.
template <class T, int kHead, bool kGeneral, bool kSplitKeys>
class AttentionBlock {
 public:
  static constexpr int kWarps = AttentionShape(kHead, kSplitKeys).warps;
  static constexpr int kRows = AttentionShape(kHead, kSplitKeys).rows;
  static constexpr int kKeys = AttentionShape(kHead, kSplitKeys).keys;
  static constexpr int kThreads = kWarps * kLanes;
  using Output = Sums[kHead / kTile];

  /// Tiles are numbered by sequence, then KV head, then rows from the last, which see the most keys.
  TERCEL_DEVICE AttentionBlock(const AttentionParams& params, int tile)
      : op_(params.op),
        is_aligned_(!kGeneral || params.is_aligned),
        group_(op_.shape.query_heads / op_.shape.kv_heads),
        row_tiles_(ceil_div(op_.query_extents.max_length * group_, kRows)),
        kv_head_(tile / row_tiles_ % op_.shape.kv_heads),
        first_row_((row_tiles_ - 1 - tile % row_tiles_) * kRows),
        sequence_(op_, tile / row_tiles_ / op_.shape.kv_heads) {}

  /// May be zero or less, if the sequence is shorter than the longest.
  TERCEL_DEVICE int rows() const { return std::min(sequence_.queries * group_ - first_row_, int{kRows}); }

  /// The keys that any of the rows sees.
  TERCEL_DEVICE Range keys() const { return {visible(0).begin, visible(rows() - 1).end}; }

  /// The row of the tile that is in one of this lane's slots.
  TERCEL_DEVICE static int row_in(int slot) { return warp_row() + Lanes::row(lane_index(), slot); }

  TERCEL_DEVICE void attend(Range keys, OnlineSoftmax& softmax, Output& output) const {
    if (keys.begin >= keys.end) return;
    fetch_cache(op_.keys, keys.begin, keys.end, key_tile());
    fetch_cache(op_.values, keys.begin, keys.end, value_tile());
    fetch<kRows>(query_tile(), rows(), [&](int row) { return head_of(op_.queries, row); });
    const Range seen_by_all{visible(rows() - 1).begin, visible(0).end};

    for (int first = keys.begin; first < keys.end; first += kKeys) {
      await_tile();
      if (first != keys.begin) fetch_cache(op_.values, first, keys.end, value_tile());
      Sums scores[kKeyTiles] = {};
      score(scores);
      await_tile();
      if (first + kKeys < keys.end) fetch_cache(op_.keys, first + kKeys, keys.end, key_tile());

      const int mine = first + warp_key();
      TERCEL_UNROLL
      for (int slot = 0; slot < Lanes::kRows; ++slot) {
        if (kGeneral)
          change(scores, slot, mine, op_, sequence_, identify(std::min(row_in(slot), rows() - 1)));
        if (mine < seen_by_all.begin) hide_before(scores, slot, mine, visible(row_in(slot)).begin);
        if (mine + kKeyTiles * kTile > seen_by_all.end)
          hide_from(scores, slot, mine, visible(row_in(slot)).end);
      }
      Operand<T> weights[kKeyTiles];
      softmax.weigh(scores, scale_left(op_, kGeneral), weights).apply(output);
      accumulate(weights, output);
    }
  }

  TERCEL_DEVICE float conclude(int row, float largest, float total, bool leads) const {
    return gpu::conclude(op_, sequence_, identify(row), largest, total, leads);
  }

  TERCEL_DEVICE T* head_of(const Heads& heads, int row) const {
    const QueryRow at = identify(row);
    return static_cast<T*>(heads.data) + sequence_.query_offset(heads, at.query, at.head);
  }

  /// Writes an even channel of the output and the next, as far as the head has them.
  TERCEL_DEVICE void write_pair(T* head, int channel, float first, float second) const {
    const uint32_t pair = make_pair<T>(first, second);
    if (channel >= op_.shape.head_size) return;
    if (is_aligned_) {
      *reinterpret_cast<uint32_t*>(head + channel) = pair;
      return;
    }
    head[channel].bits = static_cast<uint16_t>(pair);
    if (channel + 1 < op_.shape.head_size) head[channel + 1].bits = pair >> 16;
  }

 private:
  static constexpr int kStride = kHead + kVector;
  static constexpr int kKeyTiles = kSplitKeys ? 1 : kKeys / kTile;  // for each warp

  TERCEL_DEVICE static T* query_tile() { return reinterpret_cast<T*>(shared_memory()); }
  TERCEL_DEVICE static T* key_tile() { return query_tile() + kRows * kStride; }
  TERCEL_DEVICE static T* value_tile() { return key_tile() + kKeys * kStride; }
  TERCEL_DEVICE static int warp_row() { return kSplitKeys ? 0 : warp_index() * kTile; }
  TERCEL_DEVICE static int warp_key() { return kSplitKeys ? warp_index() * kTile : 0; }

  TERCEL_DEVICE QueryRow identify(int row) const {
    return {(first_row_ + row) / group_, kv_head_ * group_ + (first_row_ + row) % group_};
  }
  TERCEL_DEVICE Range visible(int row) const { return sequence_.visible(op_.window, identify(row).query); }

  /// Starts to copy `count` heads to a tile. The rest of it becomes zeros, whatever lies beyond them.
  template <int kCount, class Locate>
  TERCEL_DEVICE void fetch(T* tile, int count, const Locate& locate) const {
    if (!is_aligned_) {
      for (int i = thread_index(); i < kCount * kHead; i += kThreads) {
        const int row = i / kHead;
        const int channel = i % kHead;
        tile[row * kStride + channel] =
            row < count && channel < op_.shape.head_size ? locate(row)[channel] : T{};
      }
      return;
    }
    constexpr int kVectors = kHead / kVector;
    constexpr int kAtOnce = kThreads / kVectors;
    constexpr int kRounds = ceil_div(kCount, kAtOnce);
    const int first = thread_index() / kVectors;
    const int channel = thread_index() % kVectors * kVector;

    // The lanes that share a row each look up a different round's, so all the page numbers are fetched at
    // once.
    static_assert(kRounds <= kVectors && kVectors <= kLanes);
    const T* found = locate(std::min(first + lane_index() % kVectors * kAtOnce, count - 1));
    TERCEL_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const int row = first + i * kAtOnce;
      const T* head = from_lane(found, lane_index() / kVectors * kVectors + i);
      if (kAtOnce > kCount && row >= kCount) continue;
      copy_async(tile + row * kStride + channel, head + channel,
                 row < count && channel < op_.shape.head_size);
    }
  }

  TERCEL_DEVICE void fetch_cache(const Heads& cache, int first, int end, T* tile) const {
    fetch<kKeys>(tile, end - first, [&](int key) {
      const Place place = sequence_.key_place(op_, first + key);
      return static_cast<const T*>(cache.data) + offset_in(cache, place.outer, place.token, kv_head_);
    });
  }

  TERCEL_DEVICE static void await_tile() {
    commit_copies();
    await_copies<0>();
    sync_block();
  }

  TERCEL_DEVICE static void score(Sums (&scores)[kKeyTiles]) {
    TERCEL_UNROLL
    for (int channel = 0; channel < kHead; channel += kTile) {
      const Operand<T> queries = load_x(query_tile() + warp_row() * kStride + channel, kStride);
      TERCEL_UNROLL
      for (int t = 0; t < kKeyTiles; ++t) {
        multiply(scores[t], queries,
                 load_y(key_tile() + (warp_key() + t * kTile) * kStride + channel, kStride));
      }
    }
  }

  TERCEL_DEVICE static void accumulate(const Operand<T> (&weights)[kKeyTiles], Output& output) {
    TERCEL_UNROLL
    for (int t = 0; t < kKeyTiles; ++t) {
      const T* values = value_tile() + (warp_key() + t * kTile) * kStride;
      TERCEL_UNROLL
      for (int c = 0; c < kHead / kTile; ++c)
        multiply(output[c], weights[t], load_y_transposed(values + c * kTile, kStride));
    }
  }

  const Attention& op_;
  bool is_aligned_;
  int group_;
  int row_tiles_;
  int kv_head_;
  int first_row_;
  AttentionSequence sequence_;
};

}  // namespace tercel::gpu
