// Products of int4 weights with an input that is rounded to 8 bits, each slice of each row with its own
// scale. Real activations have outliers, beside which the rest would round to almost nothing. So a value that
// is over twice any other in its slice is multiplied apart, in float32. Highway includes this once for each
// instruction set.
#if defined(TERCEL_CPU_BYTE_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCEL_CPU_BYTE_TILES_INL_H
#undef TERCEL_CPU_BYTE_TILES_INL_H
#else
#define TERCEL_CPU_BYTE_TILES_INL_H
#endif

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "backends/cpu/byte_dots-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {

template <class Dots>
class ByteTiles {
 public:
  /// Of one row of the input.
  struct Slice {
    int8_t bytes[kSliceDepth];
    float scale;
    float sum;      ///< of the rounded values
    int32_t start;  ///< of the dot products
    int32_t outlier_input;
    float outlier;  ///< 0 if there is none
  };

  static constexpr int64_t kDeepest = kSliceDepth;

  static int64_t slice_depth(const QuantizedPanels& weight) { return std::min(kDeepest, weight.group_size); }

  static void stage(const float* given, Slice& slice) {
    HWY_ALIGN float values[kSliceDepth];
    for (int64_t k = 0; k < kSliceDepth; k += kLanes) store(load(given + k), values + k);
    float largest = largest_of(values);
    slice.outlier = 0;
    if (const uint64_t large = inputs_from(values, largest / 2); std::has_single_bit(large)) {
      slice.outlier_input = std::countr_zero(large);
      std::swap(slice.outlier, values[slice.outlier_input]);
      largest = largest_of(values);
    }
    slice.scale = largest / 127;

    const hn::Rebind<int8_t, Floats> bytes;
    const Vec inverse = splat(1 / slice.scale);
    IntVec sums = hn::Zero(kInts);
    for (int64_t k = 0; k < kSliceDepth; k += kLanes) {
      const IntVec rounded = hn::NearestInt(hn::Mul(load(values + k), inverse));
      const auto narrowed = hn::DemoteTo(bytes, rounded);
      hn::StoreU(narrowed, bytes, slice.bytes + k);
      sums = hn::Add(sums, hn::PromoteTo(kInts, narrowed));
    }
    const auto is_high = hn::TestBit(hn::Iota(kInts, 0), hn::Set(kInts, 2));
    const int32_t high = hn::GetLane(hn::SumOfLanes(kInts, hn::IfThenElseZero(is_high, sums)));
    const int32_t all = hn::GetLane(hn::SumOfLanes(kInts, sums));
    slice.sum = slice.scale * static_cast<float>(all);
    slice.start = Dots::start(all - high, high);
  }

  /// Adds the rows' products with a panel's inputs from `first` on to their sums.
  static void multiply(std::span<const Slice> rows, const QuantizedPanels& weight, int64_t panel,
                       int64_t first, float* sums) {
    const int64_t depth = std::min(slice_depth(weight), weight.depth - first);
    const QuantizedPanels::Group& group = weight.group_at(panel, first);
    for (int64_t byte = 0; byte < int64_t{sizeof group}; byte += kCacheLine)
      prefetch(reinterpret_cast<const std::byte*>(&group + 2) + byte);
    const Weights weights{weight.codes_at(panel, first), group, depth};
    multiply_rows(rows, weights, sums);
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      if (rows[i].outlier != 0) add_outlier(rows[i], weights, sums + i * kPanelWidth);
    }
  }

 private:
  static constexpr int64_t kDotRegisters = kSumRegisters == 12 ? 8 : 24;
  static constexpr int64_t kTileRows = kSumRegisters == 12 ? 4 : 6;
  static constexpr int64_t kWordsAhead = 1024;

  struct Weights {
    const uint32_t* codes;
    const QuantizedPanels::Group& group;
    int64_t depth;
  };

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

  static HWY_INLINE IntVec zeros_at(const Weights& weights, int64_t output) {
    return load_bytes(weights.group.zeros + output);
  }

  static HWY_INLINE void add_outlier(const Slice& row, const Weights& weights, float* HWY_RESTRICT sums) {
    const uint32_t* words = weights.codes + row.outlier_input / kInputStep * kPanelWidth;
    for (int64_t n = 0; n < kPanelWidth; n += kLanes) {
      const IntVec codes = load_codes(words + n, row.outlier_input % int{kInputStep});
      const Vec steps = hn::ConvertTo(kFloats, hn::Sub(codes, zeros_at(weights, n)));
      store(hn::MulAdd(steps, hn::Mul(load(weights.group.scales + n), splat(row.outlier)), load(sums + n)),
            sums + n);
    }
  }

  template <int64_t kRows>
  static HWY_NOINLINE void multiply_tile(const Slice* rows, const Weights& weights,
                                         float* HWY_RESTRICT sums) {
    constexpr int64_t kVectors = panel_vectors(kDotRegisters / kRows);
    for (int64_t first = 0; first < kPanelWidth; first += kVectors * kLanes) {
      IntVec dots[kRows * kVectors];
      TERCEL_IN_REGISTERS
      for (int64_t i = 0; i < kRows * kVectors; ++i) dots[i] = hn::Set(kInts, rows[i / kVectors].start);
      // A word's low nibbles are the codes of four inputs, and its high nibbles those of the next four.
      const uint32_t* words = weights.codes + first;
      for (int64_t k = 0; k < weights.depth; k += kInputStep, words += kPanelWidth) {
        TERCEL_IN_REGISTERS
        for (int64_t n = 0; n < kVectors * kLanes; n += kCacheLine / 4) prefetch(words + kWordsAhead + n);
        add_dots<kRows, kVectors, 0>(dots, words, rows, k);
        add_dots<kRows, kVectors, 4>(dots, words, rows, k + 4);
      }
      TERCEL_IN_REGISTERS
      for (int64_t v = 0; v < kVectors; ++v) {
        const int64_t output = first + v * kLanes;
        const IntVec zeros = zeros_at(weights, output);
        const Vec shifts = hn::ConvertTo(kFloats, hn::Sub(hn::Set(kInts, QuantizedPanels::kMiddle), zeros));
        const Vec scales = load(weights.group.scales + output);
        TERCEL_IN_REGISTERS
        for (int64_t i = 0; i < kRows; ++i) {
          const Vec dot = hn::ConvertTo(kFloats, Dots::total(dots[i * kVectors + v]));
          const Vec sum = hn::MulAdd(dot, splat(rows[i].scale), hn::Mul(shifts, splat(rows[i].sum)));
          float* place = sums + i * kPanelWidth + output;
          store(hn::MulAdd(sum, scales, load(place)), place);
        }
      }
    }
  }

  template <int64_t kRows, int64_t kVectors, int kShift>
  static HWY_INLINE void add_dots(IntVec* dots, const uint32_t* words, const Slice* rows, int64_t k) {
    IntVec codes[kVectors];
    TERCEL_IN_REGISTERS
    for (int64_t v = 0; v < kVectors; ++v) {
      const IntVec word = load_words(words + v * kLanes);
      codes[v] = hn::And(kShift == 0 ? word : hn::ShiftRight<4>(word), hn::Set(kInts, 0x0f0f0f0f));
    }
    TERCEL_IN_REGISTERS
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      int32_t four = 0;
      std::memcpy(&four, rows[i / kVectors].bytes + k, sizeof four);
      dots[i] = Dots::add(dots[i], codes[i % kVectors], hn::Set(kInts, four));
    }
  }

  template <int64_t kRows = kTileRows>
  static void multiply_rows(std::span<const Slice> rows, const Weights& weights, float* sums) {
    for (; std::ssize(rows) >= kRows; rows = rows.subspan(kRows), sums += kRows * kPanelWidth)
      multiply_tile<kRows>(rows.data(), weights, sums);
    if constexpr (kRows > 1) multiply_rows<kRows - 1>(rows, weights, sums);
  }
};

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
