// Reads the codes and the scales of `CodePanels` into vectors. Highway includes this once for each
// instruction set.
#if defined(TERCEL_CPU_CODES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCEL_CPU_CODES_INL_H
#undef TERCEL_CPU_CODES_INL_H
#else
#define TERCEL_CPU_CODES_INL_H
#endif

#include <array>

#include "backends/cpu/panels.h"
#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {

HWY_INLINE IntVec in_bytes(int value) { return hn::Set(kInts, static_cast<int32_t>(value * 0x01010101U)); }

/// One integer from each of a vector's lists of `BitPlanes`. Each byte of a word belongs to a list of its
/// own, whose next byte is `stride` words on.
template <int kBits, int kCount>
HWY_INLINE IntVec read_fields(int index, const uint32_t* words, int64_t stride) {
  constexpr BitPlanes kPlanes{kBits, kCount};
  constexpr int kParts = kPlanes.parts();
  IntVec fields = hn::Zero(kInts);
  TERCEL_IN_REGISTERS
  for (int which = 0; which < kParts; ++which) {
    const auto [byte, shift, mask, to] = kPlanes.part(index, which);
    if (kBits == 6 && mask == 0) break;
    const IntVec word = load_words(words + byte * stride);
    const IntVec moved = kParts == 1 || shift >= to ? hn::ShiftRightSame(word, shift - to)
                                                    : hn::ShiftLeftSame(word, to - shift);
    const IntVec part = hn::And(moved, in_bytes(mask << to));
    fields = which == 0 ? part : hn::Or(fields, part);
  }
  return fields;
}

/// A panel's codes, from the start of a run on.
template <int kCodeBits, CodeTable kCodeTable = CodeTable::none>
struct Codes {
  static constexpr int kBits = kCodeBits;
  static constexpr CodeTable kTable = kCodeTable;
  static constexpr int kMiddle = middle_of(kBits, kTable);
  static constexpr BitPlanes kPlanes{kBits, CodePanels::kQuadsInRun};
  static constexpr int kParts = kPlanes.parts();
  static constexpr bool kIsCheap = kParts == 1 && kTable == CodeTable::none;  ///< to unpack

  /// The same panel's codes from a later run on.
  HWY_INLINE Codes from(int64_t input) const { return {words + input / kRunDepth * kBits * kPanelWidth}; }

  /// For a vector of outputs, the values of a quad of this run, a byte each.
  HWY_INLINE IntVec quad(int index, int64_t output) const {
    if constexpr (kBits == 8) return load_words(words + index * kPanelWidth + output);
    const IntVec codes = read_fields<kBits, CodePanels::kQuadsInRun>(index, words + output, kPanelWidth);
    if constexpr (kTable == CodeTable::none) return codes;
    return looked_up(codes);
  }

  /// The value of one input of this run, which need not be a constant.
  HWY_INLINE IntVec value(unsigned input, int64_t output) const {
    IntVec codes = hn::Zero(kInts);
    TERCEL_IN_REGISTERS
    for (int which = 0; which < kParts; ++which) {
      const auto [byte, shift, mask, to] = kPlanes.part(static_cast<int>(input / 4), which);
      const IntVec word = load_words(words + byte * kPanelWidth + output);
      const IntVec moved = hn::ShiftRightSame(word, shift + static_cast<int>(input % 4 * 8));
      codes = hn::Or(codes, hn::ShiftLeftSame(hn::And(moved, hn::Set(kInts, mask)), to));
    }
    if constexpr (kTable == CodeTable::none) return codes;
    return hn::And(looked_up(codes), hn::Set(kInts, 0xff));
  }

  /// Asks for the words some way ahead of those that this quad is the first to read, for so many outputs. GCC
  /// drops a call that only prefetches, so this must be inlined.
  HWY_INLINE void prefetch_ahead(int index, int64_t outputs = kPanelWidth, bool once = false) const {
    constexpr int64_t kWordsAhead = 1024;
    TERCEL_IN_REGISTERS
    for (int which = 0; which < kParts; ++which) {
      const BitPlanes::Part part = kPlanes.part(index, which);
      if (part.mask == 0 || part.shift != 0) continue;
      const uint32_t* ahead = words + kWordsAhead + part.byte * kPanelWidth;
      TERCEL_IN_REGISTERS
      for (int64_t n = 0; n < outputs; n += kCacheLine / 4)
        once ? prefetch_once(ahead + n) : prefetch(ahead + n);
    }
  }

  const uint32_t* words;

 private:
  static HWY_INLINE IntVec looked_up(IntVec codes) {
#if HWY_TARGET == HWY_SCALAR
    uint32_t values = 0;
    for (int bit = 0; bit < 32; bit += 8) values |= uint32_t{look_up(kTable, codes.raw >> bit & 15U)} << bit;
    return hn::Set(kInts, static_cast<int32_t>(values));
#else
    alignas(16) static constexpr auto kValues = [] {
      std::array<uint8_t, 16> values{};
      for (uint32_t code = 0; code < values.size(); ++code) values[code] = look_up(kTable, code);
      return values;
    }();
    return hn::TableLookupBytes(hn::LoadDup128(hn::Repartition<uint8_t, Floats>(), kValues.data()), codes);
#endif
  }
};

/// The scales of a panel's group of inputs in float32: weight = scale * (value - zero) + offset, for a zero
/// that the reader is given.
struct GroupScales {
  HWY_ALIGN float scales[kPanelWidth];
  HWY_ALIGN float offsets[kPanelWidth];
  bool has_offsets;
};

// A *format* names its `Panels`, their `Source` of codes, and a `kGroup` of inputs that are sure to share a
// scale. It can `read_scales`, with any zero if it has offsets, and otherwise with the codes' middle.

template <class CodeSource, int64_t kInputs>
struct QuantizedFormat {
  using Panels = QuantizedPanels;
  using Source = CodeSource;
  static constexpr int64_t kGroup = kInputs;

  static HWY_INLINE void read_scales(const Panels& weight, int64_t panel, int64_t input, int zero,
                                     GroupScales& to) {
    const QuantizedPanels::Group& group = weight.group_at(panel, input);
    for (int64_t byte = 0; byte < int64_t{sizeof group}; byte += kCacheLine)
      prefetch(reinterpret_cast<const std::byte*>(&group + 2) + byte);
    const bool has_offsets = to.has_offsets = !weight.is_symmetric;
    TERCEL_IN_REGISTERS
    for (int64_t n = 0; n < kPanelWidth; n += kLanes) {
      const Vec scales = load(group.scales + n);
      store(Source::kTable == CodeTable::fp4 ? hn::Mul(scales, splat(0.5F)) : scales, to.scales + n);
      if (!has_offsets) continue;
      const IntVec steps = hn::Sub(hn::Set(kInts, zero), load_bytes(group.zeros + n));
      store(hn::Mul(hn::ConvertTo(kFloats, steps), scales), to.offsets + n);
    }
  }
};

template <BlockType kType>
class BlocksFormat {
 public:
  static constexpr BlockFormat kFormat = format_of(kType);
  using Panels = BlockPanels;
  using Source = Codes<kFormat.bits, kFormat.table>;
  static constexpr int64_t kGroup = kFormat.group();

  static HWY_INLINE void read_scales(const Panels& weight, int64_t panel, int64_t input, int zero,
                                     GroupScales& to) {
    const uint8_t* header = weight.header_at(kFormat, panel, input);
    const auto group = static_cast<int>(static_cast<uint64_t>(input) % kFormat.weights / kGroup);
    // A block's groups share the fetching of a later header.
    constexpr int64_t kBytesAhead = 2048;
    constexpr int64_t kShare = kHeader.bytes / kFormat.groups();
    for (int64_t byte = 0; byte < kShare; byte += kCacheLine)
      prefetch(header + kBytesAhead + group * kShare + byte);

    HWY_ALIGN int8_t multipliers[2 * kPanelWidth];
    if constexpr (kFormat.multiplier_bits > 0) {
      unpack_multipliers(header, group, multipliers);
      if (kFormat.has_offset) unpack_multipliers(header, kFormat.groups() + group, multipliers + kPanelWidth);
    }
    to.has_offsets = kFormat.has_offset;
    TERCEL_IN_REGISTERS
    for (int64_t n = 0; n < kPanelWidth; n += kLanes) {
      const Vec scales = entries(header, multipliers, n);
      store(scales, to.scales + n);
      if (kFormat.has_offset)
        store(hn::MulAdd(scales, splat(static_cast<float>(zero)),
                         entries(header, multipliers, kPanelWidth + n)),
              to.offsets + n);
    }
  }

 private:
  static constexpr BlockHeader kHeader{kFormat};

  /// A vector of the group's scales, which its offsets follow.
  static HWY_INLINE Vec entries(const uint8_t* header, const int8_t* multipliers, int64_t first) {
    if constexpr (kFormat.scale_is_exponent())
      return hn::Mul(hn::BitCast(kFloats, hn::ShiftLeft<23>(load_bytes(header + first))), splat(0.5F));
    const Vec stored = load(reinterpret_cast<const Float16*>(header) + first);
    if constexpr (kFormat.multiplier_bits == 0) return stored;
    return hn::Mul(stored, hn::ConvertTo(kFloats, load_bytes(multipliers + first)));
  }

  /// Writes one multiplier of each output, less its zero. A lane takes four of them at a time.
  static HWY_INLINE void unpack_multipliers(const uint8_t* header, int index, int8_t* to) {
    const auto* words = reinterpret_cast<const uint32_t*>(header + kHeader.multipliers_start);
    TERCEL_IN_REGISTERS
    for (int64_t n = 0; n < kPanelWidth / 4; n += kLanes) {
      IntVec four =
          read_fields<kHeader.multipliers.bits, kHeader.multipliers.count>(index, words + n, kPanelWidth / 4);
      if (kFormat.multiplier_zero() > 0)
        four = hn::Xor(hn::Add(four, in_bytes(128 - kFormat.multiplier_zero())), in_bytes(128));
      hn::Store(four, kInts, reinterpret_cast<int32_t*>(to) + n);
    }
  }
};

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
