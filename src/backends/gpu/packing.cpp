#include "backends/gpu/packing.h"

#include <algorithm>
#include <cmath>

#include "backends/gpu/launchers.h"
#include "backends/gpu/runtime.h"
#include "core/check.h"

namespace tercel::gpu {
namespace {

PackedWeight layout_of(Format format, DType dtype, int64_t outputs, int64_t inputs, int64_t groups = 1,
                       bool has_zeros = false) {
  constexpr int64_t kLongestSide = 1 << 24;
  require(dtype != DType::float32, "a GPU computes in float16 or bfloat16, not float32");
  require(std::max(outputs, inputs) <= kLongestSide,
          "pack: the matrix is {} by {}, and the limit is 2^24 a side", outputs, inputs);
  return PackedWeight::layout(format, dtype, static_cast<int32_t>(outputs), static_cast<int32_t>(inputs),
                              static_cast<int32_t>(groups), has_zeros);
}

/// Expanding by FMA multiplies the scales by 2^24 in float16 and by 2^133 in bfloat16, and a unit keeps them
/// finite. It makes small float16 weights subnormal. Up to a unit of 2^7, that costs each weight less than
/// 2^-18.
void choose_expansion(const Int4Matrix& matrix, PackedWeight& weight) {
  float largest = 0;
  for (const float scale : matrix.scales) largest = std::max(largest, std::abs(scale));
  const bool is_float16 = weight.dtype == DType::float16;
  if (weight.groups > 1 || largest >= (is_float16 ? 0.49F : 0x1p16F)) return;
  weight.expands_by_fma = true;
  weight.unit = is_float16 ? 1 : 0x1p24F;
  while (is_float16 && largest * 0x1p24F > 65504 * weight.unit) weight.unit *= 2;
}

template <class T>
Buffer copy_to_device(Stream& stream, const T* values, size_t count) {
  Buffer buffer = allocate_device(count * sizeof(T));
  stream.copy(buffer.data(), values, buffer.size());
  return buffer;
}

}  // namespace

DeviceWeight::DeviceWeight(int64_t outputs, int64_t inputs, const PackedWeight& layout)
    : Weight(outputs, inputs), memory(allocate_device(layout.bytes())), packed(layout) {
  packed.data = memory.data();
}

std::unique_ptr<DeviceWeight> upload(Stream& stream, const DenseMatrix& matrix, DType dtype) {
  const int64_t inputs = matrix.inputs;
  auto weight = std::make_unique<DeviceWeight>(matrix.outputs, inputs,
                                               layout_of(Format::dense, dtype, matrix.outputs, inputs));
  const int64_t stride = weight->packed.padded_inputs();

  // The device converts and pads, a slab at a time so that no matrix is ever there twice.
  constexpr int64_t kSlabBytes = 32 << 20;
  const int64_t row_bytes = inputs * size_of(matrix.dtype);
  const int64_t slab_rows = std::min(ceil_div(kSlabBytes, row_bytes), matrix.outputs);
  const Buffer slab = allocate_device(slab_rows * row_bytes);
  for (int64_t first = 0; first < matrix.outputs; first += slab_rows) {
    const int64_t rows = std::min(slab_rows, matrix.outputs - first);
    stream.copy(slab.data(), matrix.values.get() + first * row_bytes, rows * row_bytes);
    launch_normalize(&stream,
                     {{.input = {slab.data(), matrix.dtype, rows, inputs, inputs},
                       .output = {weight->packed.data + first * stride * 2, dtype, rows, inputs, stride}}});
  }
  stream.synchronize();
  return weight;
}

std::unique_ptr<DeviceWeight> upload(Stream& stream, const Int4Matrix& matrix, DType dtype, Family family) {
  constexpr int64_t kDepth = depth_of(Format::int4);
  const PackedWeight layout =
      layout_of(Format::int4, dtype, matrix.outputs, matrix.inputs,
                matrix.groups() == 1 ? 1 : ceil_div(kDepth, matrix.group_size),
                std::ranges::any_of(matrix.zeros, [](uint8_t zero) { return zero != 8; }));
  auto weight = std::make_unique<DeviceWeight>(matrix.outputs, matrix.inputs, layout);
  if (family == Family::nvidia) choose_expansion(matrix, weight->packed);

  if (!matrix.order.empty()) {
    weight->order = copy_to_device(stream, matrix.order.data(), matrix.order.size());
    weight->packed.order = weight->order.data<int32_t>();
  }

  const Buffer codes = copy_to_device(stream, matrix.codes.get(), matrix.words() * matrix.outputs);
  const Buffer scales = copy_to_device(stream, matrix.scales.data(), matrix.scales.size());
  const Buffer zeros = copy_to_device(stream, matrix.zeros.data(), matrix.zeros.size());
  launch_pack(&stream, {codes.data<uint32_t>(), scales.data<float>(), zeros.data<uint8_t>(), matrix.outputs,
                        matrix.inputs, matrix.group_size, weight->packed});
  stream.synchronize();
  return weight;
}

}  // namespace tercel::gpu
