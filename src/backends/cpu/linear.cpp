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

/// A product's arguments, whatever its weight's format.
struct Work {
  /// That each row has.
  int64_t outputs() const { return op.gated ? 2 * op.output.columns : op.output.columns; }

  int64_t blocks() const {
    return grouping.blocks.empty() ? ceil_div(op.output.rows, block_rows) : std::ssize(grouping.blocks);
  }
  RowBlock block(int64_t index) const {
    if (!grouping.blocks.empty()) return grouping.blocks[index];
    return {index * block_rows, std::min(block_rows, op.output.rows - index * block_rows)};
  }

  ThreadPool& pool;
  const Linear& op;
  const Grouping& grouping;
  std::span<float> scratch;
  int64_t block_rows = RowBlock::rows_for(op.output.rows);
};

/// Takes one row's sums for a panel through the bias, the addend, the activation and the residual, to the
/// output.
void finish(const Work& work, const RowBlock& block, int64_t row, int64_t panel, float* sums) {
  const Linear& op = work.op;
  int64_t first = panel * kPanelWidth;
  int64_t width = std::min(kPanelWidth, work.outputs() - first);
  if (op.bias) std::transform(sums, sums + width, op.bias + block.first_output + first, sums, std::plus{});
  if (const Gating& gating = work.grouping.gating; gating.limit > 0) {
    for (int64_t n = 0; n < width; n += 2) gating.clamp(sums[n], sums[n + 1]);
  }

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
  Multiplication(const Work& work, const Panels& weight)
      : work_(work),
        op_(work.op),
        weight_(weight),
        slices_(ceil_div(weight.depth, Tiles::kDepth)),
        staged_(reinterpret_cast<Slice*>(work.scratch.data())),
        spare_rows_(work.scratch.data() + op_.output.rows * round_up(weight.depth, kSliceDepth)) {}

  void run() const {
    const int64_t rows = op_.output.rows;
    const int64_t parts = std::min<int64_t>(rows, work_.pool.threads());
    work_.pool.for_each(parts, [&](int64_t part) {
      const std::span spare(spare_rows_ + part * weight_.depth, weight_.inputs());
      for (int64_t row = rows * part / parts, index = 0; row < rows * (part + 1) / parts; ++index) {
        const RowBlock block = work_.block(index);
        for (; row < std::min(block.first_row + block.rows, rows * (part + 1) / parts); ++row)
          stage(block, row, spare);
      }
    });
    const int64_t panels = ceil_div(work_.outputs(), kPanelWidth);
    work_.pool.for_each_in_runs(panels * work_.blocks(),
                                [&](int64_t task) { multiply(work_.block(task / panels), task % panels); });
  }

 private:
  using Slice = typename Tiles::Slice;
  static_assert(sizeof(Slice) <= kSliceDepth * sizeof(float));

  /// One slice of each row in the block.
  std::span<Slice> staged(const RowBlock& block, int64_t slice) const {
    return std::span(staged_ + block.first_row * slices_ + slice * block.rows, block.rows);
  }

  void stage(const RowBlock& block, int64_t row, std::span<float> spare) const {
    const Matrix& input = op_.input;
    const int64_t start = (op_.rows ? op_.rows[row] : row) * input.stride;
    const float* values = spare.data();
    if (input.dtype == DType::float32 && op_.norm.kind == Norm::Kind::none) {
      values = static_cast<const float*>(input.data) + start;
    } else {
      read_floats(input.data, input.dtype, start, input.columns, spare.data());
      apply(op_.norm, spare);
    }
    const int32_t* order = block.order;
    if constexpr (std::is_same_v<Panels, QuantizedPanels>) {
      if (!weight_.order.empty()) order = weight_.order.data();
    }
    for (int64_t slice = 0, first = 0; slice < slices_; ++slice, first += Tiles::kDepth) {
      Slice& to = staged(block, slice)[row - block.first_row];
      const int64_t count = std::min(Tiles::kDepth, input.columns - first);
      if (count == Tiles::kDepth && !order) {
        Tiles::stage(values + first, to);
        continue;
      }
      float gathered[Tiles::kDepth] = {};
      for (int64_t k = 0; k < count; ++k) gathered[k] = values[order ? order[first + k] : first + k];
      Tiles::stage(gathered, to);
    }
  }

  void multiply(const RowBlock& block, int64_t panel) const {
    HWY_ALIGN float sums[RowBlock::kMostRows * kPanelWidth];
    const int64_t in_weight = block.first_output / kPanelWidth + panel;
    std::fill_n(sums, block.rows * kPanelWidth, 0.0F);
    for (int64_t slice = 0; slice < slices_; ++slice) {
      for (int64_t i = slice; i < block.rows; i += slices_) prefetch_output(op_, block.first_row + i, panel);
      Tiles::multiply(staged(block, slice), weight_, in_weight, slice * Tiles::kDepth, sums);
    }
    for (int64_t i = 0; i < block.rows; ++i)
      finish(work_, block, block.first_row + i, panel, sums + i * kPanelWidth);
  }

  const Work& work_;
  const Linear& op_;
  const Panels& weight_;
  int64_t slices_;
  Slice* staged_;
  float* spare_rows_;  // one for each thread
};

template <class Tiles, class Panels>
void multiply_with(const Work& work, const Panels& weight) {
  Multiplication<Tiles, Panels>(work, weight).run();
}

#if HWY_TARGET != HWY_SCALAR

template <class Format>
void multiply_as(const Work& work, const typename Format::Panels& weight) {
  constexpr bool kIsWide = Format::Source::kMiddle == 128;
  using ByQuads = ByteTiles<std::conditional_t<kIsWide, WideQuadDots, QuadDots>, Format>;
  using ByPairs = ByteTiles<std::conditional_t<kIsWide, WidePairDots, PairDots>, Format>;
  instructions().has_dot ? multiply_with<ByQuads>(work, weight) : multiply_with<ByPairs>(work, weight);
}

void multiply_bytes(const Work& work, const BlockPanels& weight) {
  with_block_type(weight.type, [&]<BlockType kType>() { multiply_as<BlocksFormat<kType>>(work, weight); });
}

void multiply_bytes(const Work& work, const QuantizedPanels& weight) {
  using Fp4 = Codes<4, CodeTable::fp4>;
  switch (weight.code_type) {
    case CodeType::int4:
      return weight.group_size == 32 ? multiply_as<QuantizedFormat<Codes<4>, 32>>(work, weight)
                                     : multiply_as<QuantizedFormat<Codes<4>, 64>>(work, weight);
    case CodeType::fp4:
      return weight.group_size == 16 ? multiply_as<QuantizedFormat<Fp4, 16>>(work, weight)
                                     : multiply_as<QuantizedFormat<Fp4, 32>>(work, weight);
    case CodeType::int8: return multiply_as<QuantizedFormat<Codes<8>, 32>>(work, weight);
    case CodeType::fp8: return multiply_with<FloatTiles>(work, weight);  // its values fit no byte
  }
}

#endif

void choose_tiles(ThreadPool& pool, const Linear& op, [[maybe_unused]] const BackendOptions& options,
                  std::span<float> scratch, const Grouping& grouping) {
  const Work work{pool, op, grouping, scratch};
  if (const auto* dense = dynamic_cast<const DensePanels*>(op.weight)) {
#if HWY_TARGET < HWY_AVX2
    if (options.bfloat16_activations && dense->dtype == DType::bfloat16 && instructions().has_bfloat16)
      return multiply_with<PairTiles>(work, *dense);
#endif
    return multiply_with<FloatTiles>(work, *dense);
  }
  const auto multiply_codes = [&](const auto& weight) {
#if HWY_TARGET != HWY_SCALAR
    if (options.quantize_activations) return multiply_bytes(work, weight);
#endif
    multiply_with<FloatTiles>(work, weight);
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

void linear(ThreadPool& pool, const Linear& op, const BackendOptions& options, std::span<float> scratch,
            const Grouping& grouping) {
  HWY_DYNAMIC_DISPATCH(choose_tiles)(pool, op, options, scratch, grouping);
}

int64_t linear_scratch(const ThreadPool& pool, int64_t rows, int64_t inputs) {
  return (rows + std::min<int64_t>(rows, pool.threads())) * round_up(inputs, kSliceDepth);
}

}  // namespace tercel::cpu
#endif
