#pragma once

#include "tercel/weights.h"

namespace tercel {

/// Rounds each weight to the nearest of 16 levels that span its group and zero. Scales are float16 values, as
/// they are in a GPTQ file.
Int4Matrix quantize(const DenseMatrix& matrix, int64_t group_size);

}  // namespace tercel
