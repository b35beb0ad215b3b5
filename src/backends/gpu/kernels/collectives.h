// Lanes, warps and blocks working together. Each combines its values in an order that never varies.
#pragma once

#include "backends/gpu/kernels/values.h"
#include "core/portable.h"

namespace tercel::gpu {

constexpr int kLanes = Lanes::kCount;

struct Add {
  TERCEL_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Max {
  TERCEL_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Combines the values of the lanes that differ only in the bits of `kPartners`. Each gets the result.
template <int kPartners = kLanes - 1, class T, class Combine>
TERCEL_DEVICE T reduce_lanes(T value, Combine combine) {
  TERCEL_UNROLL
  for (int bit = 1; bit < kLanes; bit *= 2) {
    if ((kPartners & bit) == 0) continue;
    auto words = bits_as<Packet<uint32_t, sizeof(T) / 4>>(value);
    TERCEL_UNROLL
    for (uint32_t& word : words.at) word = shuffle_xor(word, bit);
    value = combine(value, bits_as<T>(words));
  }
  return value;
}

template <class T>
TERCEL_DEVICE T from_lane(T value, int lane) {
  auto words = bits_as<Packet<uint32_t, sizeof(T) / 4>>(value);
  TERCEL_UNROLL
  for (uint32_t& word : words.at) word = shuffle(word, lane);
  return bits_as<T>(words);
}

/// The sum of this lane's value and those of the lanes before it.
TERCEL_DEVICE int sum_up_to_lane(int value) {
  TERCEL_UNROLL
  for (int step = 1; step < kLanes; step *= 2) {
    const int before = from_lane(value, (lane_index() - step) & (kLanes - 1));
    if (lane_index() >= step) value += before;
  }
  return value;
}

/// Neighbouring warps that work on one thing. All of a block's teams must call `reduce` together.
struct Team {
  int warps;      ///< a power of two
  void* scratch;  ///< shared memory with room for a value from each warp of the block

  TERCEL_DEVICE int index() const { return warp_index() >> log2_of_power(warps); }
  TERCEL_DEVICE int threads() const { return warps * kLanes; }
  TERCEL_DEVICE int thread() const { return thread_index() & (threads() - 1); }

  /// `T{}` must change nothing when it is combined. The block must meet again before it reuses the scratch.
  template <class T, class Combine>
  TERCEL_DEVICE T reduce(T value, Combine combine) const {
    T* slots = static_cast<T*>(scratch);
    value = reduce_lanes(value, combine);
    if (warps == 1) return value;
    if (lane_index() == 0) slots[warp_index()] = value;
    sync_block();
    return reduce_lanes(lane_index() < warps ? slots[index() * warps + lane_index()] : T{}, combine);
  }
};

/// Whether this is the last of `blocks` to get here. If so it sees all that they wrote, and the counter is
/// zero again. `flag` is any word of shared memory that is no longer needed.
TERCEL_DEVICE bool is_last_to_arrive(int32_t* counter, int blocks, int32_t* flag) {
  sync_block();
  if (thread_index() == 0) {
    *flag = increment_in_order(counter) == blocks - 1 ? 1 : 0;
    if (*flag != 0) *counter = 0;
  }
  sync_block();
  return *flag != 0;
}

/// Blocks until these have arrived, given that `kPending` groups of copies were committed after them.
template <int kPending, int kCount, int kMostHeld>
TERCEL_DEVICE void await_copies(Copies<kCount, kMostHeld>& copies) {
  copies.land();
  await_copies<kPending>();
}

/// The column of this lane's first value in a tile.
TERCEL_DEVICE int lane_column() { return Lanes::column(lane_index(), 0); }

/// Calls `f(row, column, sum)` for each of this lane's sums.
template <class F>
TERCEL_DEVICE void for_each_sum(const Sums& sums, const F& f) {
  TERCEL_UNROLL
  for (int v = 0; v < Lanes::kValues; ++v) {
    f(Lanes::row(lane_index(), Lanes::row_slot(v)), Lanes::column(lane_index(), v), sums.values[v]);
  }
}

}  // namespace tercel::gpu
