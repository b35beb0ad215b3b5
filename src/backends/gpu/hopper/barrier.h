// How Hopper's warps and blocks wait for each other.
#pragma once

#include "backends/gpu/arch/target.h"

namespace tercel::gpu::hopper {

/// Makes barriers that were just set up known to the block and to the copy engine.
TERCEL_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  sync_block();
}

/// True in one lane of a whole warp. Unlike a test of the lane's index, it tells the compiler that there is
/// one.
TERCEL_DEVICE bool is_elected() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// The barriers of `kStages` buffers, which producers fill and whole warps consume, in turn.
template <int kStages>
struct Ring {
  /// One use of one buffer.
  struct Turn {
    int stage = 0;
    uint32_t parity = 0;

    /// Returns this turn, and becomes the next. A kernel may use only the first few stages.
    TERCEL_DEVICE Turn take(int stages = kStages) {
      const Turn taken = *this;
      if (++stage == stages) *this = {0, parity ^ 1};
      return taken;
    }
  };

  TERCEL_DEVICE void init(int consumer_warps, int producers = 1, int stages = kStages) {
    for (int i = 0; i < stages; ++i) {
      full[i].init(producers);
      empty[i].init(consumer_warps);
    }
  }

  TERCEL_DEVICE void await_empty(Turn turn) { empty[turn.stage].await(turn.parity ^ 1); }
  TERCEL_DEVICE void await_full(Turn turn) { full[turn.stage].await(turn.parity); }
  TERCEL_DEVICE void release(Turn turn) {
    if (lane_index() == 0) empty[turn.stage].arrive();
  }
  /// Likewise, if the turn has a stage. It takes no branch.
  TERCEL_DEVICE void release_any(Turn turn) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                     empty[0].address() + turn.stage * static_cast<int>(sizeof(Barrier))),
                 "r"(int{lane_index() == 0 && turn.stage >= 0})
                 : "memory");
  }
  /// Likewise, but if the block is `paired` with another, it tells the producers of both.
  TERCEL_DEVICE void release_any(Turn turn, int paired) {
    asm volatile(
        "{ .reg .pred p, q; .reg .b32 at; setp.ne.b32 p, %1, 0; setp.ne.b32 q, %2, 0; mov.b32 at, %0;\n"
        "@q mapa.shared::cluster.u32 at, %0, %3; @p mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(
            empty[0].address() + turn.stage * static_cast<int>(sizeof(Barrier))),
        "r"(int{lane_index() <= paired && turn.stage >= 0}), "r"(paired), "r"(lane_index() & 1)
        : "memory");
  }
  /// Tells the producers of all a cluster's `blocks`.
  TERCEL_DEVICE void release(Turn turn, int blocks) {
    if (lane_index() >= blocks) return;
    asm volatile(
        "{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [theirs]; }" ::"r"(empty[turn.stage].address()),
        "r"(lane_index())
        : "memory");
  }

  Barrier full[kStages];
  Barrier empty[kStages];
};

/// All the threads of a cluster meet. Each then sees what the others wrote to shared memory.
TERCEL_DEVICE void sync_cluster() {
  sync_warp();
#if CUDART_VERSION >= 12080  // a plain release would wait for global memory too
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n barrier.cluster.arrive.relaxed.aligned;" ::
          : "memory");
#else
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
#endif
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

/// Keeps a block's shared memory alive until the rest of its cluster has done with it.
TERCEL_DEVICE void linger() {
  sync_warp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\n barrier.cluster.wait.aligned;" ::: "memory");
}

/// The same place in the shared memory of one of the cluster's blocks.
template <class T>
TERCEL_DEVICE const T* in_block(const T* shared, int rank) {
  return static_cast<const T*>(__cluster_map_shared_rank(shared, rank));
}

// One of the block's 15 spare hardware barriers, from 1, at which `threads` meet. Those that only signal go
// on.
TERCEL_DEVICE void meet_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
TERCEL_DEVICE void signal_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace tercel::gpu::hopper
