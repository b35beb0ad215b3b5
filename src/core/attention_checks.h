#pragma once

#include "tercel/attention.h"

namespace tercel {

/// These throw `InvalidArgument` for all that the host can see to be wrong, and say whether there is work to
/// do.
bool validate(const Attention& op);
bool validate(const RotaryAppend& op);

}  // namespace tercel
