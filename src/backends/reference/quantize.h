#pragma once

#include "tercel/ops.h"

namespace tercel::reference {

void quantize(const Quantize& op);
void dequantize(const Dequantize& op);

}  // namespace tercel::reference
