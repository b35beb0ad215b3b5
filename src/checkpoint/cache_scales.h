// The scales for an FP8 KV cache that quantizers calibrate.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/tensors.h"

namespace tercel {

/// These functions take the name of an attention module's output projection.
struct CacheScales {
  /// Any that is not stored is 1. Of scales for each head, the largest serves them all.
  static CacheScales read(const Tensors& tensors, const std::string& projection);
  /// The tensors that hold them, and those that only attention in FP8 would use.
  static std::vector<std::string> tensors_beside(const Tensors& tensors, const std::string& projection);

  float keys = 1;
  float values = 1;
};

}  // namespace tercel
