#pragma once

#include "backends/gpu/runtime.h"

namespace tercel::gpu {

void launch_on_hip(const void* entry, int threads, int64_t most_shared_bytes, const Grid& grid,
                   const void* params);

}  // namespace tercel::gpu
