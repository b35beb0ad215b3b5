// The sampler's randomness. Adding Gumbel noise to each score and taking the largest draws from their
// softmax. That needs no sum in a fixed order, so a seed means the same on every back end.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portable.h"

namespace tercel {

/// No value of `gumbel_noise` is larger.
constexpr float kMaxGumbelNoise = 23;

/// The output function of the SplitMix64 generator.
TERCEL_PORTABLE uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// The `index`th number of the generator that `key` seeds.
TERCEL_PORTABLE uint64_t random_bits(uint64_t key, uint64_t index) {
  return scramble(key + (index + 1) * 0x9e3779b97f4a7c15);
}

TERCEL_PORTABLE uint64_t noise_key(uint64_t seed, int32_t position) {
  return random_bits(scramble(seed), position);
}

/// Large noise comes from a small uniform, where floats are dense: rare tokens get their true chance.
TERCEL_PORTABLE float uniform_noise(uint64_t key, int32_t token) {
  const auto bits = static_cast<uint32_t>(random_bits(key, token) >> 32);
  return fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
}

TERCEL_PORTABLE float gumbel_noise(uint64_t key, int32_t token) {
  return -logf(-log1pf(-uniform_noise(key, token)));
}

}  // namespace tercel
