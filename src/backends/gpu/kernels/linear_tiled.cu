// The product for batches and prompts. A block takes a tile of rows by 128 outputs, and streams the records
// and the rows' inputs through one ring. Under split-K each split is a block, and the last of a
// tile's blocks to finish adds up their parts.
//
// For experts, a tile's rows are pairs of one expert, which are gathered on their way in and scattered on
// their way out.
#include "backends/gpu/kernels/expert_epilogue.h"
#include "backends/gpu/kernels/expert_tiles.h"
#include "backends/gpu/kernels/formats.h"

namespace tercel::gpu {
namespace {

struct TiledParams {
  ProductParams product;
  ExpertProjection experts;
};

/// A block's share of a product.
struct TilePlace {
  /// Neighbouring blocks share their weights.
  TERCEL_DEVICE static TilePlace in_matrix(const ProductParams& params, int tile_rows) {
    const auto rows = static_cast<int>(params.op.output.rows);
    const int row_tiles = ceil_div(rows, tile_rows);
    const int tile = block_in_order() / params.splits;
    const int first_row = tile % row_tiles * tile_rows;
    const int first_output = tile / row_tiles * TiledShape::kOutputs;
    return {first_row, std::min(rows - first_row, tile_rows), first_output, first_output / kTile};
  }

  /// Neighbouring blocks share their inputs. Any tiles that are left over come last.
  TERCEL_DEVICE static TilePlace among_experts(const ExpertProjection& experts) {
    const int across = ceil_div(experts.strips, TiledShape::kStrips);
    const ExpertTile tile = ExpertTiles(experts)[block_in_order() / across];
    const int strip = block_in_order() % across * TiledShape::kStrips;
    return {tile.first, tile.rows, strip * kTile, tile.expert * experts.strips + strip};
  }

  int first_row;  ///< for experts, among the sorted members
  int rows;
  int first_output;  ///< for experts, within one
  int first_strip;
};

template <class Weights, bool kTall>
class Tiled {
  static constexpr TiledShape shape() { return tiled_shape(kTall, kFamily); }
  static constexpr int kRows = shape().rows;
  static constexpr int kWarps = shape().warps;
  static constexpr int kStages = shape().stages;

 public:
  using Params = TiledParams;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kBlocksPerProcessor = kTall ? 2 : Weights::kFormat == Format::blocks ? 3 : 4;
  static constexpr int kSharedBytes =
      shape().shared_bytes(PackedWeight::layout(Weights::kFormat, {}, 1, 1, 4, true));

  TERCEL_DEVICE static void run(const Params& both) {
    const ProductParams& params = both.product;
    const bool has_experts = both.experts.strips > 0;
    if (has_experts) await_predecessor_only();  // for the routing
    const TilePlace place =
        has_experts ? TilePlace::among_experts(both.experts) : TilePlace::in_matrix(params, kRows);
    if (place.rows == 0) return;
    Tiled block(both, place);
    for (int i = 0; i < kStages - 1; ++i) block.fetch_weights(i);
    await_predecessor();
    for (int i = 0; i < kStages - 1; ++i) block.fetch_input(i);

    WarpSums sums;
    TERCEL_UNROLL
    for (int s = 0; s < kWarpStrips; ++s) {
      const Sums first = first_sums(params, place.first_strip + strip(s), block.split_);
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
    has_experts ? block.finish_pairs(sums) : block.finish(sums);
  }

 private:
  using T = typename Weights::Value;
  using WarpSums = Sums[TiledShape::kStrips / kWarps][kRows / kTile];
  static constexpr int kWarpStrips = TiledShape::kStrips / kWarps;
  static constexpr int kInputStride = shared_stride(Weights::kDepth, kFamily);
  static constexpr int kVectors = Weights::kDepth / kVector;
  static constexpr int kRowsAtOnce = kThreads / kVectors;
  static constexpr int kOutputs = TiledShape::kOutputs;

  static constexpr int kInputCopies = ceil_div(kRows, kRowsAtOnce);

  TERCEL_DEVICE Tiled(const Params& both, const TilePlace& place)
      : params_(both.product), experts_(both.experts), weight_(params_.weight), place_(place) {
    const Divisor& splits = params_.splits;
    split_ = block_in_order() % splits;
    first_chunk_ = first_chunk_of(split_, splits, weight_);
    chunks_ = first_chunk_of(split_ + 1, splits, weight_) - first_chunk_;
    TERCEL_UNROLL
    for (int s = 0; s < kWarpStrips; ++s) {
      streams_[s] = {weight_, std::min(place.first_strip + strip(s), weight_.strips - 1), first_chunk_};
    }
    TERCEL_UNROLL
    for (int i = 0; i < kInputCopies; ++i) {
      const int row = place.first_row + std::min(i * kRowsAtOnce + thread_index() / kVectors, place.rows - 1);
      input_rows_[i] = experts_.strips > 0 ? experts_.sorted.members[row] / experts_.sharers : row;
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
      const T* from = static_cast<const T*>(matrix.data) + input_rows_[i / kRowsAtOnce] * matrix.stride + k;
      input_copies_.start(i / kRowsAtOnce, input(chunk) + shared_offset(row, column, kInputStride), from,
                          row < place_.rows && k < matrix.columns);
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
          if (r * kTile + row < place_.rows) to[(r * kTile + row) * stride + strip(s) * kTile + output] = sum;
        });
      }
    }
  }

  TERCEL_DEVICE void finish(const WarpSums& sums) const {
    constexpr int kPart = kRows * kOutputs;
    const SplitSpace& split = params_.split;
    const int splits = params_.splits.value();
    const int tile = block_in_order() / params_.splits;
    const bool is_whole = splits == 1;
    float* parts =
        is_whole ? reinterpret_cast<float*>(shared_memory()) : split.partials + tile * splits * kPart;
    const int stride = is_whole ? TiledShape::kSumStride : kOutputs;
    store(sums, parts + split_ * kPart, stride);
    sync_block();
    if (!is_whole &&
        !is_last_to_arrive(split.arrivals + tile, splits, reinterpret_cast<int32_t*>(shared_memory())))
      return;

    OutputTile<kOutputs, kThreads>{place_.first_row, place_.first_output, thread_index()}
        .template finish<kTall ? 2 : 1>(
            params_, EpilogueForm::of(params_), {0, place_.rows}, [&](int row, int output) {
              return add_parts(splits,
                               [&](int part) { return parts + part * kPart + row * stride + output; });
            });
  }

  TERCEL_DEVICE void finish_pairs(const WarpSums& sums) const {
    using Results = OutputTile<kOutputs, kThreads>;
    auto* stash = reinterpret_cast<float*>(shared_memory());
    store(sums, stash, TiledShape::kSumStride);
    sync_block();
    const Results results{.thread = thread_index()};
    const int output = results.my_output();
    const PairEpilogue epilogue(params_, place_.first_output + output);
    TERCEL_LOOP
    for (int row = results.my_row(); row < place_.rows; row += Results::kDown) {
      const int pair = experts_.sorted.members[place_.first_row + row];
      const auto values = read_vector<Epilogue::kWidth>(stash + row * TiledShape::kSumStride + output,
                                                        DType::float32, kWhole);
      params_.op.gated ? epilogue.write_gated(pair, values, experts_.gating, dtype_of<T>())
                       : epilogue.write_plain(pair, values, dtype_of<T>());
    }
  }

  const ProductParams& params_;
  const ExpertProjection& experts_;
  const PackedWeight& weight_;
  TilePlace place_;
  int split_;
  int first_chunk_;
  int chunks_;
  typename Weights::Stream streams_[kWarpStrips];
  Copies<kWarpStrips * Weights::kCopies> weight_copies_;
  int input_rows_[kInputCopies];  ///< that this thread copies from
  Copies<kInputCopies> input_copies_;
};

}  // namespace

void launch_tiled(Stream* stream, const Plan& plan, const ProductParams& params,
                  const ExpertProjection& experts) {
  const bool is_tall = plan.kernel == Kernel::tall_tiles || plan.kernel == Kernel::tall_expert_tiles;
  const Grid grid{stream, plan.blocks, plan.shared_bytes};
  with_format(params.weight, [&](auto format) {
    using Weights = decltype(format);
    is_tall ? launch<Tiled<Weights, true>>(grid, {params, experts})
            : launch<Tiled<Weights, false>>(grid, {params, experts});
  });
}

}  // namespace tercel::gpu
