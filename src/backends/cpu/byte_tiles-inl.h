// Products of quantized weights with an input that is rounded to 8 bits. A group's products are summed
// exactly, as integers, and then scaled. Highway includes this once for each instruction set.
#if defined(TERCEL_CPU_BYTE_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCEL_CPU_BYTE_TILES_INL_H
#undef TERCEL_CPU_BYTE_TILES_INL_H
#else
#define TERCEL_CPU_BYTE_TILES_INL_H
#endif

#include <algorithm>
#include <cstring>
#include <span>

#include "backends/cpu/byte_dots-inl.h"
#include "backends/cpu/byte_slice-inl.h"
#include "backends/cpu/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {

/// One slice of some rows, times a panel. It is compiled apart from `ByteTiles`, so that all the formats
/// share its code for values that are already bytes.
template <class Dots, int64_t kGroup, class Source, bool kPrefetches>
class ByteProduct {
 public:
  using Slice = ByteSlice<kGroup>;

  static constexpr int64_t kTileRows = kSumRegisters == 12 ? 4 : 6;

  template <int64_t kRows = kTileRows>
  static void multiply(std::span<const Slice> rows, Source codes, const GroupScales* scales, int64_t depth,
                       float* sums) {
    for (; std::ssize(rows) >= kRows; rows = rows.subspan(kRows), sums += kRows * kPanelWidth)
      multiply_tile<kRows>(rows.data(), codes, scales, depth, sums);
    if constexpr (kRows > 1) multiply<kRows - 1>(rows, codes, scales, depth, sums);
  }

 private:
  static constexpr int64_t kDotRegisters = kSumRegisters == 12 ? 8 : 24;
  static constexpr int64_t kStep = std::min(kGroup, kRunDepth);

  template <int64_t kRows>
  static HWY_NOINLINE void multiply_tile(const Slice* rows, Source codes, const GroupScales* scales,
                                         int64_t depth, float* sums) {
    constexpr int64_t kVectors = panel_vectors(kDotRegisters / kRows);
    for (int64_t k = 0; k < depth; k += std::max(kGroup, kRunDepth)) {
      multiply_group<kRows, kVectors, 0>(rows, codes.from(k), scales, k, depth, sums);
      if constexpr (kGroup < kRunDepth)
        multiply_group<kRows, kVectors, kGroup / 4>(rows, codes.from(k), scales, k + kGroup, depth, sums);
    }
  }

  /// The group starts at input `start` of the slice, which is that of quad `kFirstQuad` of the `codes`.
  template <int64_t kRows, int64_t kVectors, int kFirstQuad>
  static HWY_INLINE void multiply_group(const Slice* rows, Source codes, const GroupScales* all_scales,
                                        int64_t start, int64_t depth, float* sums) {
    const int64_t group = start / kGroup;
    const GroupScales& scales = all_scales[group];
    const int64_t end = kGroup > kRunDepth ? depth : start + kGroup;
#pragma GCC unroll 1
    for (int64_t first = 0; first < kPanelWidth; first += kVectors * kLanes) {
      IntVec dots[kRows * kVectors];
      TERCEL_IN_REGISTERS
      for (int64_t i = 0; i < kRows * kVectors; ++i)
        dots[i] = hn::Set(kInts, rows[i / kVectors].starts[group]);
      Source run{codes.words + first};
      asm("" : "+r"(run.words));  // or GCC keeps every word's offset in a register of its own
      for (int64_t k = start; k < end; k += kStep, run = run.from(kRunDepth)) {
        TERCEL_IN_REGISTERS
        for (int quad = 0; quad < kStep / 4; ++quad)
          add_quad<kRows, kVectors>(dots, rows, k + 4 * quad, run, kFirstQuad + quad);
      }
      scales.has_offsets ? add_scaled<kRows, kVectors, true>(dots, rows, group, scales, first, sums)
                         : add_scaled<kRows, kVectors, false>(dots, rows, group, scales, first, sums);
    }
  }

  template <int64_t kRows, int64_t kVectors>
  static HWY_INLINE void add_quad(IntVec* dots, const Slice* rows, int64_t input, Source run, int quad) {
    if (kPrefetches) run.prefetch_ahead(quad, kVectors * kLanes, kRows == 1 && gains_from_prefetching_once());
    TERCEL_IN_REGISTERS
    for (int64_t v = 0; v < kVectors; ++v) {
      const IntVec values = run.quad(quad, v * kLanes);
      TERCEL_IN_REGISTERS
      for (int64_t i = 0; i < kRows; ++i) {
        int32_t four = 0;
        std::memcpy(&four, rows[i].bytes + input, sizeof four);
        dots[i * kVectors + v] = Dots::add(dots[i * kVectors + v], values, hn::Set(kInts, four));
      }
    }
    // Two quads may share their words. Kept for the second, those would crowd the sums out of the registers.
    asm volatile("" ::: "memory");
  }

  template <int64_t kRows, int64_t kVectors, bool kHasOffsets>
  static HWY_INLINE void add_scaled(const IntVec* dots, const Slice* rows, int64_t group,
                                    const GroupScales& scales, int64_t first, float* sums) {
    TERCEL_IN_REGISTERS
    for (int64_t i = 0; i < kRows; ++i) {
      const Vec row_scale = splat(rows[i].scale);
      const Vec row_sum = splat(rows[i].sums[group]);
      TERCEL_IN_REGISTERS
      for (int64_t v = 0; v < kVectors; ++v) {
        const int64_t output = first + v * kLanes;
        Vec sum = load(sums + i * kPanelWidth + output);
        if (kHasOffsets) sum = hn::MulAdd(load(scales.offsets + output), row_sum, sum);
        const Vec dot = hn::Mul(hn::ConvertTo(kFloats, Dots::total(dots[i * kVectors + v])), row_scale);
        store(hn::MulAdd(dot, load(scales.scales + output), sum), sums + i * kPanelWidth + output);
      }
    }
  }
};

/// For one of the formats of codes-inl.h.
template <class Dots, class Format>
class ByteTiles {
  using Source = typename Format::Source;
  static constexpr int64_t kGroup = Format::kGroup;

 public:
  using Slice = ByteSlice<kGroup>;

  static constexpr int64_t kDepth = kSliceDepth;

  static void stage(const float* values, Slice& slice) {
    slice.template round<Dots>(values, Source::kMiddle);
  }

  /// Adds the rows' products with a panel's inputs from `first` on to their sums.
  static void multiply(std::span<const Slice> rows, const typename Format::Panels& weight, int64_t panel,
                       int64_t first, float* sums) {
    const int64_t depth = std::min(kDepth, weight.depth - first);
    GroupScales scales[Slice::kGroups];
    for (int64_t k = 0; k < depth; k += kGroup)
      Format::read_scales(weight, panel, first + k, Source::kMiddle, scales[k / kGroup]);
    multiply_slice(rows, {weight.codes_at(panel, first)}, scales, depth, sums);
  }

 private:
  using InRegisters = ByteProduct<Dots, kGroup, Source, true>;

  /// Each tile unpacks the codes in its registers, unless several tiles can share a costly unpacking in
  /// memory.
  static void multiply_slice(std::span<const Slice> rows, Source codes, const GroupScales* scales,
                             int64_t depth, float* sums) {
    if (Source::kIsCheap || std::ssize(rows) <= InRegisters::kTileRows) {
      InRegisters::multiply(rows, codes, scales, depth, sums);
    } else if constexpr (!Source::kIsCheap) {
      HWY_ALIGN uint32_t bytes[kDepth / 4 * kPanelWidth];
      unpack(codes, depth, bytes);
      ByteProduct<Dots, kGroup, Codes<8>, false>::multiply(rows, {bytes}, scales, depth, sums);
    }
    for (const Slice& row : rows) {
      if (row.outlier != 0) add_outlier(row, codes, scales[row.outlier_input / kGroup], sums);
      sums += kPanelWidth;
    }
  }

  static HWY_NOINLINE void unpack(Source codes, int64_t depth, uint32_t* HWY_RESTRICT to) {
    for (int64_t k = 0; k < depth; k += kRunDepth) {
      TERCEL_IN_REGISTERS
      for (int quad = 0; quad < CodePanels::kQuadsInRun; ++quad, to += kPanelWidth) {
        codes.from(k).prefetch_ahead(quad);
        TERCEL_IN_REGISTERS
        for (int64_t n = 0; n < kPanelWidth; n += kLanes)
          hn::Store(codes.from(k).quad(quad, n), kInts, reinterpret_cast<int32_t*>(to) + n);
      }
    }
  }

  static HWY_INLINE void add_outlier(const Slice& row, Source codes, const GroupScales& group,
                                     float* HWY_RESTRICT sums) {
    const Source run = codes.from(row.outlier_input);
    const unsigned input = row.outlier_input % unsigned{kRunDepth};
    TERCEL_IN_REGISTERS
    for (int64_t n = 0; n < kPanelWidth; n += kLanes) {
      const IntVec steps = hn::Sub(run.value(input, n), hn::Set(kInts, Source::kMiddle));
      const Vec weights = hn::MulAdd(hn::ConvertTo(kFloats, steps), load(group.scales + n),
                                     group.has_offsets ? load(group.offsets + n) : splat(0));
      store(hn::MulAdd(weights, splat(row.outlier), load(sums + n)), sums + n);
    }
  }
};

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
