#pragma once

#include <vector>

#include "arguments.h"
#include "tercel/attention.h"

namespace tercel::python {

/// The ops for one call of attention, from arguments with flash-attn's names and shapes.
struct AttentionCall {
  explicit AttentionCall(const Arguments& arguments);

  std::vector<RotaryAppend> appends;
  Attention attention;
};

}  // namespace tercel::python
