// The ops that take each token by itself.
#include "backends/gpu/kernels/norm.h"
#include "backends/gpu/launchers.h"
#include "core/op_rules.h"

namespace tercel::gpu {
namespace {

constexpr int kWarps = 8;

struct RowKernel {
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kBlocksPerProcessor = 4;
};

struct EmbedRow : RowKernel {
  using Params = EmbedParams;

  TERCEL_DEVICE static void run(const Params& params) {
    await_predecessor();
    const Embed& op = params.op;
    const int width = static_cast<int>(op.output.columns);
    const auto look_up = [&](const PackedWeight& table, int64_t row, int column) {
      return read_vector(element(table.data, table.dtype, row * table.padded_inputs()), table.dtype, column,
                         width);
    };
    const int32_t token = token_to_embed(op, block_index());
    void* output = element(op.output.data, op.output.dtype, block_index() * op.output.stride);
    for (int column = thread_index() * kVector; column < width; column += kThreads * kVector) {
      Vector x = look_up(params.table, token, column);
      if (op.position_table) {
        const Vector position = look_up(params.position_table, op.positions[block_index()], column);
        TERCEL_UNROLL
        for (int i = 0; i < kVector; ++i) x.at[i] += position.at[i];
      }
      write_vector(output, op.output.dtype, column, width, x);
    }
  }
};

struct NormalizeRow : RowKernel {
  using Params = Normalize;

  TERCEL_DEVICE static void run(const Params& op) {
    prefetch_norm(op.norm, static_cast<int>(op.input.columns), kThreads);
    await_predecessor();
    normalize_row(op, block_index(), {kWarps, shared_memory()});
  }
};

/// A warp takes one head of one token.
struct AppendHead : RowKernel {
  using Params = RotaryAppend;

  static constexpr int heads(const Params& op) { return op.shape.query_heads + 2 * op.shape.kv_heads; }

  TERCEL_DEVICE static void run(const Params& op) {
    await_predecessor();
    const int64_t index = int64_t{block_index()} * kWarps + warp_index();
    const int64_t row = index / heads(op);
    if (row >= op.qkv.rows) return;
    const int head = static_cast<int>(index % heads(op));
    const int kv_head = head - op.shape.query_heads;  // the keys', then the values'
    const bool is_value = kv_head >= op.shape.kv_heads;
    if (kv_head >= 0 && op.slots[row] < 0) return;

    const int size = op.shape.head_size;
    void* from = element(op.qkv.data, op.qkv.dtype, row * op.qkv.stride + head * size);
    const Heads& cache = is_value ? op.values : op.keys;
    const DType dtype = kv_head < 0 ? op.qkv.dtype : cache.dtype;
    void* to = kv_head < 0
                   ? from
                   : element(cache.data, dtype,
                             slot_offset(cache, op.page_size, op.slots[row], kv_head % op.shape.kv_heads));

    const Norm& norm = kv_head < 0 ? op.query_norm : op.key_norm;
    const bool is_normed = !is_value && norm.kind != Norm::Kind::none;
    const auto mean_of = [&](const auto& term) {
      float sum = 0;
      for (int c = lane_index(); c < size; c += kLanes) sum += term(read(from, op.qkv.dtype, c));
      return reduce_lanes(sum, Add{}) / static_cast<float>(size);
    };
    const float mean = is_normed && norm.kind == Norm::Kind::layer ? mean_of([](float x) { return x; }) : 0;
    const float variance = is_normed ? mean_of([&](float x) { return (x - mean) * (x - mean); }) : 1;
    const float factor = 1 / sqrtf(variance + norm.epsilon);
    const auto channel = [&](int c) {
      const float x = read(from, op.qkv.dtype, c);
      return is_normed ? (x - mean) * factor * norm.weight[c] + (norm.bias ? norm.bias[c] : 0) : x;
    };

    const int pairs = is_value ? 0 : op.rotary.size / 2;
    for (int i = lane_index(); i < pairs; i += kLanes) {
      const float* cosine = op.rotary.table + int64_t{op.positions[row]} * op.rotary.size + i;
      const int first = op.rotary.interleaved ? 2 * i : i;
      const int second = first + (op.rotary.interleaved ? 1 : pairs);
      const float a = channel(first);
      const float b = channel(second);
      write(to, dtype, first, a * *cosine - b * cosine[pairs]);
      write(to, dtype, second, b * *cosine + a * cosine[pairs]);
    }
    for (int c = 2 * pairs + lane_index(); c < size; c += kLanes) write(to, dtype, c, channel(c));
  }
};

}  // namespace

void launch_embed(Stream* stream, const EmbedParams& params) {
  launch<EmbedRow>({stream, params.op.output.rows}, params);
}

void launch_normalize(Stream* stream, const Normalize& op) {
  launch<NormalizeRow>({stream, op.output.rows, kWarps * sizeof(float)}, op);
}

void launch_rotary_append(Stream* stream, const RotaryAppend& op) {
  launch<AppendHead>({stream, ceil_div(op.qkv.rows * AppendHead::heads(op), kWarps)}, op);
}

}  // namespace tercel::gpu
