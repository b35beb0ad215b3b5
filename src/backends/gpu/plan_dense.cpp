#include <algorithm>
#include <array>

#include "backends/gpu/plan.h"

namespace tercel::gpu {
namespace {

/// The weights of a band stay in the last-level cache while the rows pass.
constexpr int64_t kBandBytes = 8 << 20;

Plan lay_out(const Device& device, const PackedWeight& weight, int64_t rows, int32_t index) {
  const DenseShape& shape = kDenseShapes[index];
  // Sharing pays unless there is little weight to share, or the odd tile's idle partner costs too much.
  const int64_t row_tiles = ceil_div(rows, shape.rows);
  const bool pairs =
      device.multiprocessors > 1 && weight.strips * kTile > 512 && (row_tiles % 2 == 0 || row_tiles > 16);
  const int32_t cluster = pairs ? 2 : 1;
  constexpr int32_t kSwizzleRows = 8;
  const int32_t input_rows = rows < kGroupRows && shape.rows == kGroupRows
                                 ? round_up(static_cast<int32_t>(rows), kSwizzleRows)
                                 : shape.rows;
  const int32_t stage_bytes = shape.depth * shape.chunk_bytes(input_rows);
  const int64_t room = kHopperSharedBytes - kBlockOverheadBytes - shape.bytes_beside_stages();
  DenseTiling tiling{
      .shape = index,
      .input_rows = input_rows,
      .stages = std::min(static_cast<int32_t>(room / stage_bytes), int32_t{DenseShape::kMostStages}),
      .cluster = cluster,
      .row_tiles = static_cast<int32_t>(ceil_div(row_tiles, cluster)),
      .column_tiles = ceil_div(weight.strips * kTile, shape.columns)};
  const int64_t bands = ceil_div(weight.bytes(), kBandBytes);
  tiling.band = std::max(ceil_div(tiling.column_tiles, bands), 8);
  const int64_t tiles = int64_t{tiling.row_tiles} * tiling.column_tiles;
  return {.kernel = Kernel::dense_tiles,
          .blocks = std::min<int64_t>(tiles, device.multiprocessors / cluster) * cluster,
          .shared_bytes = tiling.stages * stage_bytes + shape.bytes_beside_stages(),
          .rows = rows,
          .dense = tiling};
}

/// The constants were fitted to a sweep of BERT's and GPT-2's GEMMs on an H100.
Cost estimate(const PackedWeight& weight, const Plan& plan) {
  const DenseTiling& tiling = plan.dense;
  const DenseShape& shape = kDenseShapes[tiling.shape];
  const int64_t tiles = int64_t{tiling.row_tiles} * tiling.cluster * tiling.column_tiles;
  const auto waves = static_cast<double>(ceil_div(tiles, plan.blocks));
  const double area = shape.rows * shape.columns;
  return {
      .main_loop = waves * weight.chunks * std::max(area * 1.73e-5, shape.chunk_bytes(shape.rows) * 6.5e-6),
      .epilogues = shape.takes_turns ? area * 1.4e-4 : waves * area * 7e-5,
      .traffic = static_cast<double>(tiles) * weight.chunks * shape.chunk_bytes(shape.rows) / 6e7};
}

}  // namespace

bool has_simple_ending(const Linear& op, const PackedWeight& weight) {
  using enum Activation;
  return weight.format == Format::dense && !op.gated && !op.addend.data &&
         (op.activation == none || op.activation == gelu || op.activation == gelu_tanh) &&
         (op.output.dtype == weight.dtype || op.output.dtype == DType::float32) &&
         is_aligned(op.output.data, {op.output.stride, op.accumulate ? op.output.columns : 0}) &&
         is_aligned(op.bias, {}) && (!op.bias || op.output.columns % 2 == 0) && op.output.rows < kUnbounded;
}

Plan plan_dense_tiles(const Device& device, const Product& product) {
  std::array<Plan, std::size(kDenseShapes)> plans{};
  for (int32_t i = 0; i < std::ssize(plans); ++i) {
    plans[i] = lay_out(device, product.weight, product.rows, i);
    plans[i].cost = estimate(product.weight, plans[i]);
  }
  return std::ranges::min(plans, {}, [](const Plan& plan) { return plan.cost.total(); });
}

}  // namespace tercel::gpu
