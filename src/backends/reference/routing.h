#pragma once

#include <vector>

#include "core/experts.h"

namespace tercel::reference {

struct Choice {
  int32_t expert;
  double weight;
};

/// A token's experts, from the best to the worst.
std::vector<Choice> route(const Experts& op, const std::vector<double>& logits);

}  // namespace tercel::reference
