// The `Quantize` and `Dequantize` ops, for matrices that are on their way to or from a file.
#pragma once

#include "tercel/weights.h"

namespace tercel {

/// Throws `CheckpointError` if a weight is not finite.
Int4Matrix quantize(const DenseMatrix& matrix, int64_t group_size, bool symmetric = false);

/// Gives the exact weights in float32, with any act-order permutation of the inputs undone.
DenseMatrix dequantize(const QuantizedMatrix& matrix);
DenseMatrix dequantize(const BlockMatrix& matrix);

/// Rounds each weight to nearest, with a scale for each output that takes its largest to the largest code.
QuantizedMatrix quantize_fp8(const DenseMatrix& matrix);

}  // namespace tercel
