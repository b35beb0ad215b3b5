// Matrix products. Every output is one chain of fused multiply-adds in the order of its inputs, whichever
// path computes it, and that is what makes a row's bits independent of the batch.
#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/panels.h"
#include "core/arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/linear.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kSumRegisters = HWY_ARCH_X86 && kLanes < 16 ? 12 : 24;
constexpr int64_t kTileRows = 6;      // rows whose sums are in registers together
constexpr int64_t kBlockRows = 96;    // rows that share one expansion of the weights
constexpr int64_t kBlockDepth = 128;  // inputs whose expanded weights fit the first-level cache

// A slice is some consecutive inputs of a panel. `at` gives a vector of outputs for the input k + step.
template <class T>
struct DenseSlice {
  const T* values;

  HWY_INLINE Vec at(int64_t k, int step, int64_t output) const {
    return load(values + (k + step) * kPanelWidth + output);
  }
};

struct Int4Slice {
  const uint32_t* codes;
  const Int4Panels::Group* group;

  HWY_INLINE Vec at(int64_t k, int step, int64_t output) const {
    const hn::RebindToSigned<Floats> ints;
    const auto* words = reinterpret_cast<const int32_t*>(codes + k / kInputStep * kPanelWidth + output);
    const auto code = hn::And(hn::ShiftRightSame(hn::LoadU(ints, words), 4 * step), hn::Set(ints, 15));
    return hn::MulAdd(hn::ConvertTo(kFloats, code), load(group->scales + output),
                      load(group->offsets + output));
  }
};

/// Some rows of the input, from a slice's first input on, and their running sums for one panel.
struct Rows {
  const float* input;
  int64_t stride;
  float* sums;
  int64_t count;
};

template <int64_t kRows, class Slice>
HWY_NOINLINE void multiply_tile(const Rows& rows, const Slice slice, int64_t depth) {
  constexpr auto kFitting = static_cast<int64_t>(std::bit_floor(size_t{kSumRegisters / kRows}));
  constexpr int64_t kVectors = std::min(kPanelWidth / kLanes, kFitting);
  for (int64_t first = 0; first < kPanelWidth; first += kVectors * kLanes) {
    Vec sums[kRows * kVectors];
    const auto place = [&](int64_t i) {
      return rows.sums + i / kVectors * kPanelWidth + first + i % kVectors * kLanes;
    };
#pragma GCC unroll 24
    for (int64_t i = 0; i < kRows * kVectors; ++i) sums[i] = load(place(i));
    for (int64_t k = 0; k < depth; k += kInputStep) {
#pragma GCC unroll 8
      for (int step = 0; step < kInputStep; ++step) {
        Vec weights[kVectors];
#pragma GCC unroll 16
        for (int64_t v = 0; v < kVectors; ++v) weights[v] = slice.at(k, step, first + v * kLanes);
#pragma GCC unroll 24
        for (int64_t i = 0; i < kRows * kVectors; ++i) {
          const Vec x = splat(rows.input[i / kVectors * rows.stride + k + step]);
          sums[i] = hn::MulAdd(x, weights[i % kVectors], sums[i]);
        }
      }
    }
#pragma GCC unroll 24
    for (int64_t i = 0; i < kRows * kVectors; ++i) store(sums[i], place(i));
  }
}

template <int64_t kRows = kTileRows, class Slice>
void multiply_rows(Rows rows, const Slice& slice, int64_t depth) {
  for (; rows.count >= kRows; rows.count -= kRows) {
    multiply_tile<kRows>(rows, slice, depth);
    rows.input += kRows * rows.stride;
    rows.sums += kRows * kPanelWidth;
  }
  if constexpr (kRows > 1) multiply_rows<kRows - 1>(rows, slice, depth);
}

/// A few rows expand the weights in registers. More rows share one expansion in memory.
template <class Slice>
void multiply(const Rows& rows, const Slice& slice, int64_t depth) {
  if (rows.count <= 2 * kTileRows) return multiply_rows(rows, slice, depth);
  HWY_ALIGN float expanded[kBlockDepth * kPanelWidth];
  for (int64_t k = 0; k < depth; k += kInputStep) {
    for (int step = 0; step < kInputStep; ++step) {
      for (int64_t n = 0; n < kPanelWidth; n += kLanes) {
        store(slice.at(k, step, n), expanded + (k + step) * kPanelWidth + n);
      }
    }
  }
  multiply_rows(rows, DenseSlice<float>{expanded}, depth);
}

void multiply_panel(Rows rows, const DensePanels& weight, int64_t panel) {
  with_type(weight.dtype, [&]<class T>(T) {
    for (int64_t k = 0; k < weight.depth; k += kBlockDepth, rows.input += kBlockDepth) {
      const DenseSlice<T> slice{weight.values.data<T>() + (panel * weight.depth + k) * kPanelWidth};
      multiply(rows, slice, std::min(kBlockDepth, weight.depth - k));
    }
  });
}

void multiply_panel(Rows rows, const Int4Panels& weight, int64_t panel) {
  const int64_t depth = std::min(kBlockDepth, weight.group_size);
  const auto* groups = weight.groups.data<Int4Panels::Group>() + panel * weight.groups_per_panel;
  for (int64_t k = 0; k < weight.depth; k += depth, rows.input += depth) {
    const uint32_t* codes =
        weight.codes.data<uint32_t>() + (panel * weight.depth + k) / kInputStep * kPanelWidth;
    multiply(rows, Int4Slice{codes, groups + k / weight.group_size}, std::min(depth, weight.depth - k));
  }
}

/// Takes one row's sums for a panel through the bias, the activation and the residual, to the output.
void finish(const Linear& op, int64_t row, int64_t panel, float* sums) {
  int64_t first = panel * kPanelWidth;
  int64_t width = std::min(kPanelWidth, op.weight->outputs() - first);
  for (int64_t n = 0; op.bias && n < width; ++n) sums[n] += op.bias[first + n];

  float other[kPanelWidth];
  if (op.gated) {
    first /= 2;
    width /= 2;
    for (int64_t n = 0; n < width; ++n) {
      other[n] = sums[2 * n + 1];
      sums[n] = sums[2 * n];
    }
  }
  activate(op.activation, sums, width);
  for (int64_t n = 0; op.gated && n < width; ++n) sums[n] *= other[n];

  const int64_t place = row * op.output.stride + first;
  if (op.accumulate) {
    widen(op.output.data, op.output.dtype, place, width, other);
    for (int64_t n = 0; n < width; ++n) sums[n] += other[n];
  }
  narrow(sums, op.output.data, op.output.dtype, place, width);
}

}  // namespace

void linear_block(const Linear& op, const Matrix& input, int64_t first_row, int64_t panel) {
  HWY_ALIGN float sums[kBlockRows * kPanelWidth];
  const Rows rows{static_cast<const float*>(input.data) + first_row * input.stride, input.stride, sums,
                  std::min(kBlockRows, input.rows - first_row)};
  std::fill_n(sums, rows.count * kPanelWidth, 0.0F);
  if (const auto* dense = dynamic_cast<const DensePanels*>(op.weight)) {
    multiply_panel(rows, *dense, panel);
  } else {
    multiply_panel(rows, *static_cast<const Int4Panels*>(op.weight), panel);
  }
  for (int64_t i = 0; i < rows.count; ++i) finish(op, first_row + i, panel, sums + i * kPanelWidth);
}

void linear_blocks(ThreadPool& pool, const Linear& op, const Matrix& input) {
  const int64_t panels = ceil_div(op.weight->outputs(), kPanelWidth);
  pool.for_each(panels * ceil_div(input.rows, kBlockRows),
                [&](int64_t task) { linear_block(op, input, task / panels * kBlockRows, task % panels); });
}

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tercel::cpu {

HWY_EXPORT(linear_blocks);

void linear(ThreadPool& pool, const Linear& op, const Matrix& input) {
  HWY_DYNAMIC_DISPATCH(linear_blocks)(pool, op, input);
}

}  // namespace tercel::cpu
#endif
