#pragma once

#include <memory>

#include "tercel/backend.h"

namespace tercel::reference {

/// The oracle: every op as plain loops in fp64, sharing no code with the kernels that it checks.
std::shared_ptr<Backend> create_backend();

}  // namespace tercel::reference
