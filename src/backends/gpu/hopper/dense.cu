// The dense product for many rows on Hopper.
//
// Blocks are persistent. One thread feeds a ring with panels of the input, another with the weight, and
// warpgroups multiply them straight from shared memory. With short inputs, a tile's ending takes a third as
// long as its products, so two warpgroups can take turns: one multiplies while the other finishes its last
// tile.
//
// The sums start as the bias, and the copy engine adds them to the residual, so an ending reads nothing. Each
// value gets one addition, and so the same bits every time.
#include <array>
#include <utility>

#include "backends/gpu/hopper/outbox.h"
#include "backends/gpu/hopper/warpgroup.h"
#include "backends/gpu/kernels/collectives.h"
#include "backends/gpu/kernels/epilogue.h"

namespace tercel::gpu::hopper {
namespace {

/// Memory that the blocks bring into the last-level cache, a share each.
struct Prefetch {
  static constexpr int64_t kMostBytes = 8 << 20;

  Prefetch(const PackedWeight& weight, int64_t blocks)
      : data(weight.data),
        bytes(static_cast<int32_t>(std::min(weight.bytes(), int64_t{kMostBytes}))),
        share(round_up(ceil_div(bytes, blocks), 128)) {}

  TERCEL_DEVICE void start() const {
    const int first = block_index() * share;
    if (first < bytes) prefetch(data + first, std::min(share, bytes - first));
  }

  const std::byte* data;
  int32_t bytes;
  int32_t share;
};

/// The order of the tiles: one band of columns goes through all the rows before the next one starts.
class Bands {
 public:
  explicit Bands(const DenseTiling& tiling)
      : tiles_(tiling.band * tiling.row_tiles),
        width_(tiling.band),
        last_((tiling.column_tiles - 1) / tiling.band),
        last_width_(tiling.column_tiles - last_ * tiling.band) {}

  /// Counting in tiles.
  TERCEL_DEVICE Coordinate locate(int tile) const {
    const int band = tile / tiles_;
    const Divisor width = band == last_ ? last_width_ : width_;
    return {tile % tiles_ / width, band * width_.value() + tile % tiles_ % width};
  }

 private:
  Divisor tiles_;  ///< in a band
  Divisor width_;
  int32_t last_;
  Divisor last_width_;
};

struct DenseParams {
  RowsMap input;
  RowsMap weight;  ///< a box is one block's share of a cluster's panel
  PatchMap output;
  Prefetch next_weight;
  DenseTiling tiling;
  Bands bands;
  Divisor stages;
  const float* bias;
  int32_t outputs;
  int32_t steps;  ///< the stages that one tile takes
  GeluCurve curve;
  bool activates;
  bool accumulates;
  bool writes_floats;
};

template <class T, DenseShape kShape>
class DenseProduct {
  static constexpr int kGroups = kShape.groups();
  static constexpr int kSlabs =
      kShape.takes_turns ? kShape.rows / kGroupRows : 1;  // of 64 rows, in a warpgroup
  static constexpr int kTiles = kShape.columns / kTile;
  static constexpr int kSums = kSlabs * kTiles * Lanes::kValues;
  static constexpr bool kLendsRegisters = kSums > 128;

 public:
  using Params = DenseParams;
  static constexpr int kThreads = kGroups * kGroupThreads + (kLendsRegisters ? kGroupThreads : 2 * kLanes);
  static constexpr int kBlocksPerProcessor = kSums <= 48 ? 2 : 1;

  TERCEL_DEVICE static void run(const Params& params) {
    const DenseProduct block(params);
    const int cluster = params.tiling.cluster;
    if (thread_index() == 0) {
      block.ring().init((kShape.takes_turns ? 1 : kGroups) * kGroupWarps * cluster, 2);
      prefetch_map(params.input);
      prefetch_map(params.weight);
      prefetch_map(params.output);
    }
    publish_barriers();
    if (cluster > 1) sync_cluster();

    if (const int group = group_index(); group == kGroups) {
      if constexpr (kLendsRegisters) Registers<kGroups>::give();
      if (const int warp = uniform(warp_index() % kGroupWarps); warp < 2 && is_elected())
        warp == 0 ? block.feed_weights() : block.feed_inputs();
    } else {
      if constexpr (kLendsRegisters) Registers<kGroups>::take();
      block.consume(group);
    }
  }

  static void start(Stream* stream, const Plan& plan, const ProductParams& params) {
    const Linear& op = params.op;
    const PackedWeight& weight = params.weight;
    launch<DenseProduct>(
        {.stream = stream,
         .blocks = plan.blocks,
         .shared_bytes = plan.shared_bytes,
         .cluster = plan.dense.cluster},
        {.input = {op.input, plan.dense.input_rows},
         .weight = {weight.as_matrix(params.outputs), kShape.columns / plan.dense.cluster},
         .output = PatchMap(op.output),
         .next_weight = {params.next_weight, plan.blocks},
         .tiling = plan.dense,
         .bands = Bands(plan.dense),
         .stages = plan.dense.stages,
         .bias = op.bias,
         .outputs = params.outputs,
         .steps = ceil_div(weight.chunks, kShape.depth),
         .curve = op.activation == Activation::gelu ? GeluCurve::exact() : GeluCurve::by_tanh(),
         .activates = op.activation != Activation::none,
         .accumulates = op.accumulate,
         .writes_floats = op.output.dtype == DType::float32});
  }

 private:
  using Stages = Ring<DenseShape::kMostStages>;
  using Turn = Stages::Turn;
  using Slab = Sums[kTiles];
  static_assert(sizeof(Stages) == DenseShape::kBarrierBytes);
  static_assert(kShape.outbox_bytes() % 1024 == 0 &&
                kShape.bytes_beside_stages() >= kGroupRows * kPanelBytes);

  TERCEL_DEVICE explicit DenseProduct(const Params& params)
      : params_(params),
        tiling_(params.tiling),
        paired_(tiling_.cluster - 1),
        first_(block_index() >> paired_),
        stride_(static_cast<int>(gridDim.x) >> paired_),
        tiles_(tiling_.row_tiles * tiling_.column_tiles) {}

  TERCEL_DEVICE int rank() const { return block_index() & paired_; }

  TERCEL_DEVICE int input_rows() const { return kShape.rows > kGroupRows ? kShape.rows : tiling_.input_rows; }

  // Shared memory holds the stages, the warps' outboxes, and the barriers. A stage has a slot for each of its
  // chunks. A wgmma reads 64 rows even where a slot has fewer, and so runs on into weights or outboxes. The
  // results of those rows lie past the output's last, where the copy engine drops them.
  TERCEL_DEVICE uint32_t input(int slot) const {
    return shared_address(shared_memory()) + slot * kShape.chunk_bytes(input_rows());
  }
  TERCEL_DEVICE uint32_t weight(int slot) const { return input(slot) + input_rows() * kPanelBytes; }
  TERCEL_DEVICE uint32_t outbox(int warp) const {
    return input(tiling_.stages * kShape.depth) + warp * kShape.outbox_bytes();
  }
  TERCEL_DEVICE Stages& ring() const {
    return *static_cast<Stages*>(__cvta_shared_to_generic(outbox(kGroups * kGroupWarps)));
  }

  /// A tile's first row and column.
  TERCEL_DEVICE Coordinate locate(int tile) const {
    const auto [row, column] = params_.bands.locate(tile);
    return {(row * tiling_.cluster + rank()) * kShape.rows, column * kShape.columns};
  }

  /// Calls `fetch(tile, k, slot, barrier)` for each of the block's chunks, once there is room for it. Chunks
  /// past a matrix's last come as zeros.
  template <class Fetch>
  TERCEL_DEVICE Turn feed(int rows, const Fetch& fetch) const {
    Turn next;
    TERCEL_LOOP
    for (int index = first_; index < tiles_; index += stride_) {
      const Coordinate tile = locate(index);
      TERCEL_LOOP
      for (int step = 0; step < params_.steps; ++step) {
        const Turn turn = next.take(tiling_.stages);
        Barrier& full = ring().full[turn.stage];
        ring().await_empty(turn);
        full.arrive_expecting(kShape.depth * rows * kPanelBytes);
        TERCEL_UNROLL
        for (int i = 0; i < kShape.depth; ++i)
          fetch(tile, (step * kShape.depth + i) * kPanelWidth, turn.stage * kShape.depth + i, full);
      }
    }
    return next;
  }

  TERCEL_DEVICE void feed_inputs() const {
    feed(input_rows(), [&](Coordinate tile, int k, int slot, Barrier& full) {
      // Waiting here lets this loop reach the instruction cache first. For later tiles the wait is free.
      if (k == 0) await_predecessor();
      copy_panel(input(slot), params_.input, tile.row, k, full);
    });
  }

  /// Weights can come while the previous kernel still runs.
  TERCEL_DEVICE void feed_weights() const {
    const int share = rank() * kShape.columns / 2;
    Turn next = feed(kShape.columns, [&](Coordinate tile, int k, int slot, Barrier& full) {
      if (!paired_) return copy_panel(weight(slot), params_.weight, tile.column, k, full);
      share_panel(weight(slot) + share * kPanelBytes, params_.weight, tile.column + share, k, full, 2);
    });
    params_.next_weight.start();
    // The barriers must outlive the other block's last arrivals.
    TERCEL_LOOP
    for (int i = 0; i < paired_ * tiling_.stages; ++i) ring().await_empty(next.take(tiling_.stages));
  }

  TERCEL_DEVICE void consume(int group) const {
    constexpr int kTurns = kShape.takes_turns ? 2 : 1;
    const int first_row = kShape.takes_turns ? 0 : group * kGroupRows;
    const int warp = uniform(warp_index());
    const Outbox results(outbox(warp), params_.output, params_.accumulates);
    TERCEL_LOOP
    for (int count = group % kTurns; first_ + count * stride_ < tiles_; count += kTurns) {
      const Coordinate tile = locate(first_ + count * stride_);
      const int before = count * params_.steps;
      const Turn turn{before % params_.stages, static_cast<uint32_t>(before / params_.stages % 2)};
      Slab sums[kSlabs];
      fill_with_bias(sums, tile.column);

      if (kShape.takes_turns && count > 0) meet_at(1 + group, 2 * kGroupThreads);
      const Turn last = multiply(sums, turn, first_row);
      if (kShape.takes_turns && first_ + (count + 1) * stride_ < tiles_)
        signal_at(2 - group, 2 * kGroupThreads);
      await_products<0>();
      ring().release(last, tiling_.cluster);

      finish(results, sums, {tile.row + first_row + warp % kGroupWarps * kTile, tile.column});
    }
    results.await_empty();  // shared memory must outlive the copies
  }

  TERCEL_DEVICE static float& nth(Slab (&sums)[kSlabs], int i) {
    return sums[i / Lanes::kValues / kTiles][i / Lanes::kValues % kTiles].values[i % Lanes::kValues];
  }

  TERCEL_DEVICE void fill_with_bias(Slab (&sums)[kSlabs], int first_column) const {
    constexpr int kPairs = kShape.columns / kVector;  // that a lane has in a row
    float2 pairs[kPairs] = {};
    if (params_.bias) {
      const int first = (first_column + lane_column()) / 2;
      TERCEL_UNROLL
      for (int i = 0; i < kPairs; ++i)
        pairs[i] = reinterpret_cast<const float2*>(
            params_.bias)[std::min(first + i * kVector / 2, params_.outputs / 2 - 1)];
    }
    TERCEL_UNROLL
    for (int i = 0; i < kSums; ++i) {
      const int tile = i / Lanes::kValues % kTiles;
      const float2 pair = pairs[(tile * kTile + Lanes::column(0, i % Lanes::kValues)) / kVector];
      nth(sums, i) = i % 2 == 0 ? pair.x : pair.y;
    }
    TERCEL_UNROLL
    for (Slab& slab : sums) pin(slab);
  }

  /// Starts all of a tile's products. Returns the last stage, which they are still reading.
  TERCEL_DEVICE Turn multiply(Slab (&sums)[kSlabs], Turn next, int first_row) const {
    Turn previous;
    int step = 0;
    TERCEL_LOOP
    do {
      const Turn turn = next.take(tiling_.stages);
      ring().await_full(turn);
      begin_products();
      TERCEL_UNROLL
      for (int i = 0; i < kShape.depth; ++i) start_products(sums, turn.stage * kShape.depth + i, first_row);
      commit_products();
      await_products<1>();
      if (step > 0) ring().release(previous, tiling_.cluster);
      previous = turn;
    } while (++step < params_.steps);
    return previous;
  }

  TERCEL_DEVICE void start_products(Slab (&sums)[kSlabs], int slot, int first_row) const {
    const Panels x(input(slot), kShape.rows);
    const Panels y(weight(slot), kShape.columns);
    TERCEL_UNROLL
    for (int k = 0; k < kPanelWidth; k += kTile) {
      TERCEL_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab)
        multiply_async<T, kTiles, true>(sums[slab], x.at(first_row + slab * kGroupRows, k), y.at(0, k));
    }
  }

  TERCEL_DEVICE void finish(const Outbox& results, Slab (&sums)[kSlabs], Coordinate corner) const {
    TERCEL_UNROLL
    for (Slab& slab : sums) pin(slab);
    if (params_.activates) {
      TERCEL_UNROLL
      for (int i = 0; i < kSums; ++i) nth(sums, i) = gelu(nth(sums, i), params_.curve);
    }
    params_.writes_floats ? write<float>(results, sums, corner) : write<T>(results, sums, corner);
  }

  /// In runs of as many patches as the outbox holds.
  template <class Value>
  TERCEL_DEVICE static void write(const Outbox& results, const Slab (&sums)[kSlabs], Coordinate corner) {
    constexpr int kPatches =
        std::min<int>(kShape.outbox_bytes() / Outbox::kPatchBytes<Value>, kTiles / Outbox::kTiles);
    constexpr int kAtOnce = kPatches * Outbox::kTiles;
    constexpr int kRuns = kTiles / kAtOnce;  // in a slab
    static_assert(kTiles % kAtOnce == 0);
    // Unrolled, this would push a layer's other kernels out of the instruction cache.
    TERCEL_LOOP
    for (int run = 0; run < kSlabs * kRuns; ++run) {
      results.await_empty();
      TERCEL_UNROLL
      for (int i = 0; i < kSlabs * kRuns; ++i) {  // registers cannot be indexed
        if (i == run) results.put<Value, kPatches>(sums[i / kRuns] + i % kRuns * kAtOnce);
      }
      const int slab = run >= kRuns ? 1 : 0;
      results.send<Value>(kPatches, corner.row + slab * kGroupRows,
                          corner.column + (run - slab * kRuns) * kAtOnce * kTile);
    }
  }

  const Params& params_;
  const DenseTiling& tiling_;
  int paired_;  ///< 1 in a cluster of two, otherwise 0
  int first_;   ///< of this block's tiles
  int stride_;
  int tiles_;
};

}  // namespace
}  // namespace tercel::gpu::hopper

namespace tercel::gpu {

void launch_dense_tiles(Stream* stream, const Plan& plan, const ProductParams& params) {
  const auto start = [&]<class T, size_t... kIndices>(T, std::index_sequence<kIndices...>) {
    constexpr std::array kStarts{hopper::DenseProduct<T, kDenseShapes[kIndices]>::start...};
    kStarts[plan.dense.shape](stream, plan, params);
  };
  with_half_type(params.weight.dtype,
                 [&](auto type) { start(type, std::make_index_sequence<std::size(kDenseShapes)>{}); });
}

}  // namespace tercel::gpu
