// The scales for an FP8 KV cache that quantizers calibrate.
#pragma once

#include <string>

#include "checkpoint/tensors.h"

namespace tercel {

struct CacheScales {
  /// Those of an attention module, such as "model.layers.0.self_attn". Any that is not stored is 1.
  static CacheScales read(const Tensors& tensors, const std::string& module);
  /// Whether a tensor holds one, or a scale that only attention in FP8 would use.
  static bool is_among(std::string_view name);

  float keys = 1;
  float values = 1;
};

}  // namespace tercel
