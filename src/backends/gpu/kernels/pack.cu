// From a `QuantizedMatrix` to this target's records. A block packs one strip.
#include "backends/gpu/kernels/formats.h"
#include "backends/gpu/launchers.h"

namespace tercel::gpu {
namespace {

template <Format kFormat>
struct PackStrip {
  using Order = CodeOrder<kFormat>;
  using Params = PackParams;
  static constexpr int kThreads = PackedWeight::kCodeBytes / 4;
  static constexpr int kBlocksPerProcessor = 4;
  static constexpr int kDepth = depth_of(kFormat);
  static constexpr int kCodesInWord = 2 * Order::kPairsInWord;

  TERCEL_DEVICE static void run(const Params& params) {
    await_predecessor();
    const PackedWeight& weight = params.weight;
    for (int chunk = 0; chunk < weight.chunks; ++chunk) {
      std::byte* record =
          weight.data + (int64_t{block_index()} * weight.chunks + chunk) * weight.record_bytes;
      reinterpret_cast<uint32_t*>(record)[thread_index()] = pack_word(params, chunk);
      if (thread_index() < weight.groups * kTile)
        pack_group(params, chunk, record + PackedWeight::kCodeBytes);
    }
  }

  TERCEL_DEVICE static uint32_t pack_word(const Params& params, int chunk) {
    uint32_t word = 0;
    TERCEL_UNROLL
    for (int code = 0; code < kCodesInWord; ++code) {
      const Coordinate at = Order::locate(thread_index(), code);
      const int output = block_index() * kTile + at.row;
      const int input = chunk * kDepth + at.column;
      if (output >= params.outputs || input >= params.inputs) continue;
      const uint32_t from = params.codes[input / kCodesInWord * params.outputs + output];
      word |= (from >> input % kCodesInWord * Order::kBits & ((1U << Order::kBits) - 1))
              << code * Order::kBits;
    }
    return word;
  }

  /// Padding keeps the scale that it was allocated with, which is 0.
  TERCEL_DEVICE static void pack_group(const Params& params, int chunk, std::byte* scales) {
    const PackedWeight& weight = params.weight;
    const int output = block_index() * kTile + thread_index() % kTile;
    const int input = chunk * kDepth + thread_index() / kTile * kDepth / weight.groups;
    if (output >= params.outputs || input >= params.inputs) return;
    const int64_t entry = input / params.group_size * params.outputs + output;
    const int place = thread_index() / kTile * kTile + Order::entry_of(thread_index() % kTile);
    const int raised =
        weight.expands_by_fma ? subnormal_place(place % Lanes::kRows, weight.dtype, weight.has_zeros) : 0;
    write(scales, weight.dtype, place,
          params.scales[entry] * static_cast<float>(weight.gain() / weight.unit / (1 << raised)));
    if (!weight.has_zeros) return;
    if constexpr (kFormat == Format::bytes) {
      reinterpret_cast<uint16_t*>(scales)[weight.groups * kTile + place] = params.zeros[entry];
    } else {
      write(scales, weight.dtype, weight.groups * kTile + place, params.zeros[entry]);
    }
  }
};

}  // namespace

void launch_pack(Stream* stream, const PackParams& params) {
  const Grid grid{stream, params.weight.strips};
  params.weight.format == Format::nibbles ? launch<PackStrip<Format::nibbles>>(grid, params)
                                          : launch<PackStrip<Format::bytes>>(grid, params);
}

}  // namespace tercel::gpu
