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
struct ByteProduct {
  using Slice = ByteSlice<kGroup>;

  template <int64_t kRows>
  void multiply_rows(std::span<const Slice> rows, float* sums) const {
    for (; std::ssize(rows) >= kRows; rows = rows.subspan(kRows), sums += kRows * kPanelWidth)
      multiply_tile<kRows>(rows.data(), sums);
    if constexpr (kRows > 1) multiply_rows<kRows - 1>(rows, sums);
  }

  Source codes;
  const GroupScales* scales;
  int64_t depth;

 private:
  static constexpr int64_t kDotRegisters = kSumRegisters == 12 ? 8 : 24;
  static constexpr int64_t kStep = std::min(kGroup, kRunDepth);

  template <int64_t kRows>
  HWY_NOINLINE void multiply_tile(const Slice* rows, float* HWY_RESTRICT sums) const {
    constexpr int64_t kVectors = panel_vectors(kDotRegisters / kRows);
    for (int64_t first = 0; first < kPanelWidth; first += kVectors * kLanes) {
      for (int64_t k = 0; k < depth; k += std::max(kGroup, kRunDepth)) {
        multiply_group<kRows, kVectors, 0>(rows, k, first, sums);
        if constexpr (kGroup < kRunDepth)
          multiply_group<kRows, kVectors, kGroup / 4>(rows, k + kGroup, first, sums);
      }
    }
  }

  /// The group starts at input `start`, which is that of quad `kFirstQuad` of its run.
  template <int64_t kRows, int64_t kVectors, int kFirstQuad>
  HWY_INLINE void multiply_group(const Slice* rows, int64_t start, int64_t first,
                                 float* HWY_RESTRICT sums) const {
    const int64_t group = start / kGroup;
    IntVec dots[kRows * kVectors];
    TERCEL_IN_REGISTERS
    for (int64_t i = 0; i < kRows * kVectors; ++i) dots[i] = hn::Set(kInts, rows[i / kVectors].starts[group]);
    const int64_t end = kGroup > kRunDepth ? depth : start + kGroup;
    for (int64_t k = start; k < end; k += kStep) {
      const Source run = codes.from(k);
      TERCEL_IN_REGISTERS
      for (int quad = 0; quad < kStep / 4; ++quad) {
        if (kPrefetches && (kVectors * kLanes == kPanelWidth || first == 0))
          run.prefetch_ahead(kFirstQuad + quad);
        TERCEL_IN_REGISTERS
        for (int64_t v = 0; v < kVectors; ++v) {
          const IntVec values = run.quad(kFirstQuad + quad, first + v * kLanes);
          TERCEL_IN_REGISTERS
          for (int64_t i = 0; i < kRows; ++i) {
            int32_t four = 0;
            std::memcpy(&four, rows[i].bytes + k + 4 * quad, sizeof four);
            dots[i * kVectors + v] = Dots::add(dots[i * kVectors + v], values, hn::Set(kInts, four));
          }
        }
        // Two quads may share their words. Kept for the second, those would crowd the sums out of the
        // registers.
        asm volatile("" ::: "memory");
      }
    }
    scales[group].has_offsets ? add_scaled<kRows, kVectors, true>(dots, rows, group, first, sums)
                              : add_scaled<kRows, kVectors, false>(dots, rows, group, first, sums);
  }

  template <int64_t kRows, int64_t kVectors, bool kHasOffsets>
  HWY_INLINE void add_scaled(const IntVec* dots, const Slice* rows, int64_t group, int64_t first,
                             float* HWY_RESTRICT sums) const {
    TERCEL_IN_REGISTERS
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      const Slice& row = rows[i / kVectors];
      const int64_t output = first + i % kVectors * kLanes;
      float* place = sums + i / kVectors * kPanelWidth + output;
      Vec sum = load(place);
      if (kHasOffsets) sum = hn::MulAdd(load(scales[group].offsets + output), splat(row.sums[group]), sum);
      const Vec dot = hn::Mul(hn::ConvertTo(kFloats, Dots::total(dots[i])), splat(row.scale));
      store(hn::MulAdd(dot, load(scales[group].scales + output), sum), place);
    }
  }
};

/// For weights whose codes are a `Source`, with a scale for each `kGroup` inputs or more.
template <class Dots, class Source, int64_t kGroup>
class ByteTiles {
 public:
  using Slice = ByteSlice<kGroup>;

  static constexpr int64_t kDepth = kSliceDepth;

  static void stage(const float* values, Slice& slice) {
    slice.template round<Dots>(values, Source::kMiddle);
  }

  /// Adds the rows' products with a panel's inputs from `first` on to their sums.
  template <class Panels>
  static void multiply(std::span<const Slice> rows, const Panels& weight, int64_t panel, int64_t first,
                       float* sums) {
    const int64_t depth = std::min(kDepth, weight.depth - first);
    GroupScales scales[Slice::kGroups];
    for (int64_t k = 0; k < depth; k += kGroup)
      scales[k / kGroup].read(weight, panel, first + k, Source::kMiddle);
    multiply_slice(rows, {weight.codes_at(panel, first)}, scales, depth, sums);
  }

 private:
  static constexpr int64_t kTileRows = kSumRegisters == 12 ? 4 : 6;
  static constexpr int64_t kMostUnsharedRows = 2;

  /// A few rows unpack the codes in registers. More rows share one unpacking in memory.
  static void multiply_slice(std::span<const Slice> rows, Source codes, const GroupScales* scales,
                             int64_t depth, float* sums) {
    if (std::ssize(rows) <= kMostUnsharedRows) {
      ByteProduct<Dots, kGroup, Source, true>{codes, scales, depth}.template multiply_rows<kMostUnsharedRows>(
          rows, sums);
    } else {
      HWY_ALIGN uint32_t bytes[kDepth / 4 * kPanelWidth];
      unpack(codes, depth, bytes);
      ByteProduct<Dots, kGroup, Codes<8>, false>{{bytes}, scales, depth}.template multiply_rows<kTileRows>(
          rows, sums);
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
        for (int64_t n = 0; n < kPanelWidth; n += kLanes)
          hn::Store(codes.from(k).quad(quad, n), kInts, reinterpret_cast<int32_t*>(to) + n);
      }
    }
  }

  static HWY_INLINE void add_outlier(const Slice& row, Source codes, const GroupScales& group,
                                     float* HWY_RESTRICT sums) {
    const Source run = codes.from(row.outlier_input);
    for (int64_t n = 0; n < kPanelWidth; n += kLanes) {
      const IntVec steps =
          hn::Sub(run.value(row.outlier_input % int{kRunDepth}, n), hn::Set(kInts, Source::kMiddle));
      const Vec weights = hn::MulAdd(hn::ConvertTo(kFloats, steps), load(group.scales + n),
                                     group.has_offsets ? load(group.offsets + n) : splat(0));
      store(hn::MulAdd(weights, splat(row.outlier), load(sums + n)), sums + n);
    }
  }
};

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
