#include "checkpoint/quantize.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/check.h"
#include "core/float16.h"
#include "core/host.h"

namespace tercel {
namespace {

constexpr float kTopCode = 15;

/// The nearest code. Adding and taking away 2^23 rounds to a whole number, in a way that vectorizes.
float to_code(float value) { return (std::clamp(value, 0.0F, kTopCode) + 0x1p23F) - 0x1p23F; }

struct Grid {
  explicit Grid(std::span<const float> weights) {
    constexpr float kSmallestScale = 0x1p-24F;
    float least = 0;
    float most = 0;
    bool finite = true;
    for (const float weight : weights) {
      least = std::min(least, weight);
      most = std::max(most, weight);
      finite &= std::isfinite(weight);
    }
    scale = static_cast<float>(Float16(std::max((most - least) / kTopCode, kSmallestScale)));
    require<CheckpointError>(finite && std::isfinite(scale),
                             "cannot quantize weights that are NaN, infinite or huge");
    zero = to_code(-least / scale);
  }

  float scale;
  float zero;
};

}  // namespace

Int4Matrix quantize(const DenseMatrix& matrix, int64_t group_size) {
  constexpr int kPerWord = Int4Matrix::kCodesPerWord;
  Int4Matrix result{matrix.outputs, matrix.inputs, group_size};
  const auto codes = allocate_shared<uint32_t>(result.words() * matrix.outputs);
  result.codes = codes;
  result.scales.resize(result.groups() * matrix.outputs);
  result.zeros.resize(result.scales.size());

  std::vector<float> row(result.words() * kPerWord);
  for (int64_t n = 0; n < matrix.outputs; ++n) {
    widen(matrix.values.get(), matrix.dtype, n * matrix.inputs, matrix.inputs, row.data());
    for (int64_t g = 0; g < result.groups(); ++g) {
      const auto group =
          std::span(row).subspan(g * group_size, std::min(group_size, matrix.inputs - g * group_size));
      const Grid grid(group);
      result.scales[g * matrix.outputs + n] = grid.scale;
      result.zeros[g * matrix.outputs + n] = static_cast<uint8_t>(grid.zero);
      for (float& weight : group) weight = to_code(weight / grid.scale + grid.zero);
    }
    for (int64_t w = 0; w < result.words(); ++w) {
      uint32_t word = 0;
      for (int i = 0; i < kPerWord; ++i) word |= static_cast<uint32_t>(row[w * kPerWord + i]) << 4 * i;
      codes.get()[w * matrix.outputs + n] = word;
    }
  }
  return result;
}

}  // namespace tercel
