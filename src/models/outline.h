// Weights that have shapes but no values, for planning a forward pass from a config alone.
#pragma once

#include "checkpoint/quantization.h"
#include "models/model_weights.h"

namespace tercel {

/// Only for a back end that reads no weights. Takes every layer's matrices to be quantized if any is.
ModelWeights outline_weights(Backend& backend, const ModelSpec& model,
                             const std::optional<QuantizationConfig>& quantization, DType dtype);

}  // namespace tercel
