#include "core/codes.h"

#include <cmath>

namespace tercel {

float decode(CodeType code_type, uint32_t code) {
  if (is_integer(code_type)) return static_cast<float>(code);
  if (code_type == CodeType::fp8 && is_fp8_nan(code)) return NAN;
  const auto [mantissa_bits, bias] = code_type == CodeType::fp8 ? std::pair(3, 7) : std::pair(1, 1);
  const uint32_t sign = middle_of(code_type);
  const auto exponent = static_cast<int>((code & ~sign) >> mantissa_bits);
  const uint32_t mantissa = (code & ((1U << mantissa_bits) - 1)) + (exponent > 0 ? 1U << mantissa_bits : 0);
  const float magnitude =
      std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
  return (code & sign) != 0 ? -magnitude : magnitude;
}

}  // namespace tercel
