// One warpgroup of Hopper's attention, which takes 64 rows of each tile through its blocks of keys.
//
// A step starts one block's scores and the last block's sums together, and then does the softmax, under the
// other warpgroups' products. Most steps weigh against the largest score so far, and so need no maximum and
// no rescaling. `WarpgroupShape` chooses two further ways to keep the tensor cores busy.
#pragma once

#include "backends/gpu/hopper/attention_producer.h"
#include "backends/gpu/kernels/scores.h"

namespace tercel::gpu::hopper {

template <class T, WarpgroupShape kShape, bool kChanged>
class AttentionConsumer {
 public:
  TERCEL_DEVICE AttentionConsumer(const WarpgroupParams& params, int group)
      : op_(params.attention.op), tiling_(params.tiling), group_(group) {}

  TERCEL_DEVICE void run() {
    if (group_ == tiling_.groups - 1) pass_turn();
    for (await_tile(); uniform(tile().rows) > 0;) {
      if (blocks_left_ == 0) {
        shared().query_ring.release(query_turn_);
        skip_to_next_tile();
        continue;
      }
      step<Start::afresh>();
      while (true) {
        while (blocks_left_ > 0) step<Start::no>();
        if (!kShape.chains || skipped_ > 0) {
          finish(tile());
          skip_to_next_tile();
          break;
        }
        skip_to_next_tile();
        if (blocks_left_ == 0) {
          finish(previous_tile());
          break;
        }
        step<Start::chained>();
      }
    }
  }

 private:
  using Shared = WarpgroupShared<kShape>;
  using BlockTurn = typename Shared::BlockRing::Turn;
  static constexpr int kKeyTiles = kShape.keys / kTile;
  static constexpr int kChannelTiles = kShape.head / kTile;

  /// Whether a step starts a tile and, if so, whether the last tile's last sums are still to do.
  enum class Start : uint8_t { no, afresh, chained };

  TERCEL_DEVICE static Shared& shared() { return Shared::get(); }
  TERCEL_DEVICE const QueryTile& tile() const { return shared().tiles[tile_index_]; }
  TERCEL_DEVICE const QueryTile& previous_tile() const {
    return shared().tiles[(tile_index_ == 0 ? Shared::kTiles : tile_index_) - 1];
  }

  TERCEL_DEVICE int row_in(int slot) const {
    return group_ * kGroupRows + warp_index() % kGroupWarps * kTile + Lanes::row(lane_index(), slot);
  }

  TERCEL_DEVICE QueryRow identify(const QueryTile& tile, int row) const {
    const int query = tiling_.query_of(row);
    return {tile.first_query + query, tile.first_head + row - query * tiling_.heads};
  }

  TERCEL_DEVICE void await_turn() const {
    if (kShape.turns && tiling_.groups > 1) meet_at(1 + group_, 2 * kGroupThreads);
  }
  TERCEL_DEVICE void pass_turn() const {
    if (kShape.turns && tiling_.groups > 1)
      signal_at(1 + (group_ + 1 == tiling_.groups ? 0 : group_ + 1), 2 * kGroupThreads);
  }

  TERCEL_DEVICE void await_tile() {
    shared().query_ring.await_full(query_turn_);
    const QueryTile::Part part = tile().parts[group_];
    blocks_left_ = uniform(tile().rows > 0 ? part.blocks : 0);
    skipped_ = uniform(part.skipped);
    first_key_ = uniform(tile().first_key);
    seen_by_all_ = {uniform(part.seen_by_all.begin), uniform(part.seen_by_all.end)};
  }

  TERCEL_DEVICE BlockTurn await_block() {
    const BlockTurn turn = block_turn_.take();
    shared().block_ring.await_full(turn);
    return turn;
  }

  TERCEL_DEVICE void skip_to_next_tile() {
    for (; skipped_ > 0; --skipped_) {
      shared().block_ring.release(await_block());
      await_turn();
      pass_turn();
      shared().block_ring.release(await_block());
    }
    query_turn_.take();
    tile_index_ = tile_index_ + 1 == Shared::kTiles ? 0 : tile_index_ + 1;
    await_tile();
  }

  template <Start kStart>
  TERCEL_DEVICE void step() {
    constexpr bool kSums = kStart != Start::afresh;
    const BlockTurn values = kSums ? await_block() : BlockTurn{};
    const BlockTurn keys = await_block();
    Sums scores[kKeyTiles];
    await_turn();
    begin_products();
    start_scores(scores, keys);
    if (kSums) start_sums(values);
    commit_products();
    pass_turn();
    await_products<0>();
    pin(scores);
    if (kSums) end_sums(values);
    shared().block_ring.release(keys);
    if (--blocks_left_ == 0) shared().query_ring.release(query_turn_);

    prepare(scores);
    const float scale = scale_left(op_, kChanged);
    if constexpr (kStart == Start::no) {
      OnlineSoftmax guess = softmax_;
      const OnlineSoftmax::Added added = guess.try_weigh(scores, scale, weights_);
      if (__all_sync(~0U, added.fits())) {
        softmax_ = guess;
      } else {
        // Only the rows that overflowed change, so that no row's rounding depends on its neighbours.
        softmax_.weigh(scores, scale, weights_, added.fitting_rows()).apply(output_);
      }
    } else {
      const OnlineSoftmax previous = softmax_;
      softmax_ = {};
      softmax_.weigh(scores, scale, weights_);
      if (kStart == Start::chained) write_output(previous_tile(), previous);
      TERCEL_UNROLL
      for (Sums& sums : output_) sums = {};
    }
    pin(weights_);
    pin(output_);
  }

  TERCEL_DEVICE void finish(const QueryTile& tile) {
    const BlockTurn values = await_block();
    begin_products();
    start_sums(values);
    commit_products();
    await_products<0>();
    end_sums(values);
    write_output(tile, softmax_);
  }

  TERCEL_DEVICE void start_scores(Sums (&scores)[kKeyTiles], BlockTurn turn) const {
    const Panels queries(
        shared_address(shared().queries[query_turn_.stage]) + group_ * kGroupRows * kPanelBytes,
        Shared::kRows);
    const Panels keys(shared_address(shared().blocks[turn.stage]), kShape.keys);
    multiply_async<T, kKeyTiles, false>(scores, queries.at(0, 0), keys.at(0, 0));
    TERCEL_UNROLL
    for (int c = kTile; c < kShape.head; c += kTile)
      multiply_async<T, kKeyTiles, true>(scores, queries.at(0, c), keys.at(0, c));
  }

  TERCEL_DEVICE void start_sums(BlockTurn turn) {
    constexpr int kAtOnce = std::min(kChannelTiles, 8);
    const Panels values(shared_address(shared().blocks[turn.stage]), kShape.keys);
    TERCEL_UNROLL
    for (int t = 0; t < kKeyTiles; ++t) {
      TERCEL_UNROLL
      for (int c = 0; c < kChannelTiles; c += kAtOnce)
        multiply_async<T, kAtOnce, true>(output_ + c, weights_[t], values.at(t * kTile, c * kTile));
    }
  }

  TERCEL_DEVICE void end_sums(BlockTurn turn) {
    pin(output_);
    pin(weights_);
    shared().block_ring.release(turn);
  }

  TERCEL_DEVICE void prepare(Sums (&scores)[kKeyTiles]) {
    const auto row = [&](int slot) { return identify(tile(), std::min(row_in(slot), tile().rows - 1)); };
    const auto visible = [&](int slot) { return tile().sequence.visible(op_.window, row(slot).query); };
    if constexpr (kChanged) {
      TERCEL_UNROLL
      for (int slot = 0; slot < Lanes::kRows; ++slot)
        change(scores, slot, first_key_, op_, tile().sequence, row(slot));
    }
    if (first_key_ + kShape.keys > seen_by_all_.end) {
      TERCEL_UNROLL
      for (int slot = 0; slot < Lanes::kRows; ++slot) hide_from(scores, slot, first_key_, visible(slot).end);
    }
    if (first_key_ < seen_by_all_.begin) {
      TERCEL_UNROLL
      for (int slot = 0; slot < Lanes::kRows; ++slot)
        hide_before(scores, slot, first_key_, visible(slot).begin);
    }
    first_key_ += kShape.keys;
  }

  /// The four lanes of a row trade pairs until each has eight channels in a row, and so needs no shared
  /// memory.
  TERCEL_DEVICE static Packet<uint32_t> transpose(Packet<uint32_t> pairs) {
    TERCEL_UNROLL
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool is_high = (lane_index() & bit) != 0;
      TERCEL_UNROLL
      for (int low = 0; low < 4; ++low) {
        if ((low & bit) != 0) continue;
        const uint32_t received = shuffle_xor(is_high ? pairs.at[low] : pairs.at[low + bit], bit);
        pairs.at[low] = is_high ? received : pairs.at[low];
        pairs.at[low + bit] = is_high ? pairs.at[low + bit] : received;
      }
    }
    return pairs;
  }

  TERCEL_DEVICE void write_output(const QueryTile& tile, const OnlineSoftmax& softmax) const {
    const int mine = lane_index() % 4 * kVector;
    TERCEL_UNROLL
    for (int slot = 0; slot < Lanes::kRows; ++slot) {
      const bool exists = row_in(slot) < tile.rows;
      const QueryRow row = identify(tile, row_in(slot));
      const float factor =
          conclude(op_, tile.sequence, row, softmax.largest[slot], softmax.total(slot), exists && mine == 0);
      T* head = static_cast<T*>(op_.output.data) +
                tile.sequence.query_offset(op_.output, row.query, row.head) + mine;
      const int channels = exists ? op_.shape.head_size - mine : 0;
      TERCEL_UNROLL
      for (int c = 0; c < kChannelTiles; c += 2) {
        Packet<uint32_t> pairs;
        TERCEL_UNROLL
        for (int i = 0; i < 4; ++i) {
          const float* sums = output_[c + i / 2].values + i % 2 * 4 + slot * 2;
          pairs.at[i] = make_pair<T>(sums[0] * factor, sums[1] * factor);
        }
        pairs = transpose(pairs);
        if (c * kTile < channels) *reinterpret_cast<Packet<uint32_t>*>(head + c * kTile) = pairs;
      }
    }
  }

  const Attention& op_;
  const QueryTiling& tiling_;
  int group_;
  typename Shared::QueryRing::Turn query_turn_;
  BlockTurn block_turn_;
  int tile_index_ = 0;

  int blocks_left_;
  int skipped_;
  int first_key_;
  Range seen_by_all_;
  OnlineSoftmax softmax_;
  Operand<T> weights_[kKeyTiles];
  Sums output_[kChannelTiles];
};

}  // namespace tercel::gpu::hopper
