// Matrices of GGUF's blocks for tests.
#pragma once

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "core/blocks.h"
#include "core/float16.h"
#include "core/host.h"

namespace tercel::testing {

inline std::vector<BlockType> block_types() {
  std::vector<BlockType> types;
  types.reserve(kBlockFormats.size());
  for (const NamedBlockFormat& each : kBlockFormats) types.push_back(*block_type_named(each.name));
  return types;
}

/// Every byte is random, or is `fill`, but for the scales and offsets. Those are powers of two of either
/// sign, which keep a product's outputs near 1.
inline BlockMatrix random_blocks(BlockType type, int64_t outputs, int64_t inputs,
                                 std::optional<std::byte> fill = {}) {
  const BlockFormat format = format_of(type);
  const int64_t size = outputs * row_bytes(type, inputs);
  const auto bytes = allocate_shared<std::byte>(size);
  std::mt19937 random(outputs + inputs);
  for (int64_t i = 0; i < size; ++i) bytes.get()[i] = fill.value_or(static_cast<std::byte>(random()));

  const int scale_place = type == BlockType::q2_k                              ? 80
                          : type == BlockType::q3_k || type == BlockType::q6_k ? format.bytes - 2
                                                                               : 0;
  const int offset_exponent = -std::ilogb(std::sqrt(inputs)) - format.multiplier_bits - 1;
  const int exponent = offset_exponent - std::ilogb(middle_of(format.bits, format.table));
  for (std::byte* block = bytes.get(); block < bytes.get() + size; block += format.bytes) {
    const auto put = [&](int place, int power) {
      const Float16 value(
          std::ldexp(random() % 2 == 0 ? 1.0F : -1.0F, power + static_cast<int>(random() % 2)));
      std::memcpy(block + place, &value, sizeof value);
    };
    if (format.scale_is_exponent()) {
      block[0] = static_cast<std::byte>(128 + exponent + random() % 2);
    } else {
      put(scale_place, exponent);
    }
    if (format.has_offset) put(scale_place + 2, offset_exponent);
  }
  return {outputs, inputs, type, bytes};
}

}  // namespace tercel::testing
