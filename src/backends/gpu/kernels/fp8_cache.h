// From a KV cache of FP8 codes to 16-bit values. Every kernel takes a code for the same value: its
// product with the scale, which is rounded to 16 bits before and after.
#pragma once

#include "backends/gpu/kernels/expansions.h"

namespace tercel::gpu {

template <class T>
class CacheCodes {
 public:
  TERCEL_DEVICE explicit CacheCodes(const Heads& cache)
      : scale_(make_pair<T>(cache.scale * kGain, cache.scale * kGain)) {}

  /// Of a word's first and third code, or of its second and fourth.
  TERCEL_DEVICE uint32_t pair(uint32_t word, int which) const {
    return SmallFloat<T, 8>::expand(word, which, scale_, 0);
  }

  /// Of eight codes, in order.
  TERCEL_DEVICE Packet<uint32_t> vector(const Packet<uint32_t, 2>& codes) const {
    Packet<uint32_t> pairs;
    TERCEL_UNROLL
    for (int i = 0; i < 4; ++i) pairs.at[i] = pair(permute_bytes(codes.at[i / 2], 0, 0x3120), i % 2);
    return pairs;
  }

 private:
  static constexpr float kGain = std::is_same_v<T, Float16> ? 0x1p8F : 0x1p120F;

  uint32_t scale_;
};

}  // namespace tercel::gpu
