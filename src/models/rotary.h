#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/settings.h"
#include "tercel/attention.h"

namespace tercel {

/// How fast each pair of channels turns, after any scaling for long contexts.
struct RotaryFrequencies {
  std::vector<double> radians;  ///< for each position; empty if the model does not rotate
  double magnitude = 1;
  int64_t positions = 0;  ///< that the scaling is meant for, or 0 if it does not say

  /// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`. `positions` is the config's
  /// `max_position_embeddings`.
  static RotaryFrequencies read(const Settings& config, int32_t size, int32_t positions);

  int32_t size() const { return static_cast<int32_t>(2 * radians.size()); }

  /// [length, size]: each position's cosines, then its sines.
  std::vector<float> table(int64_t length) const;
};

inline Rotary rotary_over(const float* table, int32_t size, bool interleaved) {
  return {
      .cosines = table, .sines = table + size / 2, .stride = size, .size = size, .interleaved = interleaved};
}

}  // namespace tercel
