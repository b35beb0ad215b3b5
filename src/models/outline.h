// Weights that have shapes but no values, for planning a forward pass from a config alone.
#pragma once

#include "checkpoint/quantization.h"
#include "models/model_weights.h"

namespace tercel {

/// How a model's matrices are stored, as far as that is known without reading them.
struct StoredFormats {
  /// From a config. Every layer's matrices are taken to be quantized alike.
  std::optional<QuantizationConfig> quantization;
  /// Optional: a GGUF file's tensors, each with its own type. The model's spec must then come from
  /// `as_stored`.
  const Tensors* tensors = nullptr;
};

/// Only for a back end that reads no weights.
ModelWeights outline_weights(Backend& backend, const ModelSpec& model, const StoredFormats& formats,
                             DType dtype);

}  // namespace tercel
