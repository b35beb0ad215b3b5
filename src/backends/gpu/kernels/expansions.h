// How a pair of codes becomes a pair of 16-bit weights. Every expansion gives (code - zero) * scale rounded
// once, with the scale already rounded to 16 bits. Each has
//   kSpan       the steps of 16 inputs that are sure to share a scale,
//   kZeros      whether its records hold zeros, and kUsualZero for those that do not, and
//   expand(word, pair, scale, zero)   for pair p of a word, whose codes are p and 16 / bits + p.
#pragma once

#include <type_traits>

#include "backends/gpu/kernels/collectives.h"

namespace tercel::gpu {

enum class Zeros : uint8_t { never, perhaps, always };

constexpr uint32_t kBothHalves = 0x00010001;

/// The least number of each type whose steps are 1, and 8 in that type.
template <class T>
constexpr uint32_t kIntegerBase = std::is_same_v<T, Float16> ? 0x6400 : 0x4300;
template <class T>
constexpr uint32_t kEight = std::is_same_v<T, Float16> ? 0x4800 : 0x4100;

/// Set into the lowest bits of 128 in bfloat16, or of 1024 in float16, a nibble adds itself. So does the next
/// nibble up in float16's 64, which saves every other pair a shift.
template <class T, int kSteps, Zeros kHeld>
struct OffsetInt4 {
  static constexpr int kSpan = kSteps;
  static constexpr Zeros kZeros = kHeld;
  static constexpr uint32_t kUsualZero = kEight<T>;

  TERCEL_DEVICE static uint32_t expand(uint32_t word, int pair, uint32_t scale, uint32_t zero) {
    const int place = std::is_same_v<T, Float16> ? pair % 2 * 4 : 0;
    const uint32_t base = (place == 0 ? kIntegerBase<T> : 0x5400) * kBothHalves;
    const uint32_t codes = mask_and_set(word >> (4 * pair - place), 0xf * kBothHalves << place, base);
    return multiply_pairs<T>(subtract_pairs<T>(codes, add_pairs<T>(base, zero)), scale);
  }
};

/// The lowest bit of the nibbles of a lane's row, in `SubnormalInt4`. Leaving every other nibble where it is
/// saves a shift, but bfloat16 has no room there for a code plus an offset.
constexpr int subnormal_place(int slot, DType dtype, bool has_zeros) {
  return dtype == DType::bfloat16 && has_zeros ? 0 : 4 * slot;
}

/// On NVIDIA, 16-bit arithmetic competes with the tensor cores, so a pair of codes expands in a single FMA
/// where it can. A nibble by itself is a subnormal number. Its zero is a power of two, so zero * scale is
/// exact, and code * scale - zero * scale is rounded only once.
template <class T, Zeros kHeld>
struct SubnormalInt4 {
  static constexpr int kSpan = depth_of(Format::nibbles) / kTile;
  static constexpr Zeros kZeros = kHeld;
  static constexpr uint32_t kUsualZero = kEight<T>;

  TERCEL_DEVICE static uint32_t expand(uint32_t word, int pair, uint32_t scale, uint32_t zero) {
    constexpr bool kHasZeros = kZeros == Zeros::always;
    const int place = subnormal_place(Lanes::row_slot(2 * pair), dtype_of<T>(), kHasZeros);
    // Adding 16 - zero, as integers, makes 16 the zero of every group.
    const uint32_t shift =
        kHasZeros ? subtract_pairs<T>((kIntegerBase<T> + 16) * kBothHalves, zero) & 0x1f * kBothHalves : 0;
    const uint32_t codes = (word >> (4 * pair - place) & 0xf * kBothHalves << place) + (shift << place);
    const uint32_t minus_zero = (0x8000 | (kHasZeros ? 16 : 8) << place) * kBothHalves;
    return multiply_add_pairs<T>(codes, scale, multiply_pairs<T>(minus_zero, scale));
  }
};

/// A byte by itself counts the type's smallest steps, even in bfloat16, where the upper half are normal
/// numbers. Its zeros are stored as such bytes too.
template <class T>
struct SubnormalInt8 {
  static constexpr int kSpan = 2;
  static constexpr Zeros kZeros = Zeros::perhaps;
  static constexpr uint32_t kUsualZero = 128;

  TERCEL_DEVICE static uint32_t expand(uint32_t word, int pair, uint32_t scale, uint32_t zero) {
    return multiply_pairs<T>(subtract_pairs<T>(word >> 8 * pair & 0xff * kBothHalves, zero), scale);
  }
};

/// FP8 and FP4. A code's fields move to the same fields of the wider type, which has another bias.
template <class T, int kBits>
struct SmallFloat {
  static constexpr int kSpan = kBits == 4 ? 1 : 2;
  static constexpr Zeros kZeros = Zeros::never;
  static constexpr uint32_t kUsualZero = 0;

  TERCEL_DEVICE static uint32_t expand(uint32_t word, int pair, uint32_t scale, uint32_t /*zero*/) {
    constexpr int kWiderExponent = (std::is_same_v<T, Float16> ? 5 : 8) - kBits / 2;
    if constexpr (kBits == 8) {
      constexpr uint32_t kFields = (0x8000 | 0x7f00 >> kWiderExponent) * kBothHalves;
      return multiply_pairs<T>(extend_bytes(word, pair) << (8 - kWiderExponent) & kFields, scale);
    }
    constexpr uint32_t kSigns = 0x8000 * kBothHalves;
    constexpr uint32_t kMagnitudes = ((1U << (kBits - 1)) - 1) * kBothHalves << (16 - kBits);
    const uint32_t top = word << (16 - kBits - pair * kBits);
    return multiply_pairs<T>(mask_and_set(top >> kWiderExponent, kMagnitudes >> kWiderExponent, top & kSigns),
                             scale);
  }
};

}  // namespace tercel::gpu
