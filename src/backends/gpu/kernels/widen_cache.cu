// Copies sequences out of an FP8 cache, in 16 bits. A prefill reads each key hundreds of times, so expanding
// it once beforehand costs far less than doing so in attention's main loop.
#include "backends/gpu/kernels/fp8_cache.h"
#include "backends/gpu/launchers.h"
#include "core/attention_rules.h"

namespace tercel::gpu {
namespace {

/// A block takes some keys of one head, and their values.
template <class T>
struct WidenCache {
  using Params = WidenParams;
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerProcessor = 4;
  static constexpr int kKeys = 32;

  static constexpr int blocks_per_head(const Attention& op) {
    return std::max(ceil_div(op.key_extents.max_length, kKeys), 1);
  }

  TERCEL_DEVICE static void run(const Params& params) {
    const Attention& op = params.op;
    const int first = block_index() % blocks_per_head(op) * kKeys;
    const int head = block_index() / blocks_per_head(op) % op.shape.kv_heads;
    const int index = block_index() / blocks_per_head(op) / op.shape.kv_heads;
    await_predecessor();
    const AttentionSequence sequence(op, index);
    if (first == 0 && thread_index() == 0 && head == 0) params.lengths[index] = sequence.keys;

    const int vectors = op.shape.head_size / kVector;
    TERCEL_LOOP
    for (int i = thread_index(); i < std::min(sequence.keys - first, int{kKeys}) * vectors; i += kThreads) {
      const int key = first + i / vectors;
      const int channel = i % vectors * kVector;
      // The pages before a window may be gone.
      const bool is_seen = key >= sequence.visible(op.window, 0).begin;
      const Place place = is_seen ? sequence.key_place(op, key) : Place{};
      const auto read_codes = [&](const Heads& cache) {
        const auto* from =
            static_cast<const uint8_t*>(cache.data) + offset_in(cache, place.outer, place.token, head);
        return is_seen ? *reinterpret_cast<const Packet<uint32_t, 2>*>(from + channel)
                       : Packet<uint32_t, 2>{};
      };
      const auto write_values = [&](const Heads& to, const Packet<uint32_t>& values) {
        *reinterpret_cast<Packet<uint32_t>*>(static_cast<T*>(to.data) + offset_in(to, index, key, head) +
                                             channel) = values;
      };
      const Packet<uint32_t, 2> keys = read_codes(op.keys);
      const Packet<uint32_t, 2> values = read_codes(op.values);
      write_values(params.keys, CacheCodes<T>(op.keys).vector(keys));
      write_values(params.values, CacheCodes<T>(op.values).vector(values));
    }
  }
};

}  // namespace

void launch_widen_cache(Stream* stream, const WidenParams& params) {
  const Attention& op = params.op;
  with_half_type(params.keys.dtype, [&]<class T>(T) {
    launch<WidenCache<T>>(
        {stream, int64_t{op.batch} * op.shape.kv_heads * WidenCache<T>::blocks_per_head(op)}, params);
  });
}

}  // namespace tercel::gpu
