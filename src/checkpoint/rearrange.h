// Reshaping weights at load, so that one product can do the work of several.
#pragma once

#include <span>

#include "tercel/weights.h"

namespace tercel {

/// One output of one of several matrices.
struct OutputSource {
  int32_t part;
  int32_t output;
};

/// A matrix whose outputs come from `sources`. The parts must have the same inputs and the same form.
HostMatrix select_outputs(std::span<const HostMatrix> parts, std::span<const OutputSource> sources);

DenseMatrix transpose(const DenseMatrix& matrix);

/// Its size in a checkpoint, with 16-bit scales.
int64_t stored_bytes(const HostMatrix& matrix);

}  // namespace tercel
