#pragma once

#include <memory>

#include "backends/gpu/layouts.h"
#include "tercel/backend.h"

namespace tercel::gpu {

struct DeviceWeight final : Weight {
  DeviceWeight(int64_t outputs, int64_t inputs, const PackedWeight& layout);

  Buffer memory;
  Buffer order;
  PackedWeight packed;
};

/// These return once the weight is ready.
std::unique_ptr<DeviceWeight> upload(Stream& stream, const DenseMatrix& matrix, DType dtype);
std::unique_ptr<DeviceWeight> upload(Stream& stream, const QuantizedMatrix& matrix, DType dtype,
                                     Family family);
std::unique_ptr<DeviceWeight> upload(Stream& stream, const BlockMatrix& matrix, DType dtype, Family family);

}  // namespace tercel::gpu
