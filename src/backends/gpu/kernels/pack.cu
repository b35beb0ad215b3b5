// From a `QuantizedMatrix` or a `BlockMatrix` to this target's records. A block of threads packs one strip.
#include "backends/gpu/kernels/formats.h"
#include "backends/gpu/launchers.h"

namespace tercel::gpu {
namespace {

/// One record, and the matrix that it is packed from. Padding keeps the zeros that it was allocated with.
class RecordPacker {
 public:
  static constexpr int kThreads = 256;

  TERCEL_DEVICE RecordPacker(const PackParams& params, int chunk)
      : params_(params),
        weight_(params.weight),
        first_input_(chunk * depth_of(weight_.format)),
        record_(weight_.data + (int64_t{block_index()} * weight_.chunks + chunk) * weight_.record_bytes) {}

  TERCEL_DEVICE void pack() const {
    if (weight_.format == Format::blocks) return pack_blocks();
    weight_.format == Format::nibbles ? pack_plane<4, depth_of(Format::nibbles)>(0)
                                      : pack_plane<8, depth_of(Format::bytes)>(0);
    for_my_entry(weight_.groups, [&](int place, int output, int input) { pack_group(place, output, input); });
  }

 private:
  TERCEL_DEVICE bool exists(int output, int input) const {
    return output < params_.outputs && input < params_.inputs;
  }

  TERCEL_DEVICE Block block_at(int output, int input) const {
    const BlockFormat& format = weight_.blocks;
    const int64_t index = (output * params_.inputs + input) >> log2_of_power(format.weights);
    return {params_.block_type, params_.blocks + index * format.bytes};
  }
  TERCEL_DEVICE int place_in_block(int input) const { return input & (weight_.blocks.weights - 1); }

  /// In the lowest bits.
  TERCEL_DEVICE uint32_t code_at(int output, int input) const {
    if (params_.blocks) return block_at(output, input).codes(place_in_block(input) & ~3) >> input % 4 * 8;
    const int bit = input * code_bits(weight_.code_type);
    return params_.codes[bit / 32 * params_.outputs + output] >> bit % 32;
  }

  /// The plane holds `kBits` of each code, from `first_bit` up.
  template <int kBits, int kDepth>
  TERCEL_DEVICE void pack_plane(int first_bit) const {
    using Plane = CodePlane<kBits, kDepth>;
    static_assert(Plane::kWords <= kThreads);
    if (thread_index() >= Plane::kWords) return;
    uint32_t word = 0;
    TERCEL_LOOP
    for (int code = 0; code < 2 * Plane::kPairsInWord; ++code) {
      const Coordinate at = Plane::locate(thread_index(), code);
      const int output = block_index() * kTile + at.row;
      const int input = first_input_ + at.column;
      if (exists(output, input))
        word |= (code_at(output, input) >> first_bit & ((1U << kBits) - 1)) << code * kBits;
    }
    reinterpret_cast<uint32_t*>(record_ + first_bit * BlockRecord::kPlaneBytes)[thread_index()] = word;
  }

  /// Calls `f(place, output, input)` if this thread has an entry among so many rows, which share the inputs.
  template <class F>
  TERCEL_DEVICE void for_my_entry(int rows, const F& f) const {
    const int row = thread_index() / kTile;
    const int output = block_index() * kTile + thread_index() % kTile;
    const int input = first_input_ + row * depth_of(weight_.format) / rows;
    if (row < rows && exists(output, input)) f(row * kTile + entry_of(thread_index() % kTile), output, input);
  }

  TERCEL_DEVICE void pack_group(int place, int output, int input) const {
    const int64_t entry = input / params_.group_size * params_.outputs + output;
    const float scale = params_.blocks ? scale_of(block_at(output, input)) : params_.scales[entry];
    const int raised =
        weight_.expands_by_fma ? subnormal_place(place % Lanes::kRows, weight_.dtype, weight_.has_zeros) : 0;
    std::byte* scales = record_ + PackedWeight::kCodeBytes;
    write(scales, weight_.dtype, place,
          scale * static_cast<float>(weight_.gain() / weight_.unit / (1 << raised)));
    if (!weight_.has_zeros) return;
    if (weight_.format == Format::bytes) {
      reinterpret_cast<uint16_t*>(scales)[weight_.groups * kTile + place] = params_.zeros[entry];
    } else {
      write(scales, weight_.dtype, weight_.groups * kTile + place, params_.zeros[entry]);
    }
  }

  /// For MXFP4, that of its true values, and not of the doubled ones.
  TERCEL_DEVICE float scale_of(const Block& block) const {
    return weight_.blocks.scale_is_exponent() ? bits_as<float>(uint32_t{block.scale()} << 23)
                                              : widen_bits(block.scale(), DType::float16);
  }

  TERCEL_DEVICE void pack_blocks() const {
    constexpr int kDepth = BlockRecord::kDepth;
    const BlockRecord layout{weight_.blocks};
    const BlockFormat& format = layout.format;
    const int low_bits = format.bits < 4 ? 2 : 4;
    low_bits == 2 ? pack_plane<2, kDepth>(0) : pack_plane<4, kDepth>(0);
    if (format.bits == low_bits + 1) pack_plane<1, kDepth>(low_bits);
    if (format.bits == low_bits + 2) pack_plane<2, kDepth>(low_bits);

    for_my_entry(layout.scales(), [&](int place, int output, int input) {
      const auto halves = [&](int start) { return reinterpret_cast<uint16_t*>(record_ + start); };
      halves(layout.scales_start())[place] = block_at(output, input).scale();
      if (format.has_offset) halves(layout.offsets_start())[place] = block_at(output, input).offset();
    });
    if (format.multiplier_bits == 0) return;
    for_my_entry(layout.groups(), [&](int place, int output, int input) {
      const Block block = block_at(output, input);
      const int group = place_in_block(input) / format.group();
      auto* bytes = reinterpret_cast<uint8_t*>(record_) + place;
      bytes[layout.multipliers_start()] = static_cast<uint8_t>(block.multiplier(group));
      if (format.has_offset)
        bytes[layout.offset_multipliers_start()] |= block.offset_multiplier(group)
                                                    << (layout.shares_multiplier_bytes() ? 4 : 0);
    });
  }

  const PackParams& params_;
  const PackedWeight& weight_;
  int first_input_;
  std::byte* record_;
};

struct PackStrip {
  using Params = PackParams;
  static constexpr int kThreads = RecordPacker::kThreads;
  static constexpr int kBlocksPerProcessor = 2;

  TERCEL_DEVICE static void run(const Params& params) {
    await_predecessor();
    TERCEL_LOOP
    for (int chunk = 0; chunk < params.weight.chunks; ++chunk) RecordPacker(params, chunk).pack();
  }
};

}  // namespace

void launch_pack(Stream* stream, const PackParams& params) {
  launch<PackStrip>({stream, params.weight.strips}, params);
}

}  // namespace tercel::gpu
