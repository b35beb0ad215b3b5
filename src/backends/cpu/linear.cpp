// Matrix products. The input is first staged in blocks of rows, a slice after a slice, so that a task reads
// one block and one panel of weights, each from end to end. A row's bits do not depend on the other rows.
#include <algorithm>
#include <functional>

#include "backends/cpu/instructions.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/panels.h"
#include "core/arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/linear.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/activation-inl.h"
#include "backends/cpu/byte_tiles-inl.h"
#include "backends/cpu/float_tiles-inl.h"
#include "backends/cpu/pair_tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockRows = 144;  // that share one reading of the weights

/// Takes one row's sums for a panel through the bias, the addend, the activation and the residual, to the
/// output.
void finish(const Linear& op, int64_t row, int64_t panel, float* sums) {
  int64_t first = panel * kPanelWidth;
  int64_t width = std::min(kPanelWidth, op.weight->outputs() - first);
  if (op.bias) std::transform(sums, sums + width, op.bias + first, sums, std::plus{});

  HWY_ALIGN float other[kPanelWidth];
  if (op.addend.data) {
    read_floats(op.addend.data, op.addend.dtype, row * op.addend.stride + first, width, other);
    std::transform(sums, sums + width, other, sums, std::plus{});
  }
  if (op.gated) {
    first /= 2;
    width /= 2;
    for (int64_t n = 0; n < width; n += kLanes) {
      Vec gates;
      Vec gated;
      hn::LoadInterleaved2(kFloats, sums + 2 * n, gates, gated);
      store(gates, sums + n);
      store(gated, other + n);
    }
  }
  activate(op.activation, sums, width);
  for (int64_t n = 0; op.gated && n < width; n += kLanes)
    store(hn::Mul(load(sums + n), load(other + n)), sums + n);

  const int64_t place = row * op.output.stride + first;
  if (op.accumulate) {
    read_floats(op.output.data, op.output.dtype, place, width, other);
    std::transform(sums, sums + width, other, sums, std::plus{});
  }
  write_floats(sums, op.output.data, op.output.dtype, place, width);
}

/// A panel's outputs lie a row apart, which no processor foresees.
void prefetch_output(const Linear& op, int64_t row, int64_t panel) {
  const int64_t width = op.gated ? kPanelWidth / 2 : kPanelWidth;
  const int64_t size = size_of(op.output.dtype);
  const auto* first =
      static_cast<const std::byte*>(op.output.data) + (row * op.output.stride + panel * width) * size;
  for (int64_t byte = 0; byte < width * size; byte += kCacheLine) prefetch(first + byte);
}

template <class Tiles, class Panels>
class Multiplication {
 public:
  Multiplication(const Linear& op, const Panels& weight, std::span<float> scratch)
      : op_(op),
        weight_(weight),
        slices_(ceil_div(weight.depth, Tiles::kDepth)),
        block_rows_(round_up(ceil_div(op.output.rows, ceil_div(op.output.rows, kBlockRows)), 12)),
        staged_(reinterpret_cast<Slice*>(scratch.data())),
        spare_rows_(scratch.data() + op.output.rows * round_up(weight.depth, kSliceDepth)) {}

  void run(ThreadPool& pool) const {
    const int64_t rows = op_.output.rows;
    const int64_t parts = std::min<int64_t>(rows, pool.threads());
    pool.for_each(parts, [&](int64_t part) {
      for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row)
        stage(row, std::span(spare_rows_ + part * weight_.depth, weight_.inputs()));
    });
    const int64_t panels = ceil_div(weight_.outputs(), kPanelWidth);
    pool.for_each(panels * ceil_div(rows, block_rows_),
                  [&](int64_t task) { multiply(task / panels * block_rows_, task % panels); });
  }

 private:
  using Slice = typename Tiles::Slice;
  static_assert(sizeof(Slice) <= kSliceDepth * sizeof(float));

  /// One slice of each row in the block that starts at `first_row`.
  std::span<Slice> staged(int64_t first_row, int64_t slice) const {
    const int64_t rows = std::min(block_rows_, op_.output.rows - first_row);
    return std::span(staged_ + first_row * slices_ + slice * rows, rows);
  }

  void stage(int64_t row, std::span<float> spare) const {
    const Matrix& input = op_.input;
    const int64_t start = (op_.rows ? op_.rows[row] : row) * input.stride;
    const float* values = spare.data();
    if (input.dtype == DType::float32 && op_.norm.kind == Norm::Kind::none) {
      values = static_cast<const float*>(input.data) + start;
    } else {
      read_floats(input.data, input.dtype, start, input.columns, spare.data());
      apply(op_.norm, spare);
    }
    std::span<const int32_t> order;
    if constexpr (std::is_same_v<Panels, QuantizedPanels>) order = weight_.order;
    const int64_t in_block = row % block_rows_;
    for (int64_t slice = 0, first = 0; slice < slices_; ++slice, first += Tiles::kDepth) {
      Slice& to = staged(row - in_block, slice)[in_block];
      const int64_t count = std::min(Tiles::kDepth, input.columns - first);
      if (count == Tiles::kDepth && order.empty()) {
        Tiles::stage(values + first, to);
        continue;
      }
      float gathered[Tiles::kDepth] = {};
      for (int64_t k = 0; k < count; ++k) gathered[k] = values[order.empty() ? first + k : order[first + k]];
      Tiles::stage(gathered, to);
    }
  }

  void multiply(int64_t first_row, int64_t panel) const {
    HWY_ALIGN float sums[kBlockRows * kPanelWidth];
    const int64_t rows = std::ssize(staged(first_row, 0));
    std::fill_n(sums, rows * kPanelWidth, 0.0F);
    for (int64_t slice = 0; slice < slices_; ++slice) {
      for (int64_t i = slice; i < rows; i += slices_) prefetch_output(op_, first_row + i, panel);
      Tiles::multiply(staged(first_row, slice), weight_, panel, slice * Tiles::kDepth, sums);
    }
    for (int64_t i = 0; i < rows; ++i) finish(op_, first_row + i, panel, sums + i * kPanelWidth);
  }

  const Linear& op_;
  const Panels& weight_;
  int64_t slices_;
  int64_t block_rows_;  // about even, and a whole number of any kind of tile
  Slice* staged_;
  float* spare_rows_;  // one for each thread
};

template <class Tiles, class Panels>
void multiply_with(ThreadPool& pool, const Linear& op, const Panels& weight, std::span<float> scratch) {
  Multiplication<Tiles, Panels>(op, weight, scratch).run(pool);
}

#if HWY_TARGET != HWY_SCALAR

template <class Format>
void multiply_as(ThreadPool& pool, const Linear& op, const typename Format::Panels& weight,
                 std::span<float> scratch) {
  constexpr bool kIsWide = Format::Source::kMiddle == 128;
  using ByQuads = ByteTiles<std::conditional_t<kIsWide, WideQuadDots, QuadDots>, Format>;
  using ByPairs = ByteTiles<std::conditional_t<kIsWide, WidePairDots, PairDots>, Format>;
  instructions().has_dot ? multiply_with<ByQuads>(pool, op, weight, scratch)
                         : multiply_with<ByPairs>(pool, op, weight, scratch);
}

void multiply_bytes(ThreadPool& pool, const Linear& op, const BlockPanels& weight, std::span<float> scratch) {
  with_block_type(weight.type,
                  [&]<BlockType kType>() { multiply_as<BlocksFormat<kType>>(pool, op, weight, scratch); });
}

void multiply_bytes(ThreadPool& pool, const Linear& op, const QuantizedPanels& weight,
                    std::span<float> scratch) {
  using Fp4 = Codes<4, CodeTable::fp4>;
  switch (weight.code_type) {
    case CodeType::int4:
      return weight.group_size == 32 ? multiply_as<QuantizedFormat<Codes<4>, 32>>(pool, op, weight, scratch)
                                     : multiply_as<QuantizedFormat<Codes<4>, 64>>(pool, op, weight, scratch);
    case CodeType::fp4:
      return weight.group_size == 16 ? multiply_as<QuantizedFormat<Fp4, 16>>(pool, op, weight, scratch)
                                     : multiply_as<QuantizedFormat<Fp4, 32>>(pool, op, weight, scratch);
    case CodeType::int8: return multiply_as<QuantizedFormat<Codes<8>, 32>>(pool, op, weight, scratch);
    case CodeType::fp8:
      return multiply_with<FloatTiles>(pool, op, weight, scratch);  // its values fit no byte
  }
}

#endif

void choose_tiles(ThreadPool& pool, const Linear& op, [[maybe_unused]] const BackendOptions& options,
                  std::span<float> scratch) {
  if (const auto* dense = dynamic_cast<const DensePanels*>(op.weight)) {
#if HWY_TARGET < HWY_AVX2
    if (options.bfloat16_activations && dense->dtype == DType::bfloat16 && instructions().has_bfloat16)
      return multiply_with<PairTiles>(pool, op, *dense, scratch);
#endif
    return multiply_with<FloatTiles>(pool, op, *dense, scratch);
  }
  const auto multiply_codes = [&](const auto& weight) {
#if HWY_TARGET != HWY_SCALAR
    if (options.quantize_activations) return multiply_bytes(pool, op, weight, scratch);
#endif
    multiply_with<FloatTiles>(pool, op, weight, scratch);
  };
  const auto* blocks = dynamic_cast<const BlockPanels*>(op.weight);
  blocks ? multiply_codes(*blocks) : multiply_codes(static_cast<const QuantizedPanels&>(*op.weight));
}

}  // namespace
}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tercel::cpu {

HWY_EXPORT(choose_tiles);

void linear(ThreadPool& pool, const Linear& op, const BackendOptions& options, std::span<float> scratch) {
  HWY_DYNAMIC_DISPATCH(choose_tiles)(pool, op, options, scratch);
}

int64_t linear_scratch(const ThreadPool& pool, int64_t rows, int64_t inputs) {
  return (rows + std::min<int64_t>(rows, pool.threads())) * round_up(inputs, kSliceDepth);
}

}  // namespace tercel::cpu
#endif
