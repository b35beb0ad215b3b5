// What the host side needs of a GPU's runtime. Each target in arch/ implements it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backends/gpu/device.h"
#include "tercel/backend.h"

namespace tercel::gpu {

/// Throws `DeviceError`, saying why, if there is no device that the kernels can run on.
Device open_device();

void load_device_kernels();
size_t free_device_memory();
Buffer allocate_device(size_t bytes);
Buffer allocate_pinned(size_t bytes);
std::unique_ptr<Stream> create_device_stream();
std::unique_ptr<Stream> borrow_device_stream(void* handle);

struct Grid {
  Stream* stream = nullptr;
  int64_t blocks = 0;
  int64_t shared_bytes = 0;
  int32_t threads = 0;  ///< if fewer than the kernel's most
  int32_t cluster = 1;  ///< neighbouring blocks that run at once, and can read each other's shared memory
};

}  // namespace tercel::gpu
