// The ops that take each token by itself.
#include "backends/gpu/kernels/norm.h"
#include "backends/gpu/launchers.h"
#include "core/op_rules.h"

namespace tercel::gpu {
namespace {

struct EmbedRow {
  using Params = EmbedParams;
  static constexpr int kThreads = 8 * kLanes;
  static constexpr int kBlocksPerProcessor = 4;

  TERCEL_DEVICE static void run(const Params& params) {
    await_predecessor();
    const Embed& op = params.op;
    const int width = static_cast<int>(op.output.columns);
    const auto look_up = [&](const PackedWeight& table, int64_t row, int column) {
      return read_vector(element(table.data, table.dtype, row * table.padded_inputs() + column), table.dtype,
                         width - column);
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
      write_vector(element(output, op.output.dtype, column), op.output.dtype, width - column, x);
    }
  }
};

struct NormalizeRows {
  using Params = NormalizeParams;
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kBlocksPerProcessor = 4;
  static constexpr int kHeld = 4;

  static constexpr int warps_for_row(const Normalize& op) {
    int warps = 1;
    while (warps < kWarps && warps * kLanes * kHeld * 4 < op.output.columns) warps *= 2;
    return warps;
  }

  TERCEL_DEVICE static void run(const Params& params) {
    const Normalize& op = params.op;

    const Team team{warps_for_row(op), shared_memory()};
    const NormRow::Held<kHeld> weights(op.norm.weight,
                                       params.is_plain ? static_cast<int>(op.input.columns) : 0, team);
    await_predecessor();
    const NormRow row(params, int64_t{block_index()} * (kWarps >> log2_of_power(team.warps)) + team.index(),
                      team);
    params.is_plain ? row.normalize_plain(weights) : row.normalize();
  }
};

}  // namespace

void launch_embed(Stream* stream, const EmbedParams& params) {
  launch<EmbedRow>({stream, params.op.output.rows}, params);
}

void launch_normalize(Stream* stream, const NormalizeParams& params) {
  const int rows_in_block = NormalizeRows::kWarps / NormalizeRows::warps_for_row(params.op);
  launch<NormalizeRows>({stream, ceil_div(params.op.output.rows, rows_in_block), NormRow::kScratchBytes},
                        params);
}

}  // namespace tercel::gpu
