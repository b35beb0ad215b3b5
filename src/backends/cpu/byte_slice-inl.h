// Rounds a product's input to 8 bits, each slice of each row with its own scale. Real activations have
// outliers, beside which the rest would round to almost nothing. So a value that is over twice any other in
// its slice is kept apart, in float32. Highway includes this once for each instruction set.
#if defined(TERCEL_CPU_BYTE_SLICE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCEL_CPU_BYTE_SLICE_INL_H
#undef TERCEL_CPU_BYTE_SLICE_INL_H
#else
#define TERCEL_CPU_BYTE_SLICE_INL_H
#endif

#include <bit>
#include <utility>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {

/// A slice of one row, for weights with a scale for each `kGroup` inputs.
template <int64_t kGroup>
struct ByteSlice {
  static constexpr int64_t kGroups = kSliceDepth / kGroup;

  /// `middle` is that of the weights' codes.
  template <class Dots>
  HWY_INLINE void round(const float* given, int32_t middle) {
    HWY_ALIGN float values[kSliceDepth];
    for (int64_t k = 0; k < kSliceDepth; k += kLanes) store(load(given + k), values + k);
    float largest = largest_of(values);
    outlier = 0;
    if (const uint64_t large = inputs_from(values, largest / 2); std::has_single_bit(large)) {
      outlier_input = std::countr_zero(large);
      std::swap(outlier, values[outlier_input]);
      largest = largest_of(values);
    }
    scale = largest / 127;

    const hn::Rebind<int8_t, Floats> narrow;
    const Vec inverse = splat(1 / scale);
    const auto is_high = hn::TestBit(hn::Iota(kInts, 0), hn::Set(kInts, 2));
    for (int64_t group = 0; group < kGroups; ++group) {
      IntVec totals = hn::Zero(kInts);
      for (int64_t k = group * kGroup; k < (group + 1) * kGroup; k += kLanes) {
        const auto rounded = hn::DemoteTo(narrow, hn::NearestInt(hn::Mul(load(values + k), inverse)));
        hn::StoreU(rounded, narrow, bytes + k);
        totals = hn::Add(totals, hn::PromoteTo(kInts, rounded));
      }
      const int32_t high = hn::GetLane(hn::SumOfLanes(kInts, hn::IfThenElseZero(is_high, totals)));
      const int32_t all = hn::GetLane(hn::SumOfLanes(kInts, totals));
      sums[group] = scale * static_cast<float>(all);
      starts[group] = Dots::start(middle, all - high, high);
    }
  }

  int8_t bytes[kSliceDepth];
  float scale;
  float sums[kGroups];      ///< of the rounded values
  int32_t starts[kGroups];  ///< of the dot products
  uint32_t outlier_input;
  float outlier;  ///< 0 if there is none

 private:
  /// In magnitude. Compared as integers, NaN is the largest of all, so it reaches the output through the
  /// scale.
  static HWY_INLINE float largest_of(const float* values) {
    IntVec largest = hn::BitCast(kInts, splat(1e-30F));
    for (int64_t k = 0; k < kSliceDepth; k += kLanes)
      largest = hn::Max(largest, hn::BitCast(kInts, hn::Abs(load(values + k))));
    return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kInts, largest)));
  }

  /// A bit for each value whose magnitude is at least `floor`.
  static HWY_INLINE uint64_t inputs_from(const float* values, float floor) {
    uint64_t inputs = 0;
    for (int64_t k = 0; k < kSliceDepth; k += kLanes) {
      uint8_t bits[8] = {};
      hn::StoreMaskBits(kFloats, hn::Ge(hn::Abs(load(values + k)), splat(floor)), bits);
      inputs |= uint64_t{bits[0] + 256U * bits[1]} << k;
    }
    return inputs;
  }
};

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
