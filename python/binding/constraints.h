#pragma once

#include <memory>

#include "tercel/constraint.h"

namespace tercel::python {

/// Python's handle on a constraint. The engine shares only what it points to, and so needs no GIL to drop
/// that.
struct Constraint {
  std::shared_ptr<TokenConstraint> shared;
};

}  // namespace tercel::python
