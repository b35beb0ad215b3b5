// What the warps of Hopper's attention share, and the one warp that feeds the others.
#pragma once

#include "backends/gpu/hopper/attention_queue.h"
#include "backends/gpu/hopper/copy.h"
#include "backends/gpu/hopper/warpgroup.h"

namespace tercel::gpu::hopper {

struct WarpgroupParams {
  HeadsMap queries;
  HeadsMap keys;
  HeadsMap values;
  AttentionParams attention;
  QueryTiling tiling;
};

/// Some queries of some heads of one KV head. Its rows are the first query's heads, then the next's.
struct QueryTile {
  /// The part of it that one warpgroup takes.
  struct alignas(16) Part {
    int blocks;   ///< the first so many are all that its rows see
    int skipped;  ///< and so many follow
    Range seen_by_all;
  };

  Part parts[4];
  AttentionSequence sequence;
  int first_query;
  int first_head;
  int rows;  ///< 0 when there are no more tiles
  int first_key;
};

template <WarpgroupShape kShape>
struct WarpgroupShared {
  static constexpr int kRows = kShape.groups * kGroupRows;
  static constexpr int kQueryBytes = kRows * kShape.head * 2;
  static constexpr int kBlockBytes = kShape.keys * kShape.head * 2;
  /// A tile is still needed for its output after its queries have made way.
  static constexpr int kTiles = kShape.query_stages + 2;
  using QueryRing = Ring<kShape.query_stages>;
  using BlockRing = Ring<kShape.block_stages>;

  TERCEL_DEVICE static WarpgroupShared& get() { return *reinterpret_cast<WarpgroupShared*>(shared_memory()); }

  std::byte queries[kShape.query_stages][kQueryBytes];
  std::byte blocks[kShape.block_stages][kBlockBytes];  ///< of keys and of values, alternately
  QueryTile tiles[kTiles];
  QueryRing query_ring;
  BlockRing block_ring;
};

template <WarpgroupShape kShape>
class AttentionProducer {
 public:
  TERCEL_DEVICE static void run(const WarpgroupParams& params) {
    // Finding the first tile takes a microsecond. It reads the extents, and reports any fault in them.
    const Attention& op = params.attention.op;
    op.has_final_extents && !op.status ? forget_cached() : await_predecessor();
    AttentionProducer producer(params);
    TileQueue queue(params.attention, params.tiling);
    int index = 0;
    for (auto entry = queue.first(); entry.sequence < op.batch; entry = queue.next()) {
      producer.feed(entry, Shared::get().tiles[index]);
      index = (index + 1) % Shared::kTiles;
    }
    await_predecessor();  // the block may have had no tile
    Barrier& full = producer.claim_queries();
    if (lane_index() == 0) {
      Shared::get().tiles[index].rows = 0;
      full.arrive();
    }
    queue.close();
  }

 private:
  using Shared = WarpgroupShared<kShape>;
  static constexpr int kPanels = kShape.head / kPanelWidth;
  static constexpr int kKeys = kShape.keys;

  TERCEL_DEVICE explicit AttentionProducer(const WarpgroupParams& params)
      : params_(params), op_(params.attention.op) {}

  TERCEL_DEVICE Barrier& claim_queries() {
    Shared::get().query_ring.await_empty(query_turn_);
    return Shared::get().query_ring.full[query_turn_.stage];
  }

  TERCEL_DEVICE void feed(const TileQueue::Entry& entry, QueryTile& tile) {
    const QueryTiling& tiling = params_.tiling;
    const AttentionSequence sequence(op_, entry.sequence);
    const int queries = std::min(tiling.queries, sequence.queries - entry.first_query);
    const int rows = queries * tiling.heads;
    const auto visible = [&](int row) {
      return sequence.visible(op_.window, entry.first_query + tiling.query_of(std::min(row, rows - 1)));
    };

    // Blocks start at multiples of their size, so that a row's sums do not depend on its tile. A tile that
    // sees no key still takes one block, which is all hidden.
    const int box = params_.keys.box_tokens;
    const int first_seen = visible(0).begin;
    const Range keys{first_seen / kKeys * kKeys, visible(rows - 1).end};
    const auto blocks_to = [&](int end) { return std::max(1, ceil_div(end - keys.begin, kKeys)); };

    Barrier& full = claim_queries();
    const int row = lane_index() * kGroupRows;
    const Range last = visible(row + kGroupRows - 1);
    const int blocks = row < rows ? blocks_to(last.end) : 0;
    const QueryTile::Part part{blocks, blocks_to(keys.end) - blocks, {last.begin, visible(row).end}};
    TERCEL_LOOP
    for (int group = 0; group < kShape.groups; ++group) {
      if (const auto theirs = from_lane(part, group); lane_index() == 0) tile.parts[group] = theirs;
    }
    if (lane_index() == 0) {
      tile.sequence = sequence;
      tile.first_query = entry.first_query;
      tile.first_head = entry.first_head;
      tile.rows = rows;
      tile.first_key = keys.begin;
    }
    await_predecessor();  // for the consumers too, which touch no global memory until the queries have come
    if (lane_index() == 0) {
      full.arrive_expecting(tiling.queries * tiling.heads * kShape.head * 2);
      copy_boxes<kPanels>(shared_address(Shared::get().queries[query_turn_.stage]), Shared::kRows,
                          params_.queries, {sequence.index, sequence.first_query + entry.first_query},
                          entry.first_head, queries, full);
    }
    query_turn_.take();

    // Each lane takes one box of a block: a page, or a part of one.
    const int kv_head = entry.first_head / (op_.shape.query_heads / op_.shape.kv_heads);
    int first = keys.begin;
    do {
      const int key = first + lane_index() * box;
      const int tokens =
          lane_index() * box < kKeys && key + box > first_seen ? std::clamp(keys.end - key, 0, box) : 0;
      const Place place = tokens > 0 ? sequence.key_place(op_, key) : Place{};
      copy_block(params_.keys, place, kv_head, tokens);
      copy_block(params_.values, place, kv_head, tokens);
      first += kKeys;
    } while (first < keys.end);
  }

  TERCEL_DEVICE void copy_block(const HeadsMap& cache, Place place, int head, int tokens) {
    Shared& shared = Shared::get();
    const auto turn = block_turn_.take();
    Barrier& full = shared.block_ring.full[turn.stage];
    shared.block_ring.await_empty(turn);
    if (lane_index() == 0) full.arrive_expecting(Shared::kBlockBytes);
    if (const int row = lane_index() * cache.box_tokens; row < kKeys) {
      copy_boxes<kPanels>(shared_address(shared.blocks[turn.stage]) + row * kPanelBytes, kKeys, cache, place,
                          head, tokens, full);
    }
    sync_warp();
  }

  const WarpgroupParams& params_;
  const Attention& op_;
  typename Shared::QueryRing::Turn query_turn_;
  typename Shared::BlockRing::Turn block_turn_;
};

}  // namespace tercel::gpu::hopper
