// Two ways to add, in each 32-bit lane, the products of four codes and four signed bytes. Both count a code
// as `QuantizedPanels::kMiddle` less than it is, and both are exact, so they give the same bits. Highway
// includes this once for each instruction set.
#if defined(TERCEL_CPU_BYTE_DOTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCEL_CPU_BYTE_DOTS_INL_H
#undef TERCEL_CPU_BYTE_DOTS_INL_H
#else
#define TERCEL_CPU_BYTE_DOTS_INL_H
#endif

#include "backends/cpu/panels.h"
#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR

/// Keeps two 16-bit sums in a lane. They wrap round on the way, but those of a slice end within 32 * 8 * 127.
struct PairDots {
  static constexpr hn::Repartition<int16_t, Floats> kShorts{};

  /// From the sums of the bytes that will be first or second of their four, and of the others.
  static int32_t start(int32_t low, int32_t high) {
    const auto half = [](int32_t sum) {
      return uint32_t{static_cast<uint16_t>(-QuantizedPanels::kMiddle * sum)};
    };
    return static_cast<int32_t>(half(low) | half(high) << 16);
  }

  static HWY_INLINE IntVec add(IntVec sums, IntVec codes, IntVec bytes) {
#if HWY_TARGET <= HWY_AVX2
    // Given intrinsics, GCC regroups the additions, and then runs out of registers.
    IntVec products;
    asm("vpmaddubsw %3, %2, %1\nvpaddw %1, %0, %0"
        : "+v"(sums.raw), "=&v"(products.raw)
        : "v"(codes.raw), "v"(bytes.raw));
    return sums;
#else
    const auto left = hn::BitCast(kShorts, codes);
    const auto right = hn::BitCast(kShorts, bytes);
    const auto products =
        hn::Add(hn::Mul(hn::And(left, hn::Set(kShorts, 0xff)), hn::ShiftRight<8>(hn::ShiftLeft<8>(right))),
                hn::Mul(hn::ShiftRight<8>(left), hn::ShiftRight<8>(right)));
    return hn::BitCast(kInts, hn::Add(hn::BitCast(kShorts, sums), products));
#endif
  }

  static HWY_INLINE IntVec total(IntVec sums) {
#if HWY_TARGET < HWY_AVX2
    return {_mm512_madd_epi16(sums.raw, hn::Set(kShorts, 1).raw)};
#elif HWY_TARGET == HWY_AVX2
    return {_mm256_madd_epi16(sums.raw, hn::Set(kShorts, 1).raw)};
#else
    return hn::Add(hn::ShiftRight<16>(hn::ShiftLeft<16>(sums)), hn::ShiftRight<16>(sums));
#endif
  }
};

#endif

#if HWY_TARGET <= HWY_AVX2 || (HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128)

/// Needs `Instructions::has_dot`. An intrinsic would need all of its callers compiled once more.
struct QuadDots {
  static int32_t start(int32_t low, int32_t high) { return -QuantizedPanels::kMiddle * (low + high); }

  static HWY_INLINE IntVec add(IntVec sums, IntVec codes, IntVec bytes) {
#if HWY_TARGET < HWY_AVX2
    asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(codes.raw), "v"(bytes.raw));
#elif HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(codes.raw), "x"(bytes.raw));
#else
#ifndef __ARM_FEATURE_DOTPROD
    asm volatile(".arch armv8.2-a+dotprod");
#endif
    asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums.raw) : "w"(codes.raw), "w"(bytes.raw));
#endif
    return sums;
  }

  static HWY_INLINE IntVec total(IntVec sums) { return sums; }
};

#elif HWY_TARGET != HWY_SCALAR
using QuadDots = PairDots;
#endif

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
