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

}  // namespace

void launch_embed(Stream* stream, const EmbedParams& params) {
  launch<EmbedRow>({stream, params.op.output.rows}, params);
}

void launch_normalize(Stream* stream, const Normalize& op) {
  launch<NormalizeRow>({stream, op.output.rows, kWarps * sizeof(float)}, op);
}

}  // namespace tercel::gpu
