#pragma once

#include <span>

#include "core/model_ops.h"

namespace tercel::reference {

Sampled sample_row(std::span<const float> logits, const SampleRow& row);

}  // namespace tercel::reference
