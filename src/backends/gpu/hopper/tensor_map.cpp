#include "backends/gpu/hopper/tensor_map.h"

#include <cuda_runtime_api.h>

#include "backends/gpu/layouts.h"
#include "core/check.h"

namespace tercel::gpu::hopper {
namespace {

/// Found through the runtime, so that the module loads on a machine with no driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  require<DeviceError>(function != nullptr, "the NVIDIA driver is too old to make tensor maps");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

HeadsMap::HeadsMap(const Heads& heads, int head_size, int box_heads, int box_tokens)
    : box_tokens(box_tokens) {
  static const auto encode = find_encoder();
  constexpr cuuint64_t kAny = cuuint64_t{1} << 31;
  const auto bytes = [](int64_t elements) { return static_cast<cuuint64_t>(2 * elements); };
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(head_size), kAny, static_cast<cuuint64_t>(box_tokens),
                              kAny, kAny};
  const cuuint64_t strides[] = {bytes(heads.head), bytes(heads.token), bytes(heads.token),
                                bytes(heads.outer)};
  const cuuint32_t box[] = {kPanelWidth, static_cast<cuuint32_t>(box_heads),
                            static_cast<cuuint32_t>(box_tokens), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  // One box early, so that no coordinate is ever negative.
  void* origin =
      reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(heads.data) - bytes(box_tokens * heads.token));
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, origin, sizes, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require<DeviceError>(result == CUDA_SUCCESS, "CUDA cannot describe a tensor with strides {}, {} and {}",
                       heads.outer, heads.token, heads.head);
}

}  // namespace tercel::gpu::hopper
