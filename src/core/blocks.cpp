#include "core/blocks.h"

#include <cmath>

#include "core/float16.h"

namespace tercel {

float scale_value(const BlockFormat& format, uint16_t stored) {
  return format.scale_is_exponent() ? std::ldexp(1.0F, stored - 128)
                                    : static_cast<float>(std::bit_cast<Float16>(stored));
}

void expand_row(const BlockMatrix& matrix, int64_t output, float* weights) {
  const BlockFormat format = format_of(matrix.type);
  const std::byte* row = matrix.blocks.get() + output * row_bytes(matrix.type, matrix.inputs);
  for (int64_t k = 0; k < matrix.inputs; ++k) {
    const Block block(matrix.type, row + k / format.weights * format.bytes);
    const auto place = static_cast<int>(k % format.weights);
    double scale = scale_value(format, block.scale());
    double offset =
        format.has_offset ? scale_value(format, block.offset()) : -0.0;  // which keeps a zero's sign
    if (format.multiplier_bits > 0) {
      scale *= static_cast<int>(block.multiplier(place / format.group())) - format.multiplier_zero();
      if (format.has_offset) offset *= block.offset_multiplier(place / format.group());
    }
    const uint8_t code = block.codes(place / 4 * 4) >> place % 4 * 8 & 0xff;
    const int value = format.table == CodeTable::none ? code : look_up(format.table, code);
    weights[k] = static_cast<float>(scale * (value - format.zero()) + offset);
  }
}

}  // namespace tercel
