#pragma once

#include <memory>

#include "tercel/backend.h"

namespace tercel::cpu {

/// SIMD kernels on `options.threads` threads, or on every available processor if 0. Each row of each op
/// is summed in an order of its own, so its bits do not depend on the rows beside it or on the threads.
std::shared_ptr<Backend> create_backend(const BackendOptions& options);

}  // namespace tercel::cpu
