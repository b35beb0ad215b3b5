#include "checkpoint/quantize.h"

#include <algorithm>

#include "core/check.h"
#include "core/host.h"
#include "core/int4_rules.h"

namespace tercel {

Int4Matrix quantize(const DenseMatrix& matrix, int64_t group_size, bool symmetric) {
  Int4Matrix result{matrix.outputs, matrix.inputs, group_size};
  const auto codes = allocate_shared<uint32_t>(result.words() * matrix.outputs);
  result.codes = codes;
  result.scales.resize(result.groups() * matrix.outputs);
  result.zeros.resize(result.scales.size());
  const Quantize op{{const_cast<std::byte*>(matrix.values.get()), matrix.dtype, matrix.outputs, matrix.inputs,
                     matrix.inputs},
                    symmetric,
                    {codes.get(), result.scales.data(), result.zeros.data(), group_size}};
  for (int64_t entry = 0; entry < std::ssize(result.scales); ++entry) quantize_on_host(op, entry);
  require<CheckpointError>(
      std::ranges::all_of(result.scales, [](float scale) { return std::isfinite(scale); }),
      "cannot quantize weights that are NaN, infinite or huge");
  return result;
}

DenseMatrix dequantize(const Int4Matrix& matrix) {
  const auto values = allocate_shared<std::byte>(matrix.outputs * matrix.inputs * sizeof(float));
  const Dequantize op{{const_cast<uint32_t*>(matrix.codes.get()), const_cast<float*>(matrix.scales.data()),
                       const_cast<uint8_t*>(matrix.zeros.data()), matrix.group_size},
                      {values.get(), DType::float32, matrix.outputs, matrix.inputs, matrix.inputs}};
  for (int64_t entry = 0; entry < std::ssize(matrix.scales); ++entry) dequantize_on_host(op, entry);
  for (int64_t n = 0; !matrix.order.empty() && n < matrix.outputs; ++n) {
    float* row = reinterpret_cast<float*>(values.get()) + n * matrix.inputs;
    const std::vector<float> stored(row, row + matrix.inputs);
    for (int64_t k = 0; k < matrix.inputs; ++k) row[matrix.order[k]] = stored[k];
  }
  return {matrix.outputs, matrix.inputs, DType::float32, values};
}

}  // namespace tercel
