// Quantized matrices for tests.
#pragma once

#include <cmath>
#include <functional>
#include <random>

#include "core/codes.h"
#include "core/host.h"

namespace tercel::testing {

/// `code(input, output)` gives the codes. Every scale is 1, and every zero is the middle code.
inline QuantizedMatrix quantized_matrix(CodeType type, int64_t outputs, int64_t inputs, int64_t group_size,
                                        const std::function<uint32_t(int64_t, int64_t)>& code) {
  QuantizedMatrix matrix{.outputs = outputs, .inputs = inputs, .group_size = group_size, .code_type = type};
  const auto codes = allocate_shared<uint32_t>(matrix.words() * outputs);
  const int bits = code_bits(type);
  for (int64_t k = 0; k < inputs; ++k) {
    for (int64_t n = 0; n < outputs; ++n)
      codes.get()[k * bits / 32 * outputs + n] |= code(k, n) << k * bits % 32;
  }
  matrix.codes = codes;
  matrix.scales.assign(matrix.groups() * outputs, 1);
  if (is_integer(type)) matrix.zeros.assign(matrix.groups() * outputs, middle_of(type));
  return matrix;
}

inline Int4Matrix int4_matrix(int64_t outputs, int64_t inputs, int64_t group_size,
                              const std::function<uint32_t(int64_t, int64_t)>& code) {
  return quantized_matrix(CodeType::int4, outputs, inputs, group_size, code);
}

inline Int4Matrix all_ones(int64_t outputs, int64_t inputs, int64_t group_size) {
  return int4_matrix(outputs, inputs, group_size, [](int64_t, int64_t) { return 9; });
}

/// Its scales are exact in every type, as a checkpoint's are in its own.
inline QuantizedMatrix random_codes(CodeType type, int64_t outputs, int64_t inputs, int64_t group_size,
                                    bool symmetric) {
  std::mt19937 random(outputs + inputs);
  const uint32_t count = 1U << code_bits(type);
  QuantizedMatrix matrix = quantized_matrix(type, outputs, inputs, group_size, [&](int64_t, int64_t) {
    const uint32_t code = random() % count;
    return type == CodeType::fp8 && is_fp8_nan(code) ? 0 : code;
  });
  const int exponent = -std::ilogb(std::sqrt(inputs)) - 6 - code_bits(type);
  for (float& scale : matrix.scales) scale = std::ldexp(static_cast<float>(64 + random() % 64), exponent);
  for (uint8_t& zero : matrix.zeros) zero = symmetric ? middle_of(type) : random() % count;
  return matrix;
}

inline Int4Matrix random_int4(int64_t outputs, int64_t inputs, int64_t group_size, bool symmetric) {
  return random_codes(CodeType::int4, outputs, inputs, group_size, symmetric);
}

}  // namespace tercel::testing
