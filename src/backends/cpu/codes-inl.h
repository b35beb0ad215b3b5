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

/// A panel's codes, from the start of a run on.
template <int kCodeBits, CodeTable kTable = CodeTable::none>
struct Codes {
  static constexpr int kBits = kCodeBits;
  static constexpr int kMiddle = middle_of(kBits, kTable);
  static constexpr BitPlanes kPlanes{kBits, CodePanels::kQuadsInRun};

  /// The same panel's codes from a later run on.
  HWY_INLINE Codes from(int64_t input) const { return {words + input / kRunDepth * kBits * kPanelWidth}; }

  /// For a vector of outputs, the values of a quad of this run, a byte each.
  HWY_INLINE IntVec quad(int index, int64_t output) const {
    IntVec codes = part(kPlanes.low(index), 0, output);
    if constexpr (kPlanes.high_bits > 0)
      codes = hn::Or(codes, part(kPlanes.high(index), kPlanes.low_bits, output));
    if constexpr (kTable == CodeTable::none) return codes;
    return looked_up(codes);
  }

  /// The value of one input of this run.
  HWY_INLINE IntVec value(int input, int64_t output) const {
    return hn::And(hn::ShiftRightSame(quad(input / 4, output), input % 4 * 8), hn::Set(kInts, 0xff));
  }

  /// Asks for a quad's share of the codes that lie some way ahead.
  HWY_INLINE void prefetch_ahead(int index) const {
    constexpr int64_t kWordsAhead = 1024;
    constexpr int kLineWords = kCacheLine / 4;
    constexpr int kLines = kBits * kPanelWidth / kLineWords;
    TERCEL_IN_REGISTERS
    for (int line = index * kLines / kPlanes.count; line < (index + 1) * kLines / kPlanes.count; ++line)
      prefetch(words + kWordsAhead + line * kLineWords);
  }

  const uint32_t* words;

 private:
  /// Moved to bit `to` of each byte.
  HWY_INLINE IntVec part(BitPlanes::Place place, int to, int64_t output) const {
    const IntVec word = load_words(words + place.byte * kPanelWidth + output);
    if constexpr (kBits == 8) return word;
    const IntVec moved = place.shift == to  ? word
                         : place.shift > to ? hn::ShiftRightSame(word, place.shift - to)
                                            : hn::ShiftLeftSame(word, to - place.shift);
    return hn::And(moved, hn::Set(kInts, (place.mask << to) * 0x01010101));
  }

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

/// Calls `f` with a value of the weight's kind of `Codes`.
template <class F>
void with_codes(const CodePanels& weight, const F& f) {
  if (weight.table == CodeTable::nonlinear) return f(Codes<4, CodeTable::nonlinear>{});
  if (weight.table == CodeTable::fp4) return f(Codes<4, CodeTable::fp4>{});
  switch (weight.bits) {
    case 2: return f(Codes<2>{});
    case 3: return f(Codes<3>{});
    case 4: return f(Codes<4>{});
    case 5: return f(Codes<5>{});
    case 6: return f(Codes<6>{});
    default: return f(Codes<8>{});
  }
}

/// The scales of a panel's group of inputs in float32: weight = scale * (value - zero) + offset, for the zero
/// that the caller chooses.
struct GroupScales {
  HWY_INLINE void read(const QuantizedPanels& weight, int64_t panel, int64_t input, int zero) {
    const QuantizedPanels::Group& group = weight.group_at(panel, input);
    for (int64_t byte = 0; byte < int64_t{sizeof group}; byte += kCacheLine)
      prefetch(reinterpret_cast<const std::byte*>(&group + 2) + byte);
    has_offsets = !weight.is_symmetric;
    const Vec unit = splat(weight.table == CodeTable::fp4 ? 0.5F : 1);
    for (int64_t n = 0; n < kPanelWidth; n += kLanes)
      store(hn::Mul(load(group.scales + n), unit), scales + n);
    for (int64_t n = 0; has_offsets && n < kPanelWidth; n += kLanes) {
      const IntVec steps = hn::Sub(hn::Set(kInts, zero), load_bytes(group.zeros + n));
      store(hn::Mul(hn::ConvertTo(kFloats, steps), load(group.scales + n)), offsets + n);
    }
  }

  /// A format without offsets must be read with its own zero.
  HWY_INLINE void read(const BlockPanels& weight, int64_t panel, int64_t input, int zero) {
    const BlockFormat format = weight.format;
    const uint8_t* header = weight.header_at(panel, input);
    const auto index = static_cast<int>((input & (format.weights - 1)) >> log2_of_power(format.group()));
    prefetch_share(weight, header, index);
    has_offsets = format.has_offset;

    const auto* halves = reinterpret_cast<const Float16*>(header);
    if (format.scale_is_exponent()) {
      for (int64_t n = 0; n < kPanelWidth; n += kLanes)
        store(hn::Mul(hn::BitCast(kFloats, hn::ShiftLeft<23>(load_bytes(header + n))), splat(0.5F)),
              scales + n);
    } else {
      widen_row(weight, header, halves, index, scales);
    }
    if (!has_offsets) return;
    widen_row(weight, header, halves + kPanelWidth, format.groups() + index, offsets);
    for (int64_t n = 0; n < kPanelWidth; n += kLanes)
      store(hn::MulAdd(load(scales + n), splat(static_cast<float>(zero)), load(offsets + n)), offsets + n);
  }

  HWY_ALIGN float scales[kPanelWidth];
  HWY_ALIGN float offsets[kPanelWidth];
  bool has_offsets;

 private:
  /// A block's groups share the fetching of a later header.
  static HWY_INLINE void prefetch_share(const BlockPanels& weight, const uint8_t* header, int group) {
    constexpr int64_t kBytesAhead = 1536;
    const int64_t share = weight.header_bytes * weight.format.group() >> weight.block_shift;
    for (int64_t byte = 0; byte < share; byte += kCacheLine)
      prefetch(header + kBytesAhead + group * share + byte);
  }

  /// A row of a header's float16 values, times the multipliers of that index if there are any.
  static HWY_INLINE void widen_row(const BlockPanels& weight, const uint8_t* header, const Float16* row,
                                   int index, float* HWY_RESTRICT to) {
    if (weight.format.multiplier_bits == 0) {
      for (int64_t n = 0; n < kPanelWidth; n += kLanes) store(load(row + n), to + n);
      return;
    }
    const BitPlanes planes = weight.multipliers;
    const uint8_t* bytes = header + weight.multipliers_start;
    const auto part = [&](BitPlanes::Place place, int64_t n) HWY_ATTR {
      const IntVec shifted =
          hn::Shr(load_bytes(bytes + place.byte * kPanelWidth + n), hn::Set(kInts, place.shift));
      return hn::And(shifted, hn::Set(kInts, place.mask));
    };
    const IntVec zero = hn::Set(kInts, weight.format.multiplier_zero());
    for (int64_t n = 0; n < kPanelWidth; n += kLanes) {
      IntVec multipliers = hn::Sub(part(planes.low(index), n), zero);
      if (planes.high_bits > 0)
        multipliers = hn::Add(multipliers, hn::ShiftLeft<4>(part(planes.high(index), n)));
      store(hn::Mul(load(row + n), hn::ConvertTo(kFloats, multipliers)), to + n);
    }
  }
};

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
