// The product for decoding, whose time is that of reading the weights once.
//
// A block takes some whole strips, which are one run of records, and each warp streams an equal share of that
// run through a ring of its own, so the main loop has no block barrier. The rings fill while the previous
// kernel still runs. The block norms the input for itself, and adds up its warps' sums at the end.
#include "backends/gpu/kernels/epilogue.h"
#include "backends/gpu/kernels/formats.h"
#include "backends/gpu/kernels/norm.h"

namespace tercel::gpu {
namespace {

template <class Weights>
class FewRows {
 public:
  using Params = ProductParams;
  static constexpr int kWarps = FewRowsShape::kWarps;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kBlocksPerProcessor = 2;  // its own, and the next kernel's

  TERCEL_DEVICE static void run(const Params& params) {
    FewRows block(params);
    for (int stage = 0; stage < kStages; ++stage) block.fetch(block.first_record_ + stage, stage);
    prefetch_norm(params.op.norm, static_cast<int>(params.op.input.columns), kThreads);
    await_predecessor();

    block.stage_input();
    block.multiply_records();
    sync_block();
    for (int item = thread_index(); item < block.items(); item += kThreads) block.finish(item);
  }

 private:
  using T = typename Weights::Value;
  static constexpr int kStages = FewRowsShape::stages(Weights::kFormat);
  static constexpr int kPairs = kTile / 2;

  TERCEL_DEVICE explicit FewRows(const Params& params)
      : params_(params),
        weight_(params.weight),
        rows_(static_cast<int>(params.op.output.rows)),
        shape_(weight_, rows_, params.strips_per_block),
        first_strip_(block_index() * params.strips_per_block),
        strips_(std::min(params.strips_per_block, weight_.strips - first_strip_)),
        share_(ceil_div(strips_ * weight_.chunks, kWarps)),
        first_record_(warp_index() * share_),
        end_record_(std::min(first_record_ + share_, strips_ * weight_.chunks)),
        stream_(weight_, first_strip_ + first_record_ / weight_.chunks, first_record_ % weight_.chunks) {}

  TERCEL_DEVICE std::byte* ring(int stage) const {
    return shared_memory() + (warp_index() * kStages + stage) * weight_.record_bytes();
  }
  TERCEL_DEVICE T* input() const { return reinterpret_cast<T*>(shared_memory() + shape_.input_offset); }

  /// A warp's sums for a strip, [rows, 16]. Strips and warps both only advance, so no two meet in one place.
  TERCEL_DEVICE float* sums(int strip, int warp) const {
    return reinterpret_cast<float*>(shared_memory() + shape_.sums_offset) + (strip + warp) * rows_ * kTile;
  }

  TERCEL_DEVICE void fetch(int record, int stage) {
    if (record < end_record_) stream_.fetch(weight_, ring(stage));
    commit_copies();
  }

  TERCEL_DEVICE void stage_input() const {
    const Linear& op = params_.op;
    const int width = weight_.padded_inputs();
    if (params_.input_is_ready) {
      for (int row = 0; row < rows_; ++row) {
        const T* from = static_cast<const T*>(op.input.data) + row * op.input.stride;
        for (int k = thread_index() * kVector; k < width; k += kThreads * kVector) {
          copy_async(input() + row * shape_.input_stride + k, from + k, k < op.input.columns);
        }
      }
      commit_copies();
      await_copies<0>();
    } else {
      const Team team{kWarps / rows_, sums(0, 0)};
      const Matrix staged{input(), weight_.dtype, rows_, width, shape_.input_stride};
      normalize_row({op.input, op.rows, op.norm, staged}, team.index(), team);
    }
    sync_block();
  }

  TERCEL_DEVICE void multiply_records() {
    int strip = first_record_ / weight_.chunks;
    int chunk = first_record_ % weight_.chunks;
    int stage = 0;
    for (int record = first_record_; record < end_record_; ++strip, chunk = 0) {
      Sums chains[2] = {};  // two, so that a product need not wait for the last
      for (; chunk < weight_.chunks && record < end_record_; ++chunk, ++record) {
        await_copies<kStages - 1>();
        sync_warp();
        typename Weights::Reader reader(weight_, ring(stage));
        TERCEL_UNROLL
        for (int step = 0; step < Weights::kDepth / kTile; ++step) {
          const T* x = input() + chunk * Weights::kDepth + step * kTile;
          multiply_few(chains[step % 2], reader.step(step), load_few(x, shape_.input_stride, rows_));
        }
        sync_warp();
        fetch(record + kStages, stage);
        stage = stage + 1 == kStages ? 0 : stage + 1;
      }
      TERCEL_UNROLL
      for (int v = 0; v < Lanes::kValues; ++v) chains[0].values[v] += chains[1].values[v];
      for_each_sum(chains[0], [&](int output, int row, float sum) {
        if (row < FewRowsShape::kMaxRows && row < rows_)
          sums(strip, warp_index())[row * kTile + output] = sum;
      });
    }
  }

  // An item is a pair of outputs in a row.
  TERCEL_DEVICE int items() const { return strips_ * kPairs * rows_; }

  TERCEL_DEVICE void finish(int item) const {
    const int row = item / (strips_ * kPairs);
    const int strip = item / kPairs % strips_;
    const Epilogue epilogue(params_, row, (first_strip_ + strip) * kTile + item % kPairs * 2);
    float first = 0;
    float second = 0;
    for (int warp = strip * weight_.chunks / share_; warp * share_ < (strip + 1) * weight_.chunks; ++warp) {
      const float* pair = sums(strip, warp) + row * kTile + item % kPairs * 2;
      first += pair[0];
      second += pair[1];
    }
    epilogue.finish(params_, first, second);
  }

  const Params& params_;
  const PackedWeight& weight_;
  int rows_;
  FewRowsShape shape_;
  int first_strip_;
  int strips_;
  int share_;  ///< records for each warp
  int first_record_;
  int end_record_;
  typename Weights::Stream stream_;
};

}  // namespace

void launch_few_rows(Stream* stream, const Plan& plan, const ProductParams& params) {
  with_format(params.weight, [&](auto format) {
    launch<FewRows<decltype(format)>>({stream, plan.blocks, plan.shared_bytes}, params);
  });
}

}  // namespace tercel::gpu
