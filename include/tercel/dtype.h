#pragma once

#include <cstdint>
#include <string_view>

namespace tercel {

/// How real numbers are stored. Whatever the storage, sums are kept in fp32 or better.
enum class DType : uint8_t {
  float32,
  float16,
  bfloat16,
  float8  ///< E4M3, and only for a KV cache: see `Heads::scale`
};

constexpr int64_t size_of(DType dtype) {
  return dtype == DType::float32 ? 4 : dtype == DType::float8 ? 1 : 2;
}

std::string_view name_of(DType dtype);

/// The inverse of `name_of` for all but `float8`. It also knows "fp32", "fp16", "half" and "bf16".
DType parse_dtype(std::string_view name);

}  // namespace tercel
