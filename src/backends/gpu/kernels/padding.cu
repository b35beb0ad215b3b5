// Between padded and packed batches. A warp takes one row.
#include <functional>

#include "backends/gpu/kernels/collectives.h"
#include "backends/gpu/launchers.h"
#include "core/attention_rules.h"

namespace tercel::gpu {
namespace {

struct RowMover {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kBlocksPerProcessor = 4;

  TERCEL_DEVICE static int row() { return block_index() * kWarps + warp_index(); }

  /// A row that `from` does not have is zeros.
  TERCEL_DEVICE static void copy(const Matrix& from, int from_row, const Matrix& to, int to_row) {
    const int width = static_cast<int>(to.columns);
    const void* source = element(from.data, from.dtype, from_row * from.stride);
    void* target = element(to.data, to.dtype, to_row * to.stride);
    for (int column = lane_index() * kVector; column < width; column += kLanes * kVector) {
      write_vector(element(target, to.dtype, column), to.dtype, width - column,
                   read_vector(element(source, from.dtype, column), from.dtype,
                               from_row < from.rows ? width - column : 0));
    }
  }
};

struct PackRow : RowMover {
  using Params = RemovePadding;

  TERCEL_DEVICE static void run(const Params& op) {
    await_predecessor();
    if (row() >= op.padded.rows) return;
    const int width = static_cast<int>(op.padded.rows) / op.batch;
    const int sequence = row() / width;
    const int token = row() % width;
    int32_t before = 0;
    int32_t all = 0;
    int32_t longest = 0;
    for (int b = lane_index(); b < op.batch; b += kLanes) {
      const int32_t length = real_length(op, b);
      before += b < sequence ? length : 0;
      all += length;
      longest = std::max(longest, length);
    }
    before = reduce_lanes(before, std::plus{});
    all = reduce_lanes(all, std::plus{});
    longest = reduce_lanes(longest, [](int32_t a, int32_t b) { return std::max(a, b); });

    const int32_t length = real_length(op, sequence);
    const int32_t place = token < length ? before + token : all + row() - before - length;
    if (token < length && verify(place < op.packed.rows, op.status, Status::bad_length))
      copy(op.padded, row(), op.packed, place);
    if (lane_index() != 0) return;
    op.origins[place] = row();
    if (token == 0) op.starts[sequence] = before;
    if (row() == 0) op.starts[op.batch] = all;
    if (row() == 0 && op.longest) *op.longest = longest;
  }
};

struct PadRow : RowMover {
  using Params = RestorePadding;

  TERCEL_DEVICE static void run(const Params& op) {
    await_predecessor();
    if (row() >= op.padded.rows) return;
    const int32_t origin = op.origins[row()];
    if (verify(origin >= 0 && origin < op.padded.rows, op.status, Status::bad_page))
      copy(op.packed, row(), op.padded, origin);
  }
};

}  // namespace

void launch_padding(Stream* stream, const RemovePadding& op) {
  launch<PackRow>({stream, ceil_div(op.padded.rows, RowMover::kWarps)}, op);
}

void launch_padding(Stream* stream, const RestorePadding& op) {
  launch<PadRow>({stream, ceil_div(op.padded.rows, RowMover::kWarps)}, op);
}

}  // namespace tercel::gpu
