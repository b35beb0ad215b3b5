#pragma once

#include "tercel/attention.h"

namespace tercel {

/// A GPU multiplies by `Heads::scale` in 16 bits, which limits its range.
constexpr bool is_cache_scale(float scale) { return scale >= 0x1p-20F && scale <= 128; }

/// These throw `InvalidArgument` for all that the host can see to be wrong, and say whether there is work to
/// do.
bool validate(const Attention& op);
bool validate(const RotaryAppend& op);

}  // namespace tercel
