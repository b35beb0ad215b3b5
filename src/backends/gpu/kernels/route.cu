// What comes before and after the projections of a batch's experts.
#include "backends/gpu/kernels/collectives.h"
#include "backends/gpu/kernels/expert_epilogue.h"
#include "core/routing.h"

namespace tercel::gpu {
namespace {

/// A block routes one token, and lists its pairs under their experts. The last block cuts the lists into
/// tiles. Timing decides the order of a list, but a pair's result does not depend on its place in a tile.
struct RouteTokens {
  using Params = RouteParams;
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerProcessor = 8;

  struct Shared {
    TokenRouter router;
    int32_t counts[Routing::kMostExperts];
    int32_t is_last;
  };
  static constexpr int kSharedBytes = sizeof(Shared);

  TERCEL_DEVICE static void run(const Params& params) {
    await_predecessor();
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    TokenRouter& router = shared.router;
    const Routing& routing = params.routing;
    const int token = block_index();
    router.choose(routing, params.logits + token * routing.experts, params.choice_bias,
                  AcrossBlock{kThreads});
    if (const int rank = thread_index(); rank < routing.chosen) {
      const int expert = router.experts[rank];
      const int pair = token * routing.chosen + rank;
      params.sorted.members[expert * params.tokens + increment_in_order(params.counts + expert)] = pair;
      router.weigh(routing, rank);
      params.sorted.weights[pair] = router.weights[rank];
    }
    if (params.orders) reorder(params, router);
    if (is_last_to_arrive(params.counts + routing.experts, params.tokens, &shared.is_last))
      cut_tiles(params, shared.counts);
  }

  TERCEL_DEVICE static void reorder(const Params& params, const TokenRouter& router) {
    const auto width = static_cast<int>(params.normed.columns);
    const uint16_t* from =
        static_cast<const uint16_t*>(params.normed.data) + block_index() * params.normed.stride;
    TERCEL_LOOP
    for (int rank = 0; rank < params.routing.chosen; ++rank) {
      const int32_t* order = params.orders + int64_t{router.experts[rank]} * width;
      uint16_t* to = static_cast<uint16_t*>(params.reordered.data) +
                     (block_index() * params.routing.chosen + rank) * params.reordered.stride;
      for (int k = thread_index(); k < params.reordered.columns; k += kThreads)
        to[k] = k < width ? from[order[k]] : uint16_t{0};
    }
  }

  TERCEL_DEVICE static void cut_tiles(const Params& params, int32_t* counts) {
    const AcrossBlock for_each{kThreads};
    const int experts = params.routing.experts;
    const int shift = log2_of_power(params.tile_rows);
    const auto tiles_before = [&](int end) {
      int tiles = 0;
      for (int expert = 0; expert < end; ++expert) tiles += (counts[expert] + params.tile_rows - 1) >> shift;
      return tiles;
    };
    for_each(experts, [&](int expert) {
      counts[expert] = params.counts[expert];
      params.counts[expert] = 0;
    });
    for_each(experts, [&](int expert) {
      ExpertTile* tile = params.sorted.tiles + tiles_before(expert);
      TERCEL_LOOP
      for (int first = 0; first < counts[expert]; first += params.tile_rows)
        *tile++ = {expert, expert * params.tokens + first,
                   std::min(counts[expert] - first, params.tile_rows)};
    });
    const int used = tiles_before(experts);
    for_each(params.most_tiles - used, [&](int spare) { params.sorted.tiles[used + spare] = {}; });
  }
};

/// A thread takes four values of a token.
struct AddResults {
  using Params = AddResultsParams;
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerProcessor = 8;

  static constexpr int blocks_across(const Params& params) {
    return ceil_div(static_cast<int>(params.output.columns), kThreads * Epilogue::kWidth);
  }

  TERCEL_DEVICE static void run(const Params& params) {
    await_predecessor();
    const int token = block_index() / blocks_across(params);
    const int column = (block_index() % blocks_across(params) * kThreads + thread_index()) * Epilogue::kWidth;
    const int first = token * params.chosen;
    const Matrix& results = params.results;
    add_results(
        params.output, token, column, params.chosen, [&](int rank) { return params.weights[first + rank]; },
        [&](int rank) {
          return read_vector<Epilogue::kWidth>(
              static_cast<const float*>(results.data) + (first + rank) * results.stride + column,
              DType::float32, kWhole);
        });
  }
};

}  // namespace

void launch_route(Stream* stream, const RouteParams& params) {
  launch<RouteTokens>({stream, params.tokens, RouteTokens::kSharedBytes}, params);
}

void launch_add_results(Stream* stream, const AddResultsParams& params) {
  launch<AddResults>({stream, params.output.rows * AddResults::blocks_across(params)}, params);
}

}  // namespace tercel::gpu
