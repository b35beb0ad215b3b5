// The ops that take each token by itself.
#include "backends/gpu/kernels/norm.h"
#include "backends/gpu/launchers.h"
#include "core/op_rules.h"

namespace tercel::gpu {
namespace {

/// A block of teams, each of which takes a row.
template <int kValuesInLane>
struct RowTeams {
  static constexpr int kWarps = kMostNormWarps;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kSharedBytes = Moments::kScratchBytes;

  static constexpr int warps_for(int64_t columns) { return norm_warps(columns, kLanes, kValuesInLane); }

  TERCEL_DEVICE static int64_t row_of(const Team& team) {
    return int64_t{block_index()} * (kWarps >> log2_of_power(team.warps)) + team.index();
  }

  static Grid grid(Stream* stream, int64_t rows, int64_t columns) {
    return {stream, ceil_div(rows, kWarps / warps_for(columns)), kSharedBytes};
  }
};

/// A row that is normed fits its team's registers.
struct EmbedRows : RowTeams<32> {
  using Params = EmbedParams;
  static constexpr int kBlocksPerProcessor = 3;
  static constexpr int kHeld = 4;  // vectors
  static_assert(kThreads * kHeld * kVector >= Params::kWidestNorm);

  TERCEL_DEVICE static void run(const Params& params) {
    await_predecessor();
    const Embed& op = params.op;
    const Team team{warps_for(op.output.columns), shared_memory()};
    const int64_t row = std::min(row_of(team), op.output.rows - 1);
    const int width = row == row_of(team) ? static_cast<int>(op.output.columns) : 0;
    const int64_t token = row_in_table(op, row);
    const int32_t position = op.position_table ? op.positions[row] : 0;
    const int32_t type = op.type_table ? op.types[row] : 0;

    const int step = team.threads() * kVector;
    TERCEL_LOOP
    for (int slab = 0; slab < op.output.columns; slab += kHeld * step) {
      const int first = slab + team.thread() * kVector;
      Vector<> sums[kHeld] = {};
      const auto add_row = [&](const Matrix& table, int64_t index, float scale) {
        if (!table.data) return;
        const auto* values = static_cast<const uint16_t*>(table.data) + index * table.stride;
        Packet<uint16_t> stored[kHeld];  // all are on their way before any is added
        TERCEL_UNROLL
        for (int i = 0; i < kHeld; ++i)
          stored[i] = *reinterpret_cast<const Packet<uint16_t>*>(
              values + (first + i * step < width ? first + i * step : 0));
        TERCEL_UNROLL
        for (int i = 0; i < kHeld * kVector; ++i)
          sums[i / kVector].at[i % kVector] +=
              scale * widen_bits(stored[i / kVector].at[i % kVector], table.dtype);
      };
      add_row(params.table, token, op.scale);
      add_row(params.position_table, position, 1);
      add_row(params.type_table, type, 1);

      const Moments moments(op.norm, width, team, [&](const auto& add) {
        TERCEL_UNROLL
        for (int i = 0; i < kHeld * kVector; ++i) {
          if (first + i / kVector * step + i % kVector < width) add(sums[i / kVector].at[i % kVector]);
        }
      });
      TERCEL_LOOP
      for (int i = 0, column = first; i < kHeld && column < width; ++i, column += step) {
        write_vector(element(op.output.data, op.output.dtype, row * op.output.stride + column),
                     op.output.dtype, width - column,
                     normed(op.norm, moments, column, width - column, sums[0]));
        TERCEL_UNROLL
        for (int j = 1; j < kHeld; ++j) sums[j - 1] = sums[j];
      }
    }
  }

  /// Without tokens, the table holds just the rows that are wanted, in order.
  TERCEL_DEVICE static int64_t row_in_table(const Embed& op, int64_t row) {
    return op.tokens ? token_to_embed(op, row) : row;
  }

  /// Only `count` columns are there from this one on.
  TERCEL_DEVICE static Vector<> normed(const Norm& norm, const Moments& moments, int column, int count,
                                       Vector<> x) {
    if (norm.kind == Norm::Kind::none) return x;
    const Vector weight = read_vector(norm.weight + column, DType::float32, count);
    const Vector bias = norm.bias ? read_vector(norm.bias + column, DType::float32, count) : Vector<>{};
    TERCEL_UNROLL
    for (int i = 0; i < kVector; ++i) x.at[i] = moments.apply(x.at[i], weight.at[i], bias.at[i]);
    return x;
  }
};

template <bool kAccumulates>
struct NormalizeRows : RowTeams<16> {
  using Params = NormalizeParams;
  static constexpr int kBlocksPerProcessor = kAccumulates ? 2 : 4;
  static constexpr int kHeld = 4;  // packets, of four values

  TERCEL_DEVICE static void run(const Params& params) {
    const Normalize& op = params.op;
    if (params.releases_early) release_successor();
    const Team team{warps_for(op.input.columns), shared_memory()};
    const NormRow::Held<kHeld> weights(op.norm.weight,
                                       params.is_plain ? static_cast<int>(op.input.columns) : 0, team);
    await_predecessor();
    const NormRow row(params, row_of(team), team);
    params.is_plain ? row.normalize_plain<kAccumulates>(weights) : row.normalize<kAccumulates>();
  }
};

/// A team holds its rows, so each is read once. The norms have no bias.
struct JoinRows : RowTeams<16> {
  using Params = JoinBranches;
  static constexpr int kBlocksPerProcessor = 1;
  static constexpr int kSharedBytes = 3 * Moments::kScratchBytes;
  static constexpr int kHeld = 4;  // packets, of four values
  using Row = NormRow::Held<kHeld>;

  TERCEL_DEVICE static void run(const Params& op) {
    const Team team{warps_for(op.output.columns), shared_memory()};
    const int width = row_of(team) < op.output.rows ? static_cast<int>(op.output.columns) : 0;
    const auto row_in = [&](const Matrix& matrix) {
      return static_cast<float*>(matrix.data) + row_of(team) * matrix.stride;
    };
    const Row left_weights(op.left_norm.weight, width, team);
    const Row right_weights(op.right_norm.weight, width, team);
    const Row weights(op.norm.weight, width, team);
    await_predecessor();
    Row left(row_in(op.left), width, team);
    Row right(row_in(op.right), width, team);
    Row sums(row_in(op.output), width, team);

    const auto for_each = [&](const auto& f) {
      TERCEL_UNROLL
      for (int i = 0; i < kHeld * 4; ++i) {
        if ((team.thread() + i / 4 * team.threads()) * 4 < width) f(i / 4, i % 4);
      }
    };
    const auto normalize = [&](Row& row, const Norm& norm, const Row& own, int turn) {
      const Moments moments(norm, width, {team.warps, shared_memory() + turn * Moments::kScratchBytes},
                            [&](const auto& add) { for_each([&](int i, int j) { add(row.at[i].at[j]); }); });
      for_each([&](int i, int j) { row.at[i].at[j] = moments.apply(row.at[i].at[j], own.at[i].at[j], 0); });
    };
    normalize(left, op.left_norm, left_weights, 0);
    normalize(right, op.right_norm, right_weights, 1);
    for_each([&](int i, int j) { left.at[i].at[j] += right.at[i].at[j]; });
    normalize(left, op.norm, weights, 2);
    for_each([&](int i, int j) {
      sums.at[i].at[j] = (sums.at[i].at[j] + left.at[i].at[j]) * op.sum_scale;
      if (j == 3)
        reinterpret_cast<Packet<float>*>(row_in(op.output))[team.thread() + i * team.threads()] = sums.at[i];
    });
  }
};

/// A warp holds the norm's weights and a whole row, and fetches its next row meanwhile. It starts at the last
/// rows, which a product has just left in the cache, and ends at the first, which the next product wants
/// first.
template <class T>
struct NormalizeShortRows {
  using Params = NormalizeParams;
  static constexpr int kThreads = ShortRowsShape::kWarps * kLanes;
  static constexpr int kBlocksPerProcessor = ShortRowsShape::kBlocksPerProcessor;
  static constexpr int kSharedBytes = Moments::kScratchBytes;
  static constexpr int kStep = kLanes * kVector;
  static constexpr int kHeld = ShortRowsShape::kMostColumns / kStep;
  static constexpr DType kType = dtype_of<T>();

  struct Row {
    Packet<uint32_t> at[kHeld];
  };

  TERCEL_DEVICE static void run(const Params& params) {
    const Normalize& op = params.op;
    if (params.releases_early) release_successor();
    const int width = static_cast<int>(op.input.columns);
    const int first = lane_index() * kVector;
    const auto for_each_held = [&](const auto& use) {
      TERCEL_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        if (first + i * kStep < width) use(i, first + i * kStep);
      }
    };
    const auto fetch = [&](int row, Row& into) {
      const T* input = static_cast<const T*>(op.input.data) + row * op.input.stride;
      for_each_held([&](int i, int column) {
        into.at[i] = *reinterpret_cast<const Packet<uint32_t>*>(input + column);
      });
    };

    Vector<> weights[kHeld] = {};
    Vector<> biases[kHeld] = {};
    for_each_held([&](int i, int column) {
      weights[i] = read_vector(op.norm.weight + column, DType::float32, kWhole);
      if (op.norm.bias) biases[i] = read_vector(op.norm.bias + column, DType::float32, kWhole);
    });
    await_predecessor();

    const int step = params.short_blocks * ShortRowsShape::kWarps;
    int row = static_cast<int>(op.output.rows) - 1 - (block_index() * ShortRowsShape::kWarps + warp_index());
    Row next{};
    if (row >= 0) fetch(row, next);
    TERCEL_LOOP
    for (; row >= 0; row -= step) {
      const Row current = next;
      if (row >= step) fetch(row - step, next);
      const auto value = [&](int i, int j) {
        return widen_bits(static_cast<uint16_t>(current.at[i].at[j / 2] >> j % 2 * 16), kType);
      };
      const Moments moments(op.norm, width, {1, shared_memory()}, [&](const auto& add) {
        for_each_held([&](int i, int) {
          TERCEL_UNROLL
          for (int j = 0; j < kVector; ++j) add(value(i, j));
        });
      });
      for_each_held([&](int i, int column) {
        Vector<> y;
        TERCEL_UNROLL
        for (int j = 0; j < kVector; ++j)
          y.at[j] = moments.apply(value(i, j), weights[i].at[j], biases[i].at[j]);
        write_vector(element(op.output.data, kType, row * op.output.stride + column), kType, kWhole, y);
      });
    }
  }
};

}  // namespace

void launch_embed(Stream* stream, const EmbedParams& params) {
  launch<EmbedRows>(EmbedRows::grid(stream, params.op.output.rows, params.op.output.columns), params);
}

void launch_join_branches(Stream* stream, const JoinBranches& op) {
  Grid grid = JoinRows::grid(stream, op.output.rows, op.output.columns);
  grid.shared_bytes = JoinRows::kSharedBytes;
  launch<JoinRows>(grid, op);
}

void launch_normalize(Stream* stream, const NormalizeParams& params) {
  const Grid grid = NormalizeRows<false>::grid(stream, params.op.output.rows, params.op.input.columns);
  if (params.op.accumulate) return launch<NormalizeRows<true>>(grid, params);
  if (params.short_blocks == 0) return launch<NormalizeRows<false>>(grid, params);
  with_half_type(params.op.output.dtype, [&]<class T>(T) {
    launch<NormalizeShortRows<T>>({stream, params.short_blocks, Moments::kScratchBytes}, params);
  });
}

}  // namespace tercel::gpu
