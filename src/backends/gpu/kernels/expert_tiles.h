// Cuts each expert's pairs into tiles. Every warp does that for itself, which is quicker than another launch.
#pragma once

#include "backends/gpu/kernels/collectives.h"
#include "backends/gpu/launchers.h"
#include "core/attention_rules.h"

namespace tercel::gpu {

struct ExpertTile {
  int expert;
  int first;  ///< of `SortedPairs::members`
  int rows;   ///< 0 past the last tile
};

/// The tiles are numbered expert by expert. A whole warp makes each call, and a lane has a run of experts.
class ExpertTiles {
 public:
  TERCEL_DEVICE explicit ExpertTiles(const ExpertProjection& projection) : projection_(projection) {
    int own = 0;
    for_each_own([&](int /*expert*/, int count) { own += tiles_for(count); });
    first_ = sum_up_to_lane(own) - own;
  }

  TERCEL_DEVICE ExpertTile operator[](int index) const {
    uint32_t found = 0;  // the tile's place among its expert's, from 1, and then the expert
    int next = index - first_;
    for_each_own([&](int expert, int count) {
      if (is_below(next, tiles_for(count))) found = (next + 1) * Routing::kMostExperts + expert;
      next -= tiles_for(count);
    });
    found = max_of_lanes(found);
    if (found == 0) return {};

    const auto expert = static_cast<int>(found % Routing::kMostExperts);
    const auto place = static_cast<int>(found / Routing::kMostExperts) - 1;
    const int count = projection_.sorted.counts[expert];
    const int first = expert * projection_.sorted.tokens;
    if (count <= projection_.tile_rows.value()) return {expert, first, count};
    // An expert's tiles are about as tall as each other, so that blocks with as many tiles finish together.
    const int rows = std::min(round_up(ceil_div(count, tiles_for(count)), ExpertsShape::kRowStep),
                              projection_.tile_rows.value());
    return {expert, first + place * rows, std::min(count - place * rows, rows)};
  }

 private:
  TERCEL_DEVICE int tiles_for(int count) const {
    return (count + projection_.tile_rows.value() - 1) / projection_.tile_rows;
  }

  template <class F>
  TERCEL_DEVICE void for_each_own(const F& f) const {
    const int experts = projection_.sorted.experts;
    constexpr int kAtOnce = 4;  // so that their reads overlap
    const int run = round_up(ceil_div(experts, kLanes), kAtOnce);
    TERCEL_LOOP
    for (int first = lane_index() * run; first < (lane_index() + 1) * run; first += kAtOnce) {
      int counts[kAtOnce];
      TERCEL_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        counts[i] = first + i < experts ? projection_.sorted.counts[first + i] : 0;
      TERCEL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) f(first + i, counts[i]);
    }
  }

  const ExpertProjection& projection_;
  int first_;  ///< the number of this lane's first tile
};

}  // namespace tercel::gpu
