// Turns a record of `Format::blocks` into operands. A group's scale and offset are rounded to 16 bits, and a
// weight is then one FMA from its code.
#pragma once

#include <bit>

#include "backends/gpu/kernels/code_plane.h"
#include "backends/gpu/kernels/expansions.h"

namespace tercel::gpu {

template <class T, int kBits, CodeTable kTable = CodeTable::none>
class BlockReader {
 public:
  /// With its groups' scales, a record takes too many registers to be held beside the next.
  static constexpr bool kHoldsRecord = false;

  BlockReader() = default;
  TERCEL_DEVICE BlockReader(const PackedWeight& weight, const std::byte* record) {
    low_.read(record);
    if constexpr (kHighBits > 0) high_.read(record + kLowBits * BlockRecord::kPlaneBytes);
    // Only some widths of code come in several types.
    const bool has_offsets = kBits == 2 || (kMayHaveOffsets && (kBits == 4 || weight.blocks.has_offset));
    zero_ = (kIntegerBase<Sum> + (has_offsets ? 0 : middle_of(kBits, kTable))) * kBothHalves;
    if (kSpan == 1 || weight.blocks.multiplier_bits > 0) {
      read_multiplied(record);
    } else {
      read_plain(record, has_offsets);
    }
  }

  TERCEL_DEVICE Operand<T> step(int step) const {
    Operand<T> weights;
    TERCEL_UNROLL
    for (int i = 0; i < Low::kPairsInStep; ++i) {
      const int slot = Lanes::row_slot(2 * i);
      const uint32_t scale = spread_half<T>(scales_[step / kSpan], slot);
      const uint32_t values = convert<Sum>(centred_values(step, i));
      weights.pairs[i] =
          kMayHaveOffsets ? multiply_add_pairs<T>(values, scale, spread_half<T>(offsets_[step / kSpan], slot))
                          : multiply_pairs<T>(values, scale);
    }
    return weights;
  }

 private:
  static constexpr int kLowBits = std::bit_floor(unsigned{kBits});
  static constexpr int kHighBits = kBits - kLowBits;
  static constexpr int kSpan = BlockFormat::group_for(kBits) / kTile;
  static constexpr int kSpans = BlockRecord::kDepth / kTile / kSpan;
  static constexpr bool kMayHaveOffsets = kTable == CodeTable::none && (kBits == 2 || kSpan == 2);
  static constexpr int kMultiplierBits = kBits == 2 ? 4 : kBits == 6 ? 8 : 6;

  using Low = CodePlane<kLowBits, BlockRecord::kDepth>;
  using High = CodePlane<std::max(kHighBits, 1), BlockRecord::kDepth>;
  /// The type in which a value is added to `kIntegerBase`. A table's values need more bits than bfloat16 has.
  using Sum = std::conditional_t<kTable == CodeTable::none, T, Float16>;

  template <class From>
  TERCEL_DEVICE static uint32_t convert(uint32_t pair) {
    const auto half = [&](int shift) {
      return widen_bits(static_cast<uint16_t>(pair >> shift), dtype_of<From>());
    };
    return std::is_same_v<From, T> ? pair : make_pair<T>(half(0), half(16));
  }

  /// This lane's entries of a row of a record.
  template <class Mine>
  TERCEL_DEVICE static uint32_t entries(const std::byte* rows, int row) {
    constexpr int kEntryBytes = sizeof(Mine) / Lanes::kRows;
    return read_shared<Mine>(rows + (row * kTile + entry_of(Lanes::row(lane_index(), 0))) * kEntryBytes);
  }

  TERCEL_DEVICE void read_plain(const std::byte* record, bool has_offsets) {
    const BlockRecord layout{{.bits = kBits, .has_offset = has_offsets}};
    TERCEL_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      scales_[span] = convert<Float16>(entries<Entries>(record + layout.scales_start(), span));
      offsets_[span] =
          has_offsets ? convert<Float16>(entries<Entries>(record + layout.offsets_start(), span)) : 0;
    }
  }

  /// Where a width's types have multipliers, either all of them have offsets or none does.
  TERCEL_DEVICE void read_multiplied(const std::byte* record) {
    using Bytes = std::conditional_t<Lanes::kRows == 2, uint16_t, uint8_t>;
    constexpr BlockRecord kLayout{
        {.bits = kBits, .multiplier_bits = kMultiplierBits, .has_offset = kMayHaveOffsets}};
    constexpr uint32_t kMask = kLayout.shares_multiplier_bytes() ? 0x0f0f : 0xffff;
    const auto times = [&](uint32_t halves, uint32_t bytes) {
      constexpr uint32_t kBase = kIntegerBase<Float16> * kBothHalves;
      constexpr uint32_t kZero = kBase + kLayout.format.multiplier_zero() * kBothHalves;
      const uint32_t multipliers =
          subtract_pairs<Float16>(permute_bytes(bytes & kMask, kBase, 0x5150), kZero);
      return convert<Float16>(multiply_pairs<Float16>(halves, multipliers));
    };
    const uint32_t scale = entries<Entries>(record + kLayout.scales_start(), 0);
    const uint32_t offset = kMayHaveOffsets ? entries<Entries>(record + kLayout.offsets_start(), 0) : 0;
    TERCEL_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      const int group = place_of_span<kSpan>(span);
      scales_[span] = times(scale, entries<Bytes>(record + kLayout.multipliers_start(), group));
      if constexpr (kMayHaveOffsets) {
        const uint32_t bytes = entries<Bytes>(record + kLayout.offset_multipliers_start(), group);
        offsets_[span] = times(offset, kLayout.shares_multiplier_bytes() ? bytes >> 4 : bytes);
      }
    }
  }

  /// A pair of values, less their zero. In float16, every other pair of nibbles needs no shift of its own, as
  /// in `OffsetInt4`; their types all have offsets, and so no zero.
  TERCEL_DEVICE uint32_t centred_values(int step, int index) const {
    if constexpr (kBits == 4 && kTable == CodeTable::none && std::is_same_v<T, Float16>) {
      if (const auto [word, place] = low_.pair(step, index); place % 2 == 1) {
        constexpr uint32_t kBase = 0x5400 * kBothHalves;
        return subtract_pairs<T>(mask_and_set(word >> 4 * (place - 1), 0xf0 * kBothHalves, kBase), kBase);
      }
    }
    return subtract_pairs<Sum>(raised_values(step, index), zero_);
  }

  /// A pair of values, each plus `kIntegerBase`.
  TERCEL_DEVICE uint32_t raised_values(int step, int index) const {
    constexpr uint32_t kBase = kIntegerBase<Sum> * kBothHalves;
    const auto [word, place] = low_.pair(step, index);
    if constexpr (kTable != CodeTable::none) {
      const uint32_t both =
          permute_bytes(look_up_four(word), look_up_four(word >> 16), place | (4 + place) << 8);
      return mask_and_set(both, 0xff * kBothHalves, kBase);
    } else {
      uint32_t values = mask_and_set(word >> kLowBits * place, ((1U << kLowBits) - 1) * kBothHalves, kBase);
      if constexpr (kHighBits > 0) {
        const auto high = high_.pair(step, index);
        const int down = kHighBits * high.place - kLowBits;
        values = mask_and_set(down >= 0 ? high.word >> down : high.word << -down,
                              ((1U << kHighBits) - 1) * kBothHalves << kLowBits, values);
      }
      return values;
    }
  }

  template <uint32_t kFirst>
  static constexpr uint32_t kTableWord =
      look_up(kTable, kFirst) | look_up(kTable, kFirst + 1) << 8 |
      look_up(kTable, kFirst + 2) << 16 | uint32_t{look_up(kTable, kFirst + 3)} << 24;

  /// Each half of the table answers for all four nibbles, and their top bits then choose.
  TERCEL_DEVICE static uint32_t look_up_four(uint32_t nibbles) {
    return permute_bytes(permute_bytes(kTableWord<0>, kTableWord<4>, nibbles),
                         permute_bytes(kTableWord<8>, kTableWord<12>, nibbles),
                         mask_and_set(nibbles >> 1, 0x4444, 0x3210));
  }

  Low low_;
  High high_;
  uint32_t zero_;
  uint32_t scales_[kSpans];
  uint32_t offsets_[kSpans];
};

}  // namespace tercel::gpu
