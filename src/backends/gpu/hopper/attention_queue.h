// The order in which persistent blocks take tiles of queries.
//
// A *strand* is all the tiles of one sequence that have the same heads. Strands are taken a section at a
// time, so that a section's keys stay in the cache, and within a section the last queries come first. Under a
// causal mask those take longest, so the launch ends on short tiles, and all blocks finish together.
#pragma once

#include "backends/gpu/kernels/collectives.h"
#include "backends/gpu/launchers.h"
#include "core/attention_rules.h"

namespace tercel::gpu::hopper {

/// For one whole warp.
class TileQueue {
 public:
  struct Entry {
    int sequence;  ///< past the batch when there are no more
    int first_head;
    int first_query;
  };

  TERCEL_DEVICE TileQueue(const AttentionParams& params, const QueryTiling& tiling)
      : params_(params), tiling_(tiling) {}

  TERCEL_DEVICE Entry first() { return locate(block_index()); }

  /// A ticket is drawn as late as it can be: an early one would go to a block that proves to be busy.
  TERCEL_DEVICE Entry next() {
    if (tiling_.most_tiles <= blocks()) return {params_.op.batch};
    const int drawn = lane_index() == 0 ? atomicAdd(counters(), 1) : 0;
    return locate(blocks() + from_lane(drawn, 0));
  }

  /// The last block to be done leaves the counters at zero.
  TERCEL_DEVICE void close() const {
    if (tiling_.most_tiles <= blocks() || lane_index() != 0) return;
    if (increment_in_order(counters() + 1) == blocks() - 1) counters()[0] = counters()[1] = 0;
  }

 private:
  TERCEL_DEVICE static int blocks() { return static_cast<int>(gridDim.x); }
  TERCEL_DEVICE int32_t* counters() const { return params_.split.arrivals; }

  TERCEL_DEVICE Entry locate(int ticket) {
    const Attention& op = params_.op;
    const int strands = tiling_.strands;
    if (!op.query_extents.lengths && !op.query_extents.ends) {
      if (ticket >= tiling_.most_tiles) return {op.batch};
      return among(0, op.batch * strands, ceil_div(op.query_extents.max_length, tiling_.queries), ticket);
    }
    // Lengths vary, so the lanes count the tiles of a sequence each. Tickets only grow, so no search goes
    // back.
    for (; first_sequence_ < op.batch; first_sequence_ += kLanes) {
      const int sequence = first_sequence_ + lane_index();
      const int queries =
          sequence < op.batch ? AttentionSequence::tokens_of(op, op.query_extents, sequence).size() : 0;
      const int tiles = ceil_div(queries, tiling_.queries);
      const int end = first_ticket_ + sum_up_to_lane(tiles * strands);
      if (const int passed = __popc(__ballot_sync(~0U, end <= ticket)); passed < kLanes) {
        return among(first_sequence_ + passed, strands, from_lane(tiles, passed),
                     ticket - from_lane(end - tiles * strands, passed));
      }
      first_ticket_ = from_lane(end, kLanes - 1);
    }
    return {op.batch};
  }

  /// One of the tiles of `strands` that are all as long. It counts from the end, so that the last section is
  /// whole.
  TERCEL_DEVICE Entry among(int first_sequence, int strands, int tiles, int ticket) const {
    const int from_end = strands * tiles - 1 - ticket;
    const int first = from_end / (tiling_.section * tiles) * tiling_.section;
    const int width = std::min(tiling_.section, strands - first);
    const int within = from_end - first * tiles;
    const int strand = first + within % width;
    return {first_sequence + strand / tiling_.strands, strand % tiling_.strands * tiling_.heads,
            within / width * tiling_.queries};
  }

  const AttentionParams& params_;
  const QueryTiling& tiling_;
  int first_sequence_ = 0;
  int first_ticket_ = 0;
};

}  // namespace tercel::gpu::hopper
