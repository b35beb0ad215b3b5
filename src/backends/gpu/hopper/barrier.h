// How Hopper's warps and blocks wait for each other.
#pragma once

#include "backends/gpu/arch/target.h"

namespace tercel::gpu::hopper {

/// Makes barriers that were just set up known to the block and to the copy engine.
TERCEL_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  sync_block();
}

/// The barriers of `kStages` buffers, which one producer fills and whole warps consume, in turn.
template <int kStages>
struct Ring {
  /// One use of one buffer.
  struct Turn {
    int stage = 0;
    uint32_t parity = 0;

    /// Returns this turn, and becomes the next.
    TERCEL_DEVICE Turn take() {
      const Turn taken = *this;
      if (++stage == kStages) *this = {0, parity ^ 1};
      return taken;
    }
  };

  TERCEL_DEVICE void init(int consumer_warps) {
    for (int i = 0; i < kStages; ++i) {
      full[i].init(1);
      empty[i].init(consumer_warps);
    }
  }

  TERCEL_DEVICE void await_empty(Turn turn) { empty[turn.stage].await(turn.parity ^ 1); }
  TERCEL_DEVICE void await_full(Turn turn) { full[turn.stage].await(turn.parity); }
  TERCEL_DEVICE void release(Turn turn) {
    if (lane_index() == 0) empty[turn.stage].arrive();
  }

  Barrier full[kStages];
  Barrier empty[kStages];
};

/// All the threads of a cluster meet. Each then sees what the others wrote to shared memory.
TERCEL_DEVICE void sync_cluster() {
#if CUDART_VERSION >= 12080  // a plain release would wait for global memory too
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;\n barrier.cluster.arrive.relaxed;" ::
                   : "memory");
#else
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

/// Keeps a block's shared memory alive until the rest of its cluster has done with it.
TERCEL_DEVICE void linger() {
  asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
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
