#include "backends/gpu/hopper/tensor_map.h"

#include <cuda_runtime_api.h>
#include <fmt/ranges.h>

#include <array>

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

struct Axis {
  int64_t size;
  int64_t stride;
  int box;
};

/// A row of a box takes 64 or 128 bytes.
CUtensorMap describe(void* origin, DType dtype, int64_t width, std::initializer_list<Axis> axes,
                     cuuint32_t box_width = kPanelWidth) {
  static const auto encode = find_encoder();
  constexpr int kMostAxes = 5;
  std::array<cuuint64_t, kMostAxes> sizes{static_cast<cuuint64_t>(width)};
  std::array<cuuint64_t, kMostAxes> strides{};
  std::array<cuuint32_t, kMostAxes> box{box_width};
  const std::array<cuuint32_t, kMostAxes> steps{1, 1, 1, 1, 1};
  cuuint32_t rank = 1;
  for (const Axis& axis : axes) {
    strides[rank - 1] = size_of(dtype) * axis.stride;
    sizes[rank] = axis.size;
    box[rank++] = axis.box;
  }
  const auto type = dtype == DType::float32   ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                    : dtype == DType::float16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                              : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  const auto swizzle =
      box_width * size_of(dtype) == kPanelBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map;
  const CUresult result = encode(&map, type, rank, origin, sizes.data(), strides.data(), box.data(),
                                 steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require<DeviceError>(result == CUDA_SUCCESS, "CUDA cannot describe a tensor whose strides are {} bytes",
                       fmt::join(strides.begin(), strides.begin() + rank - 1, ", "));
  return map;
}

}  // namespace

HeadsMap::HeadsMap(const Heads& heads, int head_size, int box_heads, int box_tokens, void* anchor)
    : head_size(head_size), box_tokens(box_tokens) {
  constexpr int64_t kAny = int64_t{1} << 31;
  // One box early, so that no coordinate is ever negative.
  const uintptr_t origin = reinterpret_cast<uintptr_t>(heads.data) - 2 * (box_tokens * heads.token);
  const std::initializer_list<Axis> axes{{kAny, heads.head, box_heads},
                                         {box_tokens, heads.token, box_tokens},
                                         {kAny, heads.token, 1},
                                         {kAny, heads.outer, 1}};
  map = describe(reinterpret_cast<void*>(origin), heads.dtype, head_size, axes);
  blank = describe(anchor, heads.dtype, head_size, axes);
}

RowsMap::RowsMap(const Matrix& matrix, int box_rows)
    : map(describe(matrix.data, matrix.dtype, matrix.columns, {{matrix.rows, matrix.stride, box_rows}})) {}

PatchMap::PatchMap(const Matrix& matrix)
    : map(describe(matrix.data, matrix.dtype, matrix.columns, {{matrix.rows, matrix.stride, kRows}},
                   kColumns)),
      matrix(matrix),
      ragged_column(
          matrix.columns % kVector == 0 ? -1 : static_cast<int32_t>(matrix.columns / kColumns * kColumns)) {}

}  // namespace tercel::gpu::hopper
