// Products in float32. Every output is one chain of fused multiply-adds in the order of its inputs, whichever
// tile computes it. Highway includes this once for each instruction set.
#if defined(TERCEL_CPU_FLOAT_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCEL_CPU_FLOAT_TILES_INL_H
#undef TERCEL_CPU_FLOAT_TILES_INL_H
#else
#define TERCEL_CPU_FLOAT_TILES_INL_H
#endif

#include <algorithm>
#include <span>

#include "backends/cpu/codes-inl.h"
#include "core/arithmetic.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {

class FloatTiles {
 public:
  /// Of one row of the input.
  struct Slice {
    float values[kSliceDepth];
  };

  static constexpr int64_t kDepth = kSliceDepth;

  static void stage(const float* values, Slice& slice) {
    for (int64_t k = 0; k < kSliceDepth; k += kLanes) store(load(values + k), slice.values + k);
  }

  /// Adds the rows' products with a panel's inputs from `first` on to their sums.
  static void multiply(std::span<const Slice> rows, const DensePanels& weight, int64_t panel, int64_t first,
                       float* sums) {
    with_type(weight.dtype, [&]<class T>(T) {
      const Dense<T> weights{weight.at<T>(panel, first)};
      multiply_slice(rows[0].values, std::ssize(rows), weights, std::min(kSliceDepth, weight.depth - first),
                     sums);
    });
  }

  static void multiply(std::span<const Slice> rows, const QuantizedPanels& weight, int64_t panel,
                       int64_t first, float* sums) {
    const auto by_groups = [&]<CodeType kType>(std::integral_constant<CodeType, kType>) {
      const int64_t end = std::min(first + kSliceDepth, weight.depth);
      for (int64_t k = first; k < end; k += weight.group_size) {
        multiply_slice(rows[0].values + k - first, std::ssize(rows), Group<kType>(weight, panel, k),
                       std::min(weight.group_size, end - k), sums);
      }
    };
    switch (weight.code_type) {
      case CodeType::int4: return by_groups(std::integral_constant<CodeType, CodeType::int4>{});
      case CodeType::int8: return by_groups(std::integral_constant<CodeType, CodeType::int8>{});
      case CodeType::fp8: return by_groups(std::integral_constant<CodeType, CodeType::fp8>{});
      case CodeType::fp4: return by_groups(std::integral_constant<CodeType, CodeType::fp4>{});
    }
  }

  static void multiply(std::span<const Slice> rows, const BlockPanels& weight, int64_t panel, int64_t first,
                       float* sums) {
    const int64_t depth = std::min(kSliceDepth, weight.depth - first);
    HWY_ALIGN float expanded[kSliceDepth * kPanelWidth];
    with_block_type(weight.type, [&]<BlockType kType>() {
      expand<BlocksFormat<kType>>(weight, panel, first, depth, expanded);
    });
    multiply_rows(rows[0].values, std::ssize(rows), Dense<float>{expanded}, depth, sums, {});
  }

 protected:
  static constexpr int64_t kTileRows = 6;

  // The weights of a slice. `at` gives a vector of outputs for the input k + step, which `add` multiplies.
  template <class T>
  struct Dense {
    static constexpr int64_t kStepBytes = kInputStep * kPanelWidth * sizeof(T);
    static constexpr int64_t kMostUnsharedRows = 2 * kTileRows;
    const T* values;

    HWY_INLINE Vec at(int64_t k, int step, int64_t output) const {
      if constexpr (std::is_same_v<T, BFloat16>) {
        const IntVec pairs =
            load_words(reinterpret_cast<const uint32_t*>(values) + (k / 2 + step / 2) * kPanelWidth + output);
        return hn::BitCast(
            kFloats, step % 2 == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(kInts, ~0xffff)));
      } else {
        return load(values + (k + step) * kPanelWidth + output);
      }
    }
    static HWY_INLINE void add(Vec& sum, Vec input, Vec weights) { add_product(sum, input, weights); }
  };

  /// One group's quantized weights.
  template <CodeType kType>
  struct Group {
    static constexpr int64_t kStepBytes = kPanelWidth * code_bits(kType);
    static constexpr int64_t kMostUnsharedRows = 4;

    Group(const QuantizedPanels& weight, int64_t panel, int64_t first)
        : values(weight.codes_at(panel, 0) + first / kInputStep * kStepBytes / 4),
          scales(weight.group_at(panel, first).scales) {
      const uint8_t* zeros = weight.group_at(panel, first).zeros;
      for (int64_t n = 0; n < kPanelWidth; ++n) {
        if (is_integer(kType)) derived[n] = -scales[n] * static_cast<float>(zeros[n]);
        if (kType == CodeType::fp8) derived[n] = scales[n] * kFp8Gain;
      }
    }

    HWY_INLINE Vec at(int64_t k, int step, int64_t output) const {
      const uint32_t* words = values + k / kInputStep * kStepBytes / 4;
      if constexpr (kType == CodeType::fp8) {
        const auto* bytes = reinterpret_cast<const uint8_t*>(words) + step * kPanelWidth + output;
        return hn::Mul(load_fp8(bytes), load(derived + output));
      }
      const BitPlanes::Part place = BitPlanes{code_bits(kType), 2}.part(step / 4, 0);
      const IntVec word = load_words(words + place.byte * kPanelWidth + output);
      const IntVec codes =
          hn::And(hn::ShiftRightSame(word, place.shift + step % 4 * 8), hn::Set(kInts, place.mask));
      if constexpr (kType == CodeType::fp4) return hn::Mul(decode_fp4(codes), load(scales + output));
      return hn::MulAdd(hn::ConvertTo(kFloats, codes), load(scales + output), load(derived + output));
    }
    static HWY_INLINE void add(Vec& sum, Vec input, Vec weights) { add_product(sum, input, weights); }

    const uint32_t* values;
    const float* scales;
    float derived[kPanelWidth];  ///< the weight of an integer code of 0, or the scale for `load_fp8`
  };

  /// Writes a slice's weights as [depth, kPanelWidth].
  template <class Format>
  static HWY_NOINLINE void expand(const BlockPanels& weight, int64_t panel, int64_t first, int64_t depth,
                                  float* to) {
    const typename Format::Source slice{weight.codes_at(panel, first)};
    const int zero = Format::kFormat.zero();
    GroupScales group{};
    for (int64_t k = 0; k < depth; k += 4) {
      if (k % Format::kGroup == 0) Format::read_scales(weight, panel, first + k, zero, group);
      const auto quad = static_cast<int>(k % kRunDepth / 4);
      slice.from(k).prefetch_ahead(quad);
      for (int64_t n = 0; n < kPanelWidth; n += kLanes) {
        IntVec values = slice.from(k).quad(quad, n);
        TERCEL_IN_REGISTERS
        for (int64_t i = 0; i < 4; ++i, values = hn::ShiftRight<8>(values)) {
          const IntVec steps = hn::Sub(hn::And(values, hn::Set(kInts, 0xff)), hn::Set(kInts, zero));
          store(hn::MulAdd(hn::ConvertTo(kFloats, steps), load(group.scales + n), load(group.offsets + n)),
                to + (k + i) * kPanelWidth + n);
        }
      }
    }
  }

  /// Asks for the next slice's weights, a few lines at each step through this one.
  struct Lookahead {
    const std::byte* next;
    int64_t lines;

    HWY_INLINE void step() {
      for (int64_t i = 0; i < lines; ++i, next += kCacheLine) prefetch(next);
    }
  };

  /// A share at each step. A block's rows and sums outgrow the first-level cache, and a tile is too short to
  /// wait.
  static HWY_INLINE void prefetch_next_tile(const float* input, const float* sums, int64_t k) {
    static_assert(kSliceDepth == kPanelWidth);
    const int64_t share = kTileRows * (kSliceDepth + k);
    TERCEL_IN_REGISTERS
    for (int64_t i = 0; i < kTileRows * kInputStep; i += kCacheLine / sizeof(float)) {
      __builtin_prefetch(input + share + i);
      __builtin_prefetch(sums + share + i);
    }
  }

  template <int64_t kRows, class Weights>
  static HWY_NOINLINE Lookahead multiply_tile(const float* input, const Weights& weights, int64_t depth,
                                              float* totals, Lookahead lookahead) {
    constexpr int64_t kVectors = panel_vectors(kSumRegisters / kRows);
    for (int64_t first = 0; first < kPanelWidth; first += kVectors * kLanes) {
      Vec sums[kRows * kVectors];
      const auto place = [&](int64_t i) {
        return totals + i / kVectors * kPanelWidth + first + i % kVectors * kLanes;
      };
      TERCEL_IN_REGISTERS
      for (int64_t i = 0; i < kRows * kVectors; ++i) sums[i] = load(place(i));
      for (int64_t k = 0; k < depth; k += kInputStep) {
        lookahead.step();
        if (kRows == kTileRows && first == 0) prefetch_next_tile(input, totals, k);
        TERCEL_IN_REGISTERS
        for (int step = 0; step < kInputStep; ++step) {
          Vec factors[kVectors];
          TERCEL_IN_REGISTERS
          for (int64_t v = 0; v < kVectors; ++v) factors[v] = weights.at(k, step, first + v * kLanes);
          TERCEL_IN_REGISTERS
          for (int64_t i = 0; i < kRows * kVectors; ++i)
            Weights::add(sums[i], splat(input[i / kVectors * kSliceDepth + k + step]), factors[i % kVectors]);
        }
      }
      TERCEL_IN_REGISTERS
      for (int64_t i = 0; i < kRows * kVectors; ++i) store(sums[i], place(i));
    }
    return lookahead;
  }

  template <int64_t kRows = kTileRows, class Weights>
  static void multiply_rows(const float* input, int64_t rows, const Weights& weights, int64_t depth,
                            float* sums, Lookahead lookahead) {
    for (; rows >= kRows; rows -= kRows, input += kRows * kSliceDepth, sums += kRows * kPanelWidth)
      lookahead = multiply_tile<kRows>(input, weights, depth, sums, lookahead);
    if constexpr (kRows > 1) multiply_rows<kRows - 1>(input, rows, weights, depth, sums, lookahead);
  }

  /// A few rows expand the weights in registers. More rows share one expansion in memory.
  template <class Weights>
  static void multiply_slice(const float* input, int64_t rows, const Weights& weights, int64_t depth,
                             float* sums) {
    const int64_t passes = ceil_div(rows, kTileRows) * kPanelWidth / kLanes /
                           panel_vectors(kSumRegisters / std::min(rows, kTileRows));
    const Lookahead lookahead{
        reinterpret_cast<const std::byte*>(weights.values) + kSliceDepth / kInputStep * Weights::kStepBytes,
        ceil_div(Weights::kStepBytes / kCacheLine, passes)};
    if (std::is_base_of_v<Dense<float>, Weights> || rows <= Weights::kMostUnsharedRows)
      return multiply_rows<std::min(kTileRows, Weights::kMostUnsharedRows)>(input, rows, weights, depth, sums,
                                                                            lookahead);
    HWY_ALIGN float expanded[kSliceDepth * kPanelWidth];
    for (int64_t k = 0; k < depth; k += kInputStep) {
      TERCEL_IN_REGISTERS
      for (int step = 0; step < kInputStep; ++step) {
        for (int64_t n = 0; n < kPanelWidth; n += kLanes)
          store(weights.at(k, step, n), expanded + (k + step) * kPanelWidth + n);
      }
    }
    multiply_rows(input, rows, Dense<float>{expanded}, depth, sums, lookahead);
  }
};

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
