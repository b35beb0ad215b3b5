// What follows a product: bias, activation, gate, residual, rotation and the write to the cache.
#pragma once

#include "backends/gpu/kernels/values.h"
#include "backends/gpu/launchers.h"
#include "core/attention_rules.h"
#include "core/op_rules.h"

namespace tercel::gpu {

TERCEL_DEVICE float gelu(float x, const GeluCurve& curve) {
  float power = curve.coefficients[0];
  TERCEL_UNROLL
  for (int i = 1; i <= GeluCurve::kDegree; ++i) power = power * fabsf(x) + curve.coefficients[i];
  return fmaxf(x, 0) - fabsf(x) * fast_exp2(power);
}

template <int kCount>
TERCEL_DEVICE void activate(Vector<kCount>& values, Activation activation) {
  if (activation == Activation::none) return;
  if (activation == Activation::silu || activation == Activation::gelu_tanh) {
    // Both are x * sigmoid(a x + b x^3).
    const float a = -kLog2E * (activation == Activation::silu ? 1 : 1.59576912F);
    const float b = activation == Activation::silu ? 0 : a * 0.044715F;
    TERCEL_UNROLL
    for (float& x : values.at) x *= fast_reciprocal(1 + fast_exp2(x * (a + b * x * x)));
    return;
  }
  TERCEL_LOOP
  for (int i = 0; i < kCount; ++i) {
    const float x = values.at[0];
    const float twice = activation == Activation::tanh ? 2 : 1;  // tanh(x) = 2 sigmoid(2 x) - 1
    values.shift(activation == Activation::gelu ? gelu(x, GeluCurve::exact())
                 : activation == Activation::relu
                     ? (x < 0 ? 0 : x)
                     : twice * fast_reciprocal(1 + fast_exp2(-twice * kLog2E * x)) - (twice - 1));
  }
}

/// All that an epilogue branches on.
struct EpilogueForm {
  TERCEL_DEVICE static EpilogueForm of(const ProductParams& params) {
    const Linear& op = params.op;
    return {op.output.dtype, op.activation, op.gated, op.accumulate, params.appends, params.output_is_whole};
  }
  bool operator==(const EpilogueForm&) const = default;

  DType dtype;
  Activation activation = Activation::none;
  bool gated = false;
  bool accumulate = false;
  bool appends = false;
  bool is_whole = true;
};

/// Finishes four neighbouring outputs, of any number of rows. The constructor reads only weights, and
/// `prepare` does the rest of the reading, so a kernel can have both under way before it has the sums.
class Epilogue {
 public:
  static constexpr int kWidth = ProductParams::kFinishedAtOnce;
  using Values = Vector<kWidth>;

  struct Row {
    void* to = nullptr;  ///< null if there is nothing to write
    Values extra{};      ///< the residual, or two cosines and two sines
  };

  Epilogue() = default;
  TERCEL_DEVICE Epilogue(const ProductParams& params, EpilogueForm form, int output) : output_(output) {
    if (params.op.bias)
      bias_ = read_vector<kWidth>(params.op.bias + output, DType::float32, params.outputs - output);
    if (form.appends) head_ = output / params.head_size;
  }

  TERCEL_DEVICE Row prepare(const ProductParams& params, EpilogueForm form, int64_t row) const {
    const Linear& op = params.op;
    if (output_ >= params.outputs) return {};
    const int shift = form.gated ? 1 : 0;
    Row prepared{element(op.output.data, form.dtype, row * op.output.stride + (output_ >> shift))};
    if (form.accumulate) prepared.extra = read_vector<kWidth>(prepared.to, form.dtype, count(params, form));
    if (form.appends) prepare_append(params.append, form.dtype, row, prepared);
    return prepared;
  }

  TERCEL_DEVICE void finish(const ProductParams& params, EpilogueForm form, const Row& row, Values y) const {
    const float* extra = row.extra.at;
    if (!row.to) return;
    TERCEL_UNROLL
    for (int i = 0; i < kWidth; ++i) y.at[i] += bias_.at[i];
    if (form.gated) {
      Vector<2> gates{y.at[0], y.at[2]};
      activate(gates, form.activation);
      return write_vector(row.to, form.dtype, count(params, form),
                          Vector<2>{gates.at[0] * y.at[1] + extra[0], gates.at[1] * y.at[3] + extra[1]});
    }
    if (form.appends) {
      y = {y.at[0] * extra[0] - y.at[1] * extra[2], y.at[1] * extra[0] + y.at[0] * extra[2],
           y.at[2] * extra[1] - y.at[3] * extra[3], y.at[3] * extra[1] + y.at[2] * extra[3]};
    } else {
      activate(y, form.activation);
      TERCEL_UNROLL
      for (int i = 0; i < kWidth; ++i) y.at[i] += extra[i];
    }
    write_vector(row.to, form.dtype, count(params, form), y);
  }

 private:
  /// Of values to write.
  TERCEL_DEVICE int count(const ProductParams& params, EpilogueForm form) const {
    if (form.is_whole && !(form.gated && form.accumulate)) return kWhole;
    return std::min(params.outputs - output_, int{kWidth}) >> (form.gated ? 1 : 0);
  }

  TERCEL_DEVICE void prepare_append(const RotaryAppend& op, DType dtype, int64_t row, Row& prepared) const {
    const int channel = output_ - head_ * op.shape.head_size;
    const int kv_head = head_ - op.shape.query_heads;  // the keys', then the values'
    const bool is_value = kv_head >= op.shape.kv_heads;
    const int32_t slot = op.slots[row];
    prepared.extra = {1, 1, 0, 0};
    if (!is_value && channel < op.rotary.size) {
      const int64_t entry = op.positions[row] * op.rotary.stride + channel / 2;
      const float* cosines = static_cast<const float*>(op.rotary.cosines) + entry;
      const float* sines = static_cast<const float*>(op.rotary.sines) + entry;
      prepared.extra = {cosines[0], cosines[1], sines[0], sines[1]};
    }
    if (kv_head < 0) return;
    const Heads& cache = is_value ? op.value_cache : op.key_cache;
    const int64_t offset = offset_in(cache, slot >> log2_of_power(op.pages.size), slot & (op.pages.size - 1),
                                     is_value ? kv_head - op.shape.kv_heads : kv_head);
    prepared.to = slot < 0 ? nullptr : element(cache.data, dtype, offset + channel);
  }

  int output_ = 0;
  int head_ = 0;
  Values bias_{};
};

/// A block's share of a product's result.
struct OutputTile {
  int64_t first_row;
  int first_output;
  int outputs;

  /// Finishes some of its rows with all the block's `threads`. `total(row, output)` gives four sums.
  template <int kAtOnce, class Total>
  TERCEL_DEVICE void finish(const ProductParams& params, EpilogueForm form, Range rows, int threads,
                            const Total& total) const {
    const int across = outputs / Epilogue::kWidth;
    const int down = threads / across;
    const int output = thread_index() % across * Epilogue::kWidth;
    const Epilogue epilogue(params, form, first_output + output);
    TERCEL_LOOP
    for (int row = rows.begin + thread_index() / across; row < rows.end; row += kAtOnce * down) {
      Epilogue::Row prepared[kAtOnce];  // together, so that their reads overlap
      TERCEL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (row + i * down < rows.end)
          prepared[i] = epilogue.prepare(params, form, first_row + row + i * down);
      }
      TERCEL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (row + i * down < rows.end)
          epilogue.finish(params, form, prepared[i], total(row + i * down, output));
      }
    }
  }

  /// Likewise, with a loop of its own for each form that a decoder has. That loop has no branches left.
  template <class T, int kAtOnce, class Total>
  TERCEL_DEVICE void finish_quickly(const ProductParams& params, Range rows, int threads,
                                    const Total& total) const {
    const EpilogueForm actual = EpilogueForm::of(params);
    const auto is_done_as = [&](EpilogueForm form) {
      if (form == actual) finish<kAtOnce>(params, form, rows, threads, total);
      return form == actual;
    };
    if (is_done_as({dtype_of<T>()}) || is_done_as({.dtype = dtype_of<T>(), .appends = true}) ||
        is_done_as({dtype_of<T>(), Activation::silu, true}) ||
        is_done_as({.dtype = DType::float32, .accumulate = true}))
      return;
    finish<1>(params, actual, rows, threads, total);
  }
};

/// The sum of `part(i)` for each i below `count`, in order, with several reads under way at once.
template <class Part>
TERCEL_DEVICE Epilogue::Values add_parts(int count, const Part& part) {
  constexpr int kAtOnce = 4;
  Epilogue::Values total{};
  TERCEL_LOOP
  for (int first = 0; first < count; first += kAtOnce) {
    Packet<float> parts[kAtOnce] = {};
    TERCEL_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < count) parts[i] = *reinterpret_cast<const Packet<float>*>(part(first + i));
    }
    TERCEL_UNROLL
    for (int i = 0; i < kAtOnce * Epilogue::kWidth; ++i)
      total.at[i % Epilogue::kWidth] += parts[i / Epilogue::kWidth].at[i % Epilogue::kWidth];
  }
  return total;
}

}  // namespace tercel::gpu
