// From the canonical int4 form to this target's records. A block packs one strip.
#include "backends/gpu/kernels/formats.h"
#include "backends/gpu/launchers.h"

namespace tercel::gpu {
namespace {

struct PackStrip {
  using Params = PackParams;
  static constexpr int kThreads = PackedWeight::kCodeBytes / 4;
  static constexpr int kBlocksPerProcessor = 4;
  static constexpr int kDepth = depth_of(Format::int4);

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
    for (int nibble = 0; nibble < 8; ++nibble) {
      const Coordinate at = CodeOrder::locate(thread_index(), nibble);
      const int output = block_index() * kTile + at.row;
      const int input = chunk * kDepth + at.column;
      if (output >= params.outputs || input >= params.inputs) continue;
      word |= (params.codes[input / 8 * params.outputs + output] >> input % 8 * 4 & 15) << nibble * 4;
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
    const int place = thread_index() / kTile * kTile + CodeOrder::entry_of(thread_index() % kTile);
    const double gain = weight.expands_by_fma ? SubnormalCodes::gain_of(place % Lanes::kRows, weight) : 1;
    write(scales, weight.dtype, place, params.scales[entry] * static_cast<float>(gain));
    if (weight.has_zeros) write(scales, weight.dtype, weight.groups * kTile + place, params.zeros[entry]);
  }
};

}  // namespace

void launch_pack(Stream* stream, const PackParams& params) {
  launch<PackStrip>({stream, params.weight.strips}, params);
}

}  // namespace tercel::gpu
