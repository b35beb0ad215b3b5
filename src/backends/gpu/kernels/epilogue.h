// What follows a product: bias, activation, gate, residual, rotation and the write to the cache.
#pragma once

#include "backends/gpu/kernels/values.h"
#include "backends/gpu/launchers.h"
#include "core/attention_rules.h"

namespace tercel::gpu {

TERCEL_DEVICE float activate(float x, Activation activation) {
  const auto times_sigmoid = [&](float of) { return x / (1 + fast_exp2(-of * kLog2E)); };
  switch (activation) {
    case Activation::silu: return times_sigmoid(x);
    case Activation::gelu: return x * (1 + erff(x * 0.70710678F)) / 2;
    case Activation::gelu_tanh: return times_sigmoid(1.59576912F * x * (1 + 0.044715F * x * x));
    case Activation::relu: return x < 0 ? 0 : x;
    case Activation::none: break;
  }
  return x;
}

/// Finishes an even output and the one after it. The constructor does all the reading, so a kernel can have
/// that under way before it has the sums.
class Epilogue {
 public:
  TERCEL_DEVICE Epilogue(const ProductParams& params, int64_t row, int output) {
    const Linear& op = params.op;
    if (row >= op.output.rows || output >= params.outputs) return;
    const bool has_second = output + 1 < params.outputs;
    if (op.bias) bias_ = {op.bias[output], has_second ? op.bias[output + 1] : 0};
    count_ = op.gated || !has_second ? 1 : 2;
    dtype_ = op.output.dtype;
    to_ = element(op.output.data, dtype_, row * op.output.stride + (op.gated ? output / 2 : output));
    if (op.accumulate) extra_ = {read(to_, dtype_, 0), count_ == 2 ? read(to_, dtype_, 1) : 0};
    if (params.appends) prepare_append(params.append, row, output);
  }

  TERCEL_DEVICE void finish(const ProductParams& params, float first, float second) const {
    if (count_ == 0) return;
    first += bias_.first;
    second += bias_.second;
    Pair result{};
    if (params.appends) {
      result = {first * extra_.first - second * extra_.second, second * extra_.first + first * extra_.second};
    } else if (params.op.gated) {
      result.first = activate(first, params.op.activation) * second + extra_.first;
    } else {
      result = {activate(first, params.op.activation) + extra_.first,
                activate(second, params.op.activation) + extra_.second};
    }
    write(to_, dtype_, 0, result.first);
    if (count_ == 2) write(to_, dtype_, 1, result.second);
  }

 private:
  struct Pair {
    float first;
    float second;
  };

  TERCEL_DEVICE void prepare_append(const RotaryAppend& op, int64_t row, int output) {
    const int channel = output % op.shape.head_size;
    const int kv_head = output / op.shape.head_size - op.shape.query_heads;  // the keys', then the values'
    const bool is_value = kv_head >= op.shape.kv_heads;
    const int32_t slot = op.slots[row];
    extra_ = {1, 0};
    if (!is_value && channel < op.rotary.size) {
      const int64_t entry = op.positions[row] * op.rotary.stride + channel / 2;
      extra_ = {static_cast<const float*>(op.rotary.cosines)[entry],
                static_cast<const float*>(op.rotary.sines)[entry]};
    }
    if (kv_head < 0) return;
    if (slot < 0) {
      count_ = 0;
      return;
    }
    const Heads& cache = is_value ? op.value_cache : op.key_cache;
    dtype_ = cache.dtype;
    const int head = is_value ? kv_head - op.shape.kv_heads : kv_head;
    to_ = element(cache.data, dtype_,
                  offset_in(cache, slot / op.pages.size, slot % op.pages.size, head) + channel);
  }

  void* to_ = nullptr;
  DType dtype_ = DType::float32;
  int count_ = 0;  ///< of values to write
  Pair bias_{};
  Pair extra_{};  ///< the residual, or the cosine and sine
};

}  // namespace tercel::gpu
