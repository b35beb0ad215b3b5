// Attention for prompts on Hopper: one persistent block on each multiprocessor, with one warp that fetches
// tiles and several warpgroups that compute.
#pragma once

#include "backends/gpu/hopper/attention_consumer.h"

namespace tercel::gpu::hopper {

template <class T, WarpgroupShape kShape, bool kChanged>
struct Warpgroups {
  using Params = WarpgroupParams;
  using Shared = WarpgroupShared<kShape>;
  static constexpr int kThreads = (kShape.groups + 1) * kGroupThreads;
  static constexpr int kBlocksPerProcessor = 1;

  TERCEL_DEVICE static void run(const Params& params) {
    if (thread_index() == 0) {
      Shared::get().query_ring.init(params.tiling.groups * kGroupWarps);
      Shared::get().block_ring.init(params.tiling.groups * kGroupWarps);
      prefetch_map(params.queries);
      prefetch_map(params.keys);
      prefetch_map(params.values);
    }
    clear_unused_rows(params.tiling);
    publish_barriers();
    if (const int group = group_index(); group == 0) {
      Registers<kShape.groups>::give();
      if (uniform(warp_index()) == 0) AttentionProducer<kShape>::run(params);
    } else {
      Registers<kShape.groups>::take();
      if (group <= params.tiling.groups) AttentionConsumer<T, kShape, kChanged>(params, group - 1).run();
    }
  }

  /// No copy reaches the rows that a tile's heads leave over. Their scores are never used, but rubbish there
  /// would send their warp down the slow path that rescales.
  TERCEL_DEVICE static void clear_unused_rows(const QueryTiling& tiling) {
    constexpr int kPanels = kShape.query_stages * kShape.head / kPanelWidth;
    constexpr int kInRow = kPanelBytes / sizeof(uint4);
    auto* panels = reinterpret_cast<uint4(*)[Shared::kRows * kInRow]>(Shared::get().queries);
    TERCEL_LOOP
    for (int i = tiling.queries * tiling.heads * kInRow + thread_index();
         i < tiling.groups * kGroupRows * kInRow; i += kThreads) {
      TERCEL_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) panels[panel][i] = {};
      publish_shared();
    }
  }

  static void start(Stream* stream, const Plan& plan, const AttentionParams& params) {
    const Attention& op = params.op;
    const QueryTiling& tiling = plan.attention;
    const int size = op.shape.head_size;
    launch<Warpgroups>({stream, plan.blocks, sizeof(Shared)},
                       {{op.queries, size, tiling.heads, tiling.queries, op.output.data},
                        {op.keys, size, 1, tiling.box_keys, op.output.data},
                        {op.values, size, 1, tiling.box_keys, op.output.data},
                        params,
                        tiling});
  }
};

}  // namespace tercel::gpu::hopper
