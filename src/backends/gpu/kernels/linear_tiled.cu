// The product for batches and prompts. A block takes a tile of rows by 128 outputs, and streams the records
// and the rows' inputs through one ring. When there are too few tiles to fill the device, several blocks
// split a tile's inputs, and the last of them to finish adds up their parts.
#include "backends/gpu/kernels/epilogue.h"
#include "backends/gpu/kernels/formats.h"

namespace tercel::gpu {
namespace {

template <class Weights, bool kTall>
class Tiled {
  static constexpr TiledShape shape() { return kTall ? TiledShape{kTallTile} : TiledShape{kShortTile}; }
  static constexpr int kRows = shape().rows;
  static constexpr int kWarps = shape().warps;
  static constexpr int kStages = shape().stages;

 public:
  using Params = ProductParams;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kBlocksPerProcessor = kTall ? 2 : 4;

  TERCEL_DEVICE static void run(const Params& params) {
    Tiled block(params);
    for (int i = 0; i < kStages - 1; ++i) block.fetch_weights(i);
    await_predecessor();
    for (int i = 0; i < kStages - 1; ++i) block.fetch_input(i);

    Sums sums[kWarpStrips][kRows / kTile] = {};
    for (int i = 0; i < block.chunks_; ++i) {
      await_copies<kStages - 2>();
      sync_block();
      block.fetch_weights(i + kStages - 1);
      block.fetch_input(i + kStages - 1);
      block.multiply_chunk(i, sums);
    }
    sync_block();
    block.finish(sums);
  }

 private:
  using T = typename Weights::Value;
  using WarpSums = Sums[TiledShape::kStrips / kWarps][kRows / kTile];
  static constexpr int kWarpStrips = TiledShape::kStrips / kWarps;
  static constexpr int kInputStride = Weights::kDepth + kVector;
  static constexpr int kOutputs = TiledShape::kOutputs;

  TERCEL_DEVICE explicit Tiled(const Params& params) : params_(params), weight_(params.weight) {
    const int splits = params.split.splits;
    const int split = block_index() % splits;
    const int row_tiles = ceil_div(static_cast<int>(params.op.output.rows), kRows);
    tile_ = block_index() / splits;
    first_row_ = tile_ % row_tiles * kRows;  // neighbouring blocks share their weights
    first_output_ = tile_ / row_tiles * kOutputs;
    rows_ = std::min(static_cast<int>(params.op.output.rows) - first_row_, int{kRows});
    first_chunk_ = split * weight_.chunks / splits;
    chunks_ = (split + 1) * weight_.chunks / splits - first_chunk_;
    TERCEL_UNROLL
    for (int s = 0; s < kWarpStrips; ++s) {
      streams_[s] = {weight_, std::min(first_output_ / kTile + strip(s), weight_.strips - 1), first_chunk_};
    }
  }

  TERCEL_DEVICE static int strip(int s) { return warp_index() * kWarpStrips + s; }

  /// A stage of the ring holds a record for each strip, and then the input.
  TERCEL_DEVICE std::byte* record(int chunk, int strip) const {
    const int stage_bytes = TiledShape{kRows, kWarps, kStages}.stage_bytes(weight_);
    return shared_memory() + chunk % kStages * stage_bytes + strip * weight_.record_bytes();
  }
  TERCEL_DEVICE T* input(int chunk) const { return reinterpret_cast<T*>(record(chunk, TiledShape::kStrips)); }

  TERCEL_DEVICE void fetch_weights(int chunk) {
    if (chunk >= chunks_) return;
    TERCEL_UNROLL
    for (int s = 0; s < kWarpStrips; ++s) streams_[s].fetch(weight_, record(chunk, strip(s)));
  }

  TERCEL_DEVICE void fetch_input(int chunk) const {
    constexpr int kVectors = Weights::kDepth / kVector;
    constexpr int kRowsAtOnce = kThreads / kVectors;
    const Matrix& matrix = params_.op.input;
    const int column = thread_index() % kVectors * kVector;
    const int k = (first_chunk_ + chunk) * Weights::kDepth + column;
    TERCEL_UNROLL
    for (int i = 0; i < kRows; i += kRowsAtOnce) {
      const int row = i + thread_index() / kVectors;
      if (chunk >= chunks_ || (kRowsAtOnce > kRows && row >= kRows)) continue;
      const T* from = static_cast<const T*>(matrix.data) + (first_row_ + row) * matrix.stride + k;
      copy_async(input(chunk) + row * kInputStride + column, from, row < rows_ && k < matrix.columns);
    }
    commit_copies();
  }

  TERCEL_DEVICE void multiply_chunk(int chunk, WarpSums& sums) const {
    typename Weights::Reader readers[kWarpStrips];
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
        const Operand<T> rows = load_y(inputs + r * kTile * kInputStride + step * kTile, kInputStride);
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

  /// Brings the tile's whole sums together in shared memory. Returns false if that falls to another block.
  TERCEL_DEVICE bool gather(const WarpSums& sums, float* whole) const {
    const SplitSpace& split = params_.split;
    if (split.splits == 1) {
      store(sums, whole, TiledShape::kSumStride);
      return true;
    }
    constexpr int kPart = kRows * kOutputs;
    store(sums, split.partials + block_index() * kPart, kOutputs);
    auto* flag = reinterpret_cast<int32_t*>(whole + kRows * TiledShape::kSumStride);
    if (!is_last_to_arrive(split.arrivals + tile_, split.splits, flag)) return false;

    constexpr int kAtOnce = 4;
    const auto* parts = reinterpret_cast<const Packet<float>*>(split.partials + tile_ * split.splits * kPart);
    for (int i = thread_index(); i < rows_ * kOutputs / 4; i += kThreads) {
      Packet<float> total{};
      for (int first = 0; first < split.splits; first += kAtOnce) {
        Packet<float> loaded[kAtOnce] = {};
        TERCEL_UNROLL
        for (int j = 0; j < kAtOnce; ++j) {
          if (first + j < split.splits) loaded[j] = parts[(first + j) * (kPart / 4) + i];
        }
        TERCEL_UNROLL
        for (int j = 0; j < kAtOnce * 4; ++j) total.at[j % 4] += loaded[j / 4].at[j % 4];
      }
      *reinterpret_cast<Packet<float>*>(whole + i * 4 / kOutputs * TiledShape::kSumStride +
                                        i * 4 % kOutputs) = total;
    }
    return true;
  }

  TERCEL_DEVICE void finish(const WarpSums& sums) const {
    auto* whole = reinterpret_cast<float*>(shared_memory());
    if (!gather(sums, whole)) return;
    sync_block();

    constexpr int kRowsAtOnce = kThreads / (kOutputs / 2);
    const int output = thread_index() % (kOutputs / 2) * 2;
    for (int row = thread_index() / (kOutputs / 2); row < rows_; row += 2 * kRowsAtOnce) {
      // Two rows at a time, so that their reads overlap.
      const Epilogue epilogues[] = {{params_, first_row_ + row, first_output_ + output},
                                    {params_, first_row_ + row + kRowsAtOnce, first_output_ + output}};
      TERCEL_UNROLL
      for (int i = 0; i < 2; ++i) {
        const float* pair = whole + (row + i * kRowsAtOnce) * TiledShape::kSumStride + output;
        epilogues[i].finish(params_, pair[0], pair[1]);
      }
    }
  }

  const Params& params_;
  const PackedWeight& weight_;
  int tile_;
  int first_row_;
  int rows_;
  int first_output_;
  int first_chunk_;
  int chunks_;
  typename Weights::Stream streams_[kWarpStrips];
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
