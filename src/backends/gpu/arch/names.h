// What follows from a target's `Lanes`, which its header has named before it includes this.
#pragma once

#include "backends/gpu/arch/lane_maps.h"
#include "backends/gpu/layouts.h"

namespace tercel::gpu {

constexpr Family kFamily = Lanes::kFamily;

template <class T>
using Operand = OperandOf<T, Lanes::kValues>;
template <class T>
using OperandY = OperandOf<T, Lanes::kYValues>;
using Sums = SumsOf<Lanes>;

template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t at[kCount];
};

/// The most shared memory that any launch of a kernel may ask for.
template <class Kernel>
constexpr int64_t most_shared_bytes() {
  if constexpr (requires { Kernel::kSharedBytes; }) {
    return Kernel::kSharedBytes;
  } else {
    return 0;
  }
}

}  // namespace tercel::gpu
