// The `Quantize` and `Dequantize` ops, for matrices that are on their way to or from a file.
#pragma once

#include "tercel/weights.h"

namespace tercel {

/// Throws `CheckpointError` if a weight is not finite.
Int4Matrix quantize(const DenseMatrix& matrix, int64_t group_size, bool symmetric = false);

/// Exactly, in float32, with the inputs in the order of the activations.
DenseMatrix dequantize(const Int4Matrix& matrix);

}  // namespace tercel
