#pragma once

#include <string>

#include "tercel/dtype.h"

namespace tercel {

/// A back end whose kernels rest on a map of the lanes of a matrix instruction.
class [[gnu::visibility("default")]] LaneProbe {
 public:
  virtual ~LaneProbe() = default;

  /// Runs that instruction alone. Returns what it got wrong, or nothing.
  virtual std::string probe_lanes(DType dtype) = 0;
};

}  // namespace tercel
