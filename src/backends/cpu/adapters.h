#pragma once

#include <vector>

#include "core/adapter_ops.h"

namespace tercel::cpu {

/// Each adapter's change to one matrix, in float32, with the results of both of its products side by side.
struct AdapterPanels final : Weight {
  static constexpr int64_t kWidth = 256;    ///< the outputs in a panel of `up`
  static constexpr int64_t kRankStep = 16;  ///< a whole number of vectors

  struct Change {
    int64_t rank = 0;         ///< padded with zeros
    std::vector<float> down;  ///< [inputs, rank]
    std::vector<float> up;    ///< [panels, rank, kWidth]
  };

  AdapterPanels(int64_t outputs, int64_t inputs, std::span<const LowRankMatrix> matrices);

  std::vector<Change> changes;
  int64_t largest_rank = 0;
};

}  // namespace tercel::cpu
