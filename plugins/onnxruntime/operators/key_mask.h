#pragma once

#include "operator.h"

namespace tercel::onnx {

/// Applies a `mask_index` or a `key_padding_mask` from the host's memory, and a bias. Either may be missing.
/// A masked key is not removed: `filter` is added to its score.
void add_masks(Call& call, Attention& op, const Tensor& mask, float filter, const Tensor& bias);

}  // namespace tercel::onnx
