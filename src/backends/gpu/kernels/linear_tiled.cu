// The product for batches and prompts. A block takes a tile of rows by 128 outputs, and streams the records
// and the rows' inputs through one ring. Under split-K each split is a block, and the last of a
// tile's blocks to finish adds up their parts.
#include "backends/gpu/kernels/epilogue.h"
#include "backends/gpu/kernels/formats.h"

namespace tercel::gpu {
namespace {

template <class Weights, bool kTall>
class Tiled {
  static constexpr TiledShape shape() { return tiled_shape(kTall, kFamily); }
  static constexpr int kRows = shape().rows;
  static constexpr int kWarps = shape().warps;
  static constexpr int kStages = shape().stages;

 public:
  using Params = ProductParams;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kBlocksPerProcessor = kTall ? 2 : 4;
  static constexpr int kSharedBytes =
      shape().shared_bytes(PackedWeight::layout(Weights::kFormat, {}, 1, 1, 4, true));

  TERCEL_DEVICE static void run(const Params& params) {
    Tiled block(params);
    for (int i = 0; i < kStages - 1; ++i) block.fetch_weights(i);
    await_predecessor();
    for (int i = 0; i < kStages - 1; ++i) block.fetch_input(i);

    WarpSums sums;
    TERCEL_UNROLL
    for (int s = 0; s < kWarpStrips; ++s) {
      const Sums first = first_sums(params, block.first_output_ / kTile + strip(s), block.split_);
      TERCEL_UNROLL
      for (Sums& tile : sums[s]) tile = first;
    }
    Weights::with_reader(params.weight, [&]<class Reader>(Reader) {
      for (int i = 0; i < block.chunks_; ++i) {
        block.weight_copies_.land();
        await_copies<kStages - 2>(block.input_copies_);
        sync_block();
        block.fetch_weights(i + kStages - 1);
        block.fetch_input(i + kStages - 1);
        block.template multiply_chunk<Reader>(i, sums);
      }
    });
    sync_block();
    block.finish(sums);
  }

 private:
  using T = typename Weights::Value;
  using WarpSums = Sums[TiledShape::kStrips / kWarps][kRows / kTile];
  static constexpr int kWarpStrips = TiledShape::kStrips / kWarps;
  static constexpr int kInputStride = shared_stride(Weights::kDepth, kFamily);
  static constexpr int kVectors = Weights::kDepth / kVector;
  static constexpr int kRowsAtOnce = kThreads / kVectors;
  static constexpr int kOutputs = TiledShape::kOutputs;

  TERCEL_DEVICE explicit Tiled(const Params& params) : params_(params), weight_(params.weight) {
    const Divisor& splits = params.splits;
    split_ = block_in_order() % splits;
    const int row_tiles = ceil_div(static_cast<int>(params.op.output.rows), kRows);
    tile_ = block_in_order() / splits;
    first_row_ = tile_ % row_tiles * kRows;  // neighbouring blocks share their weights
    first_output_ = tile_ / row_tiles * kOutputs;
    rows_ = std::min(static_cast<int>(params.op.output.rows) - first_row_, int{kRows});
    first_chunk_ = first_chunk_of(split_, splits, weight_);
    chunks_ = first_chunk_of(split_ + 1, splits, weight_) - first_chunk_;
    TERCEL_UNROLL
    for (int s = 0; s < kWarpStrips; ++s) {
      streams_[s] = {weight_, std::min(first_output_ / kTile + strip(s), weight_.strips - 1), first_chunk_};
    }
  }

  TERCEL_DEVICE static int strip(int s) { return warp_index() * kWarpStrips + s; }

  /// A stage of the ring holds a record for each strip, and then the input.
  TERCEL_DEVICE std::byte* record(int chunk, int strip) const {
    const int stage_bytes = shape().stage_bytes(weight_);
    return shared_memory() + chunk % kStages * stage_bytes + strip * weight_.record_bytes;
  }
  TERCEL_DEVICE T* input(int chunk) const { return reinterpret_cast<T*>(record(chunk, TiledShape::kStrips)); }

  TERCEL_DEVICE void fetch_weights(int chunk) {
    TERCEL_UNROLL
    for (int s = 0; s < kWarpStrips; ++s)
      streams_[s].fetch_if(chunk < chunks_, weight_copies_, s * Weights::kCopies, weight_,
                           record(chunk, strip(s)));
  }

  TERCEL_DEVICE void fetch_input(int chunk) {
    const Matrix& matrix = params_.op.input;
    const int column = thread_index() % kVectors * kVector;
    const int k = (first_chunk_ + chunk) * Weights::kDepth + column;
    TERCEL_UNROLL
    for (int i = 0; i < kRows; i += kRowsAtOnce) {
      const int row = i + thread_index() / kVectors;
      if (chunk >= chunks_ || (kRowsAtOnce > kRows && row >= kRows)) continue;
      const T* from = static_cast<const T*>(matrix.data) + (first_row_ + row) * matrix.stride + k;
      input_copies_.start(i / kRowsAtOnce, input(chunk) + shared_offset(row, column, kInputStride), from,
                          row < rows_ && k < matrix.columns);
    }
    commit_copies();
  }

  template <class Reader>
  TERCEL_DEVICE void multiply_chunk(int chunk, WarpSums& sums) const {
    Reader readers[kWarpStrips];
    TERCEL_UNROLL
    for (int s = 0; s < kWarpStrips; ++s) readers[s] = {weight_, record(chunk, strip(s))};
    const T* inputs = input(chunk);
    TERCEL_UNROLL
    for (int step = 0; step < Weights::kDepth / kTile; ++step) {
      Operand<T> weights[kWarpStrips];
      TERCEL_UNROLL
      for (int s = 0; s < kWarpStrips; ++s) weights[s] = readers[s].step(step);
      TERCEL_UNROLL
      for (int r = 0; r < kRows / kTile; ++r) {
        const OperandY<T> rows = load_y(inputs + r * kTile * kInputStride, kInputStride, step * kTile);
        TERCEL_UNROLL
        for (int s = 0; s < kWarpStrips; ++s) multiply(sums[s][r], weights[s], rows);
      }
    }
  }

  TERCEL_DEVICE void store(const WarpSums& sums, float* to, int stride) const {
    TERCEL_UNROLL
    for (int s = 0; s < kWarpStrips; ++s) {
      TERCEL_UNROLL
      for (int r = 0; r < kRows / kTile; ++r) {
        for_each_sum(sums[s][r], [&](int output, int row, float sum) {
          if (r * kTile + row < rows_) to[(r * kTile + row) * stride + strip(s) * kTile + output] = sum;
        });
      }
    }
  }

  TERCEL_DEVICE void finish(const WarpSums& sums) const {
    constexpr int kPart = kRows * kOutputs;
    const SplitSpace& split = params_.split;
    const int splits = params_.splits.value();
    const bool is_whole = splits == 1;
    float* parts =
        is_whole ? reinterpret_cast<float*>(shared_memory()) : split.partials + tile_ * splits * kPart;
    const int stride = is_whole ? TiledShape::kSumStride : kOutputs;
    store(sums, parts + split_ * kPart, stride);
    sync_block();
    if (!is_whole &&
        !is_last_to_arrive(split.arrivals + tile_, splits, reinterpret_cast<int32_t*>(shared_memory())))
      return;

    OutputTile<kOutputs, kThreads>{first_row_, first_output_, thread_index()}.template finish<kTall ? 2 : 1>(
        params_, EpilogueForm::of(params_), {0, rows_}, [&](int row, int output) {
          return add_parts(splits, [&](int part) { return parts + part * kPart + row * stride + output; });
        });
  }

  const Params& params_;
  const PackedWeight& weight_;
  int tile_;
  int split_;
  int first_row_;
  int rows_;
  int first_output_;
  int first_chunk_;
  int chunks_;
  typename Weights::Stream streams_[kWarpStrips];
  Copies<kWarpStrips * Weights::kCopies> weight_copies_;
  Copies<ceil_div(kRows, kRowsAtOnce)> input_copies_;
};

}  // namespace

void launch_tiled(Stream* stream, const Plan& plan, const ProductParams& params) {
  const Grid grid{stream, plan.blocks, plan.shared_bytes};
  with_format(params.weight, [&](auto format) {
    using Weights = decltype(format);
    plan.kernel == Kernel::tall_tiles ? launch<Tiled<Weights, true>>(grid, params)
                                      : launch<Tiled<Weights, false>>(grid, params);
  });
}

}  // namespace tercel::gpu
