// What follows a QKV GEMM whose queries and keys have an RMS norm, which its epilogue cannot apply: norm,
// rotation and the write to the cache. A thread takes one vector, and neighbouring lanes a head.
#include <bit>

#include "backends/gpu/kernels/collectives.h"
#include "backends/gpu/kernels/epilogue.h"

namespace tercel::gpu {
namespace {

struct NormedAppend {
  struct Params {
    RotaryAppend op;
    Divisor lanes;   ///< for a head: a power of two
    Divisor blocks;  ///< for a token
  };
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerProcessor = 8;
  static constexpr int kHalf = Epilogue::kWidth;

  /// The GEMM has seen its own predecessor finish, so everything but its results can be read at once. For
  /// the same reason attention may start, and fetch the older keys.
  TERCEL_DEVICE static void run(const Params& params) {
    release_successor();
    const RotaryAppend& op = params.op;
    const auto [query_heads, kv_heads, head_size] = op.shape;
    const int row = block_index() / params.blocks;
    const int index = block_index() % params.blocks * kThreads + thread_index();
    const int head = index / params.lanes;  // the queries', then the keys', then the values'
    const int channel = index % params.lanes * kVector;
    const bool exists = head < query_heads + 2 * kv_heads && channel < head_size;
    const bool is_query = head < query_heads;
    const bool is_value = head >= query_heads + kv_heads;
    const Norm& norm = is_query ? op.query_norm : op.key_norm;

    const int32_t slot = op.slots[row];
    Vector<> weights{};
    Vector<kHalf> cosines{1, 1, 1, 1};
    Vector<kHalf> sines{};
    if (exists && !is_value) weights = read_vector(norm.weight + channel, DType::float32, kWhole);
    if (!is_value && channel < op.rotary.size) {
      const int64_t entry = op.positions[row] * op.rotary.stride + channel / 2;
      cosines =
          read_vector<kHalf>(static_cast<const float*>(op.rotary.cosines) + entry, DType::float32, kWhole);
      sines = read_vector<kHalf>(static_cast<const float*>(op.rotary.sines) + entry, DType::float32, kWhole);
    }
    await_predecessor_only();

    const DType dtype = op.queries.dtype;
    void* own = static_cast<uint16_t*>(op.queries.data) + row * op.queries.token + head * head_size + channel;
    Vector<> x = exists ? read_vector(own, dtype, kWhole) : Vector<>{};
    const float factor = norm_factor(x, params.lanes.value(), head_size, norm.epsilon);
    if (!exists || (!is_query && slot < 0)) return;
    if (!is_value) {
      TERCEL_UNROLL
      for (int i = 0; i < kVector; i += 2) {
        const float a = x.at[i] * factor * weights.at[i];
        const float b = x.at[i + 1] * factor * weights.at[i + 1];
        x.at[i] = fmaf(a, cosines.at[i / 2], -b * sines.at[i / 2]);
        x.at[i + 1] = fmaf(b, cosines.at[i / 2], a * sines.at[i / 2]);
      }
    }
    if (is_query) return write_vector(own, dtype, kWhole, x);
    const Heads& cache = is_value ? op.value_cache : op.key_cache;
    store(cache,
          offset_in(cache, slot >> log2_of_power(op.pages.size), slot & (op.pages.size - 1),
                    head - query_heads - (is_value ? kv_heads : 0)) +
              channel,
          x);
  }

  TERCEL_DEVICE static float norm_factor(const Vector<>& x, int lanes, int size, float epsilon) {
    float squares = 0;
    TERCEL_UNROLL
    for (const float value : x.at) squares = fmaf(value, value, squares);
    TERCEL_LOOP
    for (int bit = 1; bit < lanes; bit *= 2)
      squares += bits_as<float>(shuffle_xor(bits_as<uint32_t>(squares), bit));
    return fast_rsqrt(fmaf(fast_reciprocal(static_cast<float>(size)), squares, epsilon));
  }

  TERCEL_DEVICE static void store(const Heads& cache, int64_t offset, Vector<> x) {
    if (cache.dtype != DType::float8)
      return write_vector(static_cast<uint16_t*>(cache.data) + offset, cache.dtype, kWhole, x);
    TERCEL_UNROLL
    for (float& value : x.at) value *= fast_reciprocal(cache.scale);
    TERCEL_UNROLL
    for (int i = 0; i < kVector; i += kHalf)
      Epilogue::write_codes(static_cast<uint8_t*>(cache.data) + offset + i,
                            {x.at[i], x.at[i + 1], x.at[i + 2], x.at[i + 3]});
  }
};

}  // namespace

void launch_normed_append(Stream* stream, const RotaryAppend& op) {
  const auto lanes = static_cast<int32_t>(std::bit_ceil(static_cast<uint32_t>(op.shape.head_size / kVector)));
  const int32_t blocks =
      ceil_div((op.shape.query_heads + 2 * op.shape.kv_heads) * lanes, NormedAppend::kThreads);
  launch<NormedAppend>({stream, int64_t{op.batch} * op.tokens * blocks}, {op, lanes, blocks});
}

}  // namespace tercel::gpu
