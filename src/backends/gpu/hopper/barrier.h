// Hopper's barriers in shared memory, and rings of buffers that they guard.
#pragma once

#include "backends/gpu/arch/target.h"

namespace tercel::gpu::hopper {

/// Completes a phase each time that its count of arrivals, and of the bytes that they announced, is in.
class Barrier {
 public:
  TERCEL_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  TERCEL_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  TERCEL_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Blocks until the phase of this parity is complete. A debug build traps rather than hang the device.
  TERCEL_DEVICE void await(uint32_t parity) {
    for ([[maybe_unused]] int tries = 0; !is_complete(parity); ++tries) {
#ifndef NDEBUG
      if (tries == 1 << 20) __trap();
#endif
    }
  }

  TERCEL_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  TERCEL_DEVICE bool is_complete(uint32_t parity) {
    uint32_t complete = 0;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
        : "=r"(complete)
        : "r"(address()), "r"(parity)
        : "memory");
    return complete != 0;
  }

  uint64_t state_;
};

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

// One of the block's 15 spare hardware barriers, from 1, at which `threads` meet. Those that only signal go
// on.
TERCEL_DEVICE void meet_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
TERCEL_DEVICE void signal_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace tercel::gpu::hopper
