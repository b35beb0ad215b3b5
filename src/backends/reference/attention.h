#pragma once

#include "tercel/attention.h"

namespace tercel::reference {

void attention(const Attention& op);
void rotary_append(const RotaryAppend& op);

}  // namespace tercel::reference
