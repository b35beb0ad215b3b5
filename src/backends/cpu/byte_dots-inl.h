// Ways to add, in each 32-bit lane, the products of four codes and four signed bytes. The sums start so as to
// take the codes' middle from each of them. All are exact, so they give the same bits. *Wide* codes fill
// their bytes, and the others have at most 6 bits. Highway includes this once for each instruction set.
#if defined(TERCEL_CPU_BYTE_DOTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCEL_CPU_BYTE_DOTS_INL_H
#undef TERCEL_CPU_BYTE_DOTS_INL_H
#else
#define TERCEL_CPU_BYTE_DOTS_INL_H
#endif

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR

/// Keeps two 16-bit sums in a lane. They wrap round on the way, but no format's group is so long, for
/// its width of code, that they end beyond 256 * 127.
struct PairDots {
  static constexpr hn::Repartition<int16_t, Floats> kShorts{};

  /// From the sums of the bytes that will be first or second of their four, and of the others.
  static int32_t start(int32_t middle, int32_t low, int32_t high) {
    const auto half = [&](int32_t sum) { return uint32_t{static_cast<uint16_t>(-middle * sum)}; };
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

/// Two products of wide codes can overflow 16 bits. AVX2 avoids that by moving each code's sign to its byte,
/// and other targets multiply by a nibble at a time.
struct WidePairDots {
#if HWY_TARGET == HWY_AVX2
  static int32_t start(int32_t /*middle*/, int32_t /*low*/, int32_t /*high*/) { return 0; }

  static HWY_INLINE IntVec add(IntVec sums, IntVec codes, IntVec bytes) {
    const __m256i centred = _mm256_xor_si256(codes.raw, _mm256_set1_epi8(-128));
    const IntVec products{
        _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(bytes.raw, centred))};
    asm("vpaddd %1, %0, %0" : "+x"(sums.raw) : "x"(PairDots::total(products).raw));
    return sums;
  }
#else
  static int32_t start(int32_t middle, int32_t low, int32_t high) { return -middle * (low + high); }

  static HWY_INLINE IntVec add(IntVec sums, IntVec codes, IntVec bytes) {
    const auto by = [&](IntVec nibbles) HWY_ATTR {
      return PairDots::total(
          PairDots::add(hn::Zero(kInts), hn::And(nibbles, hn::Set(kInts, 0x0f0f0f0f)), bytes));
    };
    return hn::Add(sums, hn::Add(by(codes), hn::ShiftLeft<4>(by(hn::ShiftRight<4>(codes)))));
  }
#endif

  static HWY_INLINE IntVec total(IntVec sums) { return sums; }
};

#endif

#if HWY_TARGET <= HWY_AVX2 || (HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128)

/// Needs `Instructions::has_dot`. An intrinsic would need all of its callers compiled once more.
struct QuadDots {
  static int32_t start(int32_t middle, int32_t low, int32_t high) { return -middle * (low + high); }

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

#if HWY_ARCH_X86
using WideQuadDots = QuadDots;
#else
/// Arm's instruction takes both factors as signed.
struct WideQuadDots : QuadDots {
  static int32_t start(int32_t /*middle*/, int32_t /*low*/, int32_t /*high*/) { return 0; }

  static HWY_INLINE IntVec add(IntVec sums, IntVec codes, IntVec bytes) {
    return QuadDots::add(sums, hn::Xor(codes, hn::Set(kInts, ~0x7f7f7f7f)), bytes);
  }
};
#endif

#elif HWY_TARGET != HWY_SCALAR
using QuadDots = PairDots;
using WideQuadDots = WidePairDots;
#endif

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
