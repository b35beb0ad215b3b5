#include "backends/reference/quantize.h"

#include <algorithm>
#include <cmath>

#include "backends/reference/vectors.h"
#include "core/float16.h"

namespace tercel::reference {
namespace {

uint32_t nearest_code(double value) {
  return std::isnan(value) ? 0 : std::lrint(std::clamp(value, 0.0, 15.0));
}

}  // namespace

void quantize(const Quantize& op) {
  const auto& [data, dtype, outputs, inputs, stride] = op.weights;
  const auto& [codes, scales, zeros, size] = op.quantized;
  std::fill_n(codes, (inputs + 7) / 8 * outputs, 0);
  for (int64_t n = 0; n < outputs; ++n) {
    for (int64_t first = 0; first < inputs; first += std::min(size, inputs)) {
      const Vector group = read(data, dtype, n * stride + first, std::min(size, inputs - first));
      double low = std::min(0.0, std::ranges::min(group));
      double high = std::max(0.0, std::ranges::max(group));
      if (op.symmetric) low = -(high = std::max(high, -low));
      const bool is_finite = std::ranges::all_of(group, [](double weight) { return std::isfinite(weight); });
      const auto step = static_cast<float>(is_finite ? std::max((high - low) / 15, 0x1p-24) : NAN);

      const int64_t entry = first / size * outputs + n;
      scales[entry] = static_cast<float>(Float16(step));
      zeros[entry] = op.symmetric ? 8 : nearest_code(-low / scales[entry]);
      for (int64_t k = first; k < first + std::ssize(group); ++k)
        codes[k / 8 * outputs + n] |= nearest_code(group[k - first] / scales[entry] + zeros[entry])
                                      << k % 8 * 4;
    }
  }
}

void dequantize(const Dequantize& op) {
  const Matrix& matrix = op.weights;
  const Int4Arrays& from = op.quantized;
  for (int64_t n = 0; n < matrix.rows; ++n) {
    Vector row(matrix.columns);
    for (int64_t k = 0; k < matrix.columns; ++k) {
      const int64_t entry = k / from.group_size * matrix.rows + n;
      const double code = from.codes[k / 8 * matrix.rows + n] >> k % 8 * 4 & 15;
      row[k] = (code - from.zeros[entry]) * from.scales[entry];
    }
    write(row, matrix.data, matrix.dtype, n * matrix.stride);
  }
}

}  // namespace tercel::reference
