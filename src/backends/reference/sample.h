#pragma once

#include <span>

#include "tercel/ops.h"

namespace tercel::reference {

Sampled sample_row(std::span<const float> logits, const SampleRow& row);

}  // namespace tercel::reference
