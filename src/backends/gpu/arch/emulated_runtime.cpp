// The emulator's memory is the heap's, where AddressSanitizer guards every buffer.
#include <cstring>
#include <new>

#include "backends/gpu/arch/lane_maps.h"
#include "backends/gpu/runtime.h"
#include "backends/host_backend.h"

namespace tercel::gpu {

Device open_device() {
  constexpr int kMultiprocessors = 10;  // few, so that small tests fill it, and enough that they split
  return {.backend = TERCEL_EMULATED_NAME,
          .name = "the lane emulator",
          .multiprocessors = kMultiprocessors,
          .family = TERCEL_LANES::kFamily};
}

void load_device_kernels() {}
size_t free_device_memory() { return size_t{256} << 20; }

Buffer allocate_device(size_t bytes) {
  static constexpr std::align_val_t kAlignment{256};
  void* data = std::memset(operator new(bytes, kAlignment), 0, bytes);
  return {data, bytes, [](void* memory, size_t) { operator delete(memory, kAlignment); }};
}

Buffer allocate_pinned(size_t bytes) { return allocate_device(bytes); }

std::unique_ptr<Stream> create_device_stream() { return create_host_stream(); }
std::unique_ptr<Stream> borrow_device_stream(void* /*handle*/) { return create_host_stream(); }

}  // namespace tercel::gpu
