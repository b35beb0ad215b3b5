// HIP's runtime mirrors CUDA's, so one source serves both for streams and memory.
#pragma once

#if defined(__HIP_PLATFORM_AMD__)
#include <hip/hip_runtime_api.h>
#define TERCEL_API(name) hip##name
#else
#include <cuda_runtime_api.h>
#define TERCEL_API(name) cuda##name
#endif

#include "backends/gpu/runtime.h"

namespace tercel::gpu {

/// Throws `OutOfMemory` or `DeviceError`, unless the call succeeded.
void check(TERCEL_API(Error_t) status, const char* doing);

TERCEL_API(Stream_t) handle_of(Stream* stream);

}  // namespace tercel::gpu
