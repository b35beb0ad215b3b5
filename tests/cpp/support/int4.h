// Int4 matrices for tests.
#pragma once

#include <cmath>
#include <functional>
#include <random>

#include "core/host.h"

namespace tercel::testing {

/// `code(input, output)` gives the codes. Every scale is 1, and every zero is 8.
inline Int4Matrix int4_matrix(int64_t outputs, int64_t inputs, int64_t group_size,
                              const std::function<uint32_t(int64_t, int64_t)>& code) {
  Int4Matrix matrix{outputs, inputs, group_size};
  const auto codes = allocate_shared<uint32_t>(matrix.words() * outputs);
  for (int64_t k = 0; k < inputs; ++k) {
    for (int64_t n = 0; n < outputs; ++n) codes.get()[k / 8 * outputs + n] |= code(k, n) << k % 8 * 4;
  }
  matrix.codes = codes;
  matrix.scales.assign(matrix.groups() * outputs, 1);
  matrix.zeros.assign(matrix.groups() * outputs, 8);
  return matrix;
}

inline Int4Matrix all_ones(int64_t outputs, int64_t inputs, int64_t group_size) {
  return int4_matrix(outputs, inputs, group_size, [](int64_t, int64_t) { return 9; });
}

/// Its scales are exact in every type, as a checkpoint's are in its own.
inline Int4Matrix random_int4(int64_t outputs, int64_t inputs, int64_t group_size, bool symmetric) {
  std::mt19937 random(outputs + inputs);
  Int4Matrix matrix =
      int4_matrix(outputs, inputs, group_size, [&](int64_t, int64_t) { return random() % 16; });
  const int exponent = -std::ilogb(std::sqrt(inputs)) - 10;
  for (float& scale : matrix.scales) scale = std::ldexp(static_cast<float>(64 + random() % 64), exponent);
  for (uint8_t& zero : matrix.zeros) zero = symmetric ? 8 : random() % 16;
  return matrix;
}

}  // namespace tercel::testing
