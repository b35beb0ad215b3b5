// GGUF's block types. They differ in how their bits are laid out, which only `Block` knows, and all mean
//
//   weight = scale * (multiplier - multiplier_zero) * (value(code) - zero) + offset * offset_multiplier
//
// A block has one scale and perhaps an offset. Each of its groups may have multipliers, which are
// otherwise 1.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "core/portable.h"
#include "tercel/weights.h"

namespace tercel {

/// How a code stands for a value: as itself, or through a table of 16.
enum class CodeTable : uint8_t { none, nonlinear, fp4 };

/// The value of a 4-bit code, plus the table's zero. FP4's values are doubled, which makes them whole.
constexpr uint8_t look_up(CodeTable table, uint32_t code) {
  constexpr int kNonlinear[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  constexpr int kDoubledFp4[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return static_cast<uint8_t>(table == CodeTable::nonlinear ? 128 + kNonlinear[code]
                                                            : 16 + kDoubledFp4[code]);
}

/// The middle of the range of the values, which are never negative.
constexpr int middle_of(int bits, CodeTable table) {
  return table == CodeTable::nonlinear ? 128 : table == CodeTable::fp4 ? 16 : 1 << (bits - 1);
}

struct BlockFormat {
  int16_t weights = 0;  ///< in a block
  int16_t bytes = 0;
  uint8_t bits = 0;             ///< of a code
  uint8_t multiplier_bits = 0;  ///< 0 if there are no multipliers
  bool has_offset = false;
  CodeTable table = CodeTable::none;

  /// The weights in a group.
  static constexpr int group_for(int bits) { return bits < 4 || bits == 6 ? 16 : 32; }
  constexpr int group() const { return group_for(bits); }
  constexpr int groups() const { return weights / group(); }
  constexpr int zero() const { return has_offset ? 0 : middle_of(bits, table); }
  constexpr int multiplier_zero() const { return has_offset ? 0 : (1 << multiplier_bits) / 2; }
  /// Otherwise the scale is a float16.
  constexpr bool scale_is_exponent() const { return table == CodeTable::fp4; }
};

struct NamedBlockFormat {
  std::string_view name;
  BlockFormat format;
};

/// In the order of `BlockType`.
constexpr auto kBlockFormats = std::to_array<NamedBlockFormat>({
    {"Q4_0", {32, 18, 4}},
    {"Q4_1", {32, 20, 4, 0, true}},
    {"Q5_0", {32, 22, 5}},
    {"Q5_1", {32, 24, 5, 0, true}},
    {"Q8_0", {32, 34, 8}},
    {"Q2_K", {256, 84, 2, 4, true}},
    {"Q3_K", {256, 110, 3, 6}},
    {"Q4_K", {256, 144, 4, 6, true}},
    {"Q5_K", {256, 176, 5, 6, true}},
    {"Q6_K", {256, 210, 6, 8}},
    {"IQ4_NL", {32, 18, 4, 0, false, CodeTable::nonlinear}},
    {"IQ4_XS", {256, 136, 4, 6, false, CodeTable::nonlinear}},
    {"MXFP4", {32, 17, 4, 0, false, CodeTable::fp4}},
});

constexpr std::string_view name_of(BlockType type) { return kBlockFormats[static_cast<size_t>(type)].name; }
constexpr BlockFormat format_of(BlockType type) { return kBlockFormats[static_cast<size_t>(type)].format; }
constexpr std::optional<BlockType> block_type_named(std::string_view name) {
  const auto* found = std::ranges::find(kBlockFormats, name, &NamedBlockFormat::name);
  if (found == kBlockFormats.end()) return std::nullopt;
  return static_cast<BlockType>(found - kBlockFormats.begin());
}
constexpr int64_t row_bytes(BlockType type, int64_t inputs) {
  return inputs / format_of(type).weights * format_of(type).bytes;
}

/// Calls `f.template operator()<type>()`, so that `f` knows the type as a constant.
template <class F>
void with_block_type(BlockType type, const F& f) {
  [&]<size_t... kTypes>(std::index_sequence<kTypes...>) {
    ((static_cast<size_t>(type) == kTypes ? f.template operator()<static_cast<BlockType>(kTypes)>() : void()),
     ...);
  }
  (std::make_index_sequence<kBlockFormats.size()>());
}

/// Reads the fields of one block, on the host or on a GPU. Every field comes out unsigned.
class Block {
 public:
  TERCEL_PORTABLE Block(BlockType type, const std::byte* bytes)
      : type_(type), bytes_(reinterpret_cast<const uint8_t*>(bytes)) {}

  /// The codes of the weights from `first` on, which is a multiple of 4: four of them, a byte each.
  TERCEL_PORTABLE uint32_t codes(int first) const {
    const int run = first / 32;  // of 32 weights
    const int place = first % 32;
    switch (type_) {
      case BlockType::mxfp4: return nibbles(1, place);
      case BlockType::q4_0:
      case BlockType::iq4_nl: return nibbles(2, place);
      case BlockType::q4_1: return nibbles(4, place);
      case BlockType::q5_0: return nibbles(6, place) | bits_in_a_row(2, place) << 4;
      case BlockType::q5_1: return nibbles(8, place) | bits_in_a_row(4, place) << 4;
      case BlockType::q8_0: return fields<8>(2, 0, place) ^ 0x80808080;
      case BlockType::q2_k: return fields<2>(16, run, place);
      case BlockType::q3_k: return fields<2>(32, run, place) | fields<1>(0, run, place) << 2;
      case BlockType::q4_k: return fields<4>(16, run, place);
      case BlockType::q5_k: return fields<4>(48, run, place) | fields<1>(16, run, place) << 4;
      case BlockType::q6_k:  // the middle two of each four runs change places among the nibbles
        return fields<4>(0, (run & 4) | (run & 1) << 1 | (run & 2) >> 1, place) | fields<2>(128, run, place)
                                                                                      << 4;
      case BlockType::iq4_xs: return nibbles(8 + 16 * run, place);
    }
    return 0;
  }

  /// The bits of a float16, or an exponent e for a scale of 2^(e - 128).
  TERCEL_PORTABLE uint16_t scale() const {
    switch (type_) {
      case BlockType::mxfp4: return bytes_[0];
      case BlockType::q2_k: return half(80);
      case BlockType::q3_k: return half(108);
      case BlockType::q6_k: return half(208);
      default: return half(0);
    }
  }

  /// The bits of a float16. The K-quants store it negated.
  TERCEL_PORTABLE uint16_t offset() const {
    if (type_ == BlockType::q4_1 || type_ == BlockType::q5_1) return half(2);
    return half(type_ == BlockType::q2_k ? 82 : 2) ^ 0x8000;
  }

  TERCEL_PORTABLE uint32_t multiplier(int group) const {
    switch (type_) {
      case BlockType::q2_k: return bytes_[group] & 15;
      case BlockType::q3_k:
        return (bytes_[96 + group % 8] >> group / 8 * 4 & 15) | (bytes_[104 + group % 4] >> group / 4 * 2 & 3)
                                                                    << 4;
      case BlockType::q6_k: return bytes_[192 + group] ^ 0x80;
      case BlockType::iq4_xs:
        return (bytes_[4 + group / 2] >> group % 2 * 4 & 15) | (half(2) >> 2 * group & 3) << 4;
      default: return six_bits(group, 0);
    }
  }

  TERCEL_PORTABLE uint32_t offset_multiplier(int group) const {
    return type_ == BlockType::q2_k ? bytes_[group] >> 4 : six_bits(group, 4);
  }

 private:
  static constexpr uint32_t kEachByte = 0x01010101;

  TERCEL_PORTABLE uint16_t half(int at) const {
    return static_cast<uint16_t>(bytes_[at] | bytes_[at + 1] << 8);
  }
  TERCEL_PORTABLE uint32_t word(int at) const { return half(at) | uint32_t{half(at + 2)} << 16; }

  /// From 16 bytes, whose low nibbles come before their high ones.
  TERCEL_PORTABLE uint32_t nibbles(int at, int place) const {
    return word(at + place % 16) >> place / 16 * 4 & 15 * kEachByte;
  }

  /// From rows of 32 bytes, each of which holds a field of as many runs as fit.
  template <int kBits>
  TERCEL_PORTABLE uint32_t fields(int at, int run, int place) const {
    return word(at + run * kBits / 8 * 32 + place) >> run * kBits % 8 & ((1U << kBits) - 1) * kEachByte;
  }

  /// From a word with a bit for each weight. The product copies four bits to four bytes.
  TERCEL_PORTABLE uint32_t bits_in_a_row(int at, int place) const {
    return (word(at) >> place & 15) * 0x204081 & kEachByte;
  }

  /// The last four groups have a nibble each, and borrow the top two bits of the first four's bytes.
  TERCEL_PORTABLE uint32_t six_bits(int group, int which) const {
    const uint32_t first = bytes_[4 + which + group % 4];
    return group < 4 ? first & 63 : (bytes_[8 + group] >> which & 15) | first >> 6 << 4;
  }

  BlockType type_;
  const uint8_t* bytes_;
};

/// A block's scale as a number.
float scale_value(const BlockFormat& format, uint16_t stored);

/// Writes the weights of one output. Each is exact, or is rounded once.
void expand_row(const BlockMatrix& matrix, int64_t output, float* weights);

}  // namespace tercel
