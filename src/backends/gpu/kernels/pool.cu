// Pooling. A block takes a slab of one sequence's columns, many rows at a time.
#include "backends/gpu/kernels/values.h"
#include "backends/gpu/launchers.h"
#include "core/op_rules.h"

namespace tercel::gpu {
namespace {

struct PoolSlab {
  using Params = Pool;
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerProcessor = 4;
  static constexpr int kSharedBytes = kThreads * sizeof(Vector<>);
  static constexpr int kAcross = 4;  // threads
  static constexpr int kDown = kThreads / kAcross;
  static constexpr int kColumns = kAcross * kVector;

  TERCEL_DEVICE static void run(const Params& op) {
    await_predecessor();
    const int width = static_cast<int>(op.output.columns);
    const int sequence = block_index() / ceil_div(width, kColumns);
    const int first = block_index() % ceil_div(width, kColumns) * kColumns;
    const int column = first + thread_index() % kAcross * kVector;
    const PooledRows rows(op, sequence);

    Vector<> mine;
    TERCEL_UNROLL
    for (float& value : mine.at) value = rows.nothing();
    for (int row = rows.begin + thread_index() / kAcross; row < rows.end && column < width; row += kDown) {
      const Vector x = read_vector(element(op.input.data, op.input.dtype, row * op.input.stride + column),
                                   op.input.dtype, width - column);
      TERCEL_UNROLL
      for (int i = 0; i < kVector; ++i) mine.at[i] = rows.combine(mine.at[i], x.at[i] * rows.weight(row));
    }
    auto* parts = reinterpret_cast<float*>(shared_memory());
    write_vector(parts + thread_index() * kVector, DType::float32, kWhole, mine);
    sync_block();

    if (thread_index() >= kColumns || first + thread_index() >= width) return;
    float pooled = rows.nothing();
    for (int i = 0; i < kDown; ++i) pooled = rows.combine(pooled, parts[i * kColumns + thread_index()]);
    write(op.output.data, op.output.dtype, sequence * op.output.stride + first + thread_index(), pooled);
  }
};

}  // namespace

void launch_pool(Stream* stream, const Pool& op) {
  launch<PoolSlab>(
      {stream, op.output.rows * ceil_div(op.output.columns, PoolSlab::kColumns), PoolSlab::kSharedBytes}, op);
}

}  // namespace tercel::gpu
