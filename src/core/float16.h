// The 16-bit and 8-bit floats on the host. Narrowing rounds to nearest, ties to even.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "tercel/dtype.h"

namespace tercel {

struct Float16 {
  uint16_t bits;

  Float16() = default;

  explicit Float16(float value) {
    const auto word = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7fffffff;
    uint32_t narrow = 0;
    if (magnitude >= 0x47800000) {  // 2^16 and up
      narrow = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (magnitude < 0x38800000) {  // subnormal: beside 0.5, the adder rounds to steps of 2^-24
      narrow = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ff;
    } else {
      narrow = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    bits = static_cast<uint16_t>((word >> 16 & 0x8000) | narrow);
  }

  explicit operator float() const {
    const uint32_t sign = (bits & 0x8000U) << 16;
    const uint32_t shifted = (bits & 0x7fffU) << 13;
    if (shifted >= 0x0f800000) return std::bit_cast<float>(sign | 0x7f800000 | shifted);
    return std::bit_cast<float>(sign | shifted) * 0x1p112F;  // corrects the exponent's bias
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  constexpr explicit BFloat16(float value) : bits(0) {
    const auto word = std::bit_cast<uint32_t>(value);
    const bool is_nan = (word & 0x7fffffff) > 0x7f800000;
    bits = static_cast<uint16_t>(is_nan ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16);
  }

  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

/// E4M3, which has no infinity. GPU kernels narrow with it too.
struct Float8 {
  static constexpr float kLargest = 448;

  uint8_t bits;

  Float8() = default;

  /// Anything larger becomes the largest. On a GPU, a call that was not inlined would need scratch memory.
  [[gnu::always_inline]] constexpr explicit Float8(float value) : bits(0) {
    const auto word = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7fffffff;
    uint32_t narrow = 0;
    if (magnitude >= 0x43e00000) {  // 448 and up
      narrow = magnitude > 0x7f800000 ? 0x7f : 0x7e;
    } else if (magnitude < 0x3c800000) {  // subnormal: beside 2^14, the adder rounds to steps of 2^-9
      narrow = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) & 0xf;
    } else {
      narrow = (magnitude - 0x3c000000 + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
    }
    bits = static_cast<uint8_t>((word >> 24 & 0x80) | narrow);
  }

  explicit operator float() const {
    const uint32_t shifted = (bits & 0x7fU) == 0x7f ? 0x7fc00000 : (bits & 0x7fU) << 20;
    return std::bit_cast<float>((bits & 0x80U) << 24 | shifted) * 0x1p120F;  // corrects the exponent's bias
  }
};

/// Calls `f` with a value of the type that stores `dtype`, which is not `float8`.
template <class F>
decltype(auto) with_type(DType dtype, F&& f) {
  if (dtype == DType::float16) return f(Float16{});
  if (dtype == DType::bfloat16) return f(BFloat16{});
  return f(float{});
}

/// Reads `count` elements, from element `first` on.
inline void widen(const void* data, DType dtype, int64_t first, int64_t count, float* to) {
  const auto read = [&]<class T>(T) {
    const T* from = static_cast<const T*>(data) + first;
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<float>(from[i]);
  };
  dtype == DType::float8 ? read(Float8{}) : with_type(dtype, read);
}

/// Writes `count` elements, from element `first` on.
inline void narrow(const float* from, void* data, DType dtype, int64_t first, int64_t count) {
  const auto write = [&]<class T>(T) {
    T* to = static_cast<T*>(data) + first;
    for (int64_t i = 0; i < count; ++i) to[i] = T(from[i]);
  };
  dtype == DType::float8 ? write(Float8{}) : with_type(dtype, write);
}

}  // namespace tercel
