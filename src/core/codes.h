// What the codes of a `QuantizedMatrix` stand for.
#pragma once

#include <array>
#include <string_view>

#include "tercel/weights.h"

namespace tercel {

constexpr std::string_view name_of(CodeType code_type) {
  constexpr std::array<std::string_view, 4> kNames{"int4", "int8", "fp8", "fp4"};
  return kNames[static_cast<size_t>(code_type)];
}

/// The zero of a symmetric matrix of integers.
constexpr uint8_t middle_of(CodeType code_type) {
  return static_cast<uint8_t>(1 << (code_bits(code_type) - 1));
}

constexpr bool is_fp8_nan(uint32_t code) { return (code & 0x7f) == 0x7f; }

/// A code's value, before any zero is taken from it.
float decode(CodeType code_type, uint32_t code);

/// Whether the matrix may have an `InputRounding`.
inline bool takes_fp8_inputs(const QuantizedMatrix& matrix) {
  return (matrix.code_type == CodeType::fp8 || matrix.code_type == CodeType::int4) &&
         (matrix.groups() == 1 || matrix.group_size % InputRounding::kGroup == 0);
}

/// The code of an input, counted as the matrix stores them, of an output.
inline uint32_t code_at(const QuantizedMatrix& matrix, int64_t input, int64_t output) {
  const int bits = code_bits(matrix.code_type);
  return matrix.codes.get()[input * bits / 32 * matrix.outputs + output] >> input * bits % 32 &
         ((1U << bits) - 1);
}

/// Calls `f(column, weight)` for each weight of an output.
template <class F>
void for_each_weight(const QuantizedMatrix& matrix, int64_t output, const F& f) {
  for (int64_t k = 0; k < matrix.inputs; ++k) {
    const int64_t entry = k / matrix.group_size * matrix.outputs + output;
    const double zero = matrix.zeros.empty() ? 0 : matrix.zeros[entry];
    f(matrix.order.empty() ? k : matrix.order[k],
      (decode(matrix.code_type, code_at(matrix, k, output)) - zero) * matrix.scales[entry]);
  }
}

}  // namespace tercel
