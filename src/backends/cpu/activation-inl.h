// Highway includes this once for each instruction set.
#if defined(TERCEL_CPU_ACTIVATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCEL_CPU_ACTIVATION_INL_H
#undef TERCEL_CPU_ACTIVATION_INL_H
#else
#define TERCEL_CPU_ACTIVATION_INL_H
#endif

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

#include "backends/cpu/simd-inl.h"
#include "core/op_rules.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {

HWY_INLINE Vec times_sigmoid(Vec x, Vec of) { return hn::Div(x, hn::Add(splat(1), exp_of(hn::Neg(of)))); }

HWY_INLINE Vec gelu(Vec x) {
  constexpr GeluCurve kCurve = GeluCurve::exact();
  Vec power = splat(kCurve.coefficients[0]);
  for (int i = 1; i <= GeluCurve::kDegree; ++i)
    power = hn::MulAdd(power, hn::Abs(x), splat(kCurve.coefficients[i]));
  return hn::NegMulAdd(hn::Abs(x), exp_of(hn::Mul(power, splat(std::numbers::ln2_v<float>))),
                       hn::ZeroIfNegative(x));
}

/// There must be room for whole vectors.
inline void activate(Activation activation, float* values, int64_t count) {
  constexpr float kTanhFactor = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  if (activation == Activation::silu || activation == Activation::gelu_tanh) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec x = load(values + i);
      const Vec factor = hn::MulAdd(hn::Mul(x, x), splat(0.044715F * kTanhFactor), splat(kTanhFactor));
      store(times_sigmoid(x, activation == Activation::silu ? x : hn::Mul(x, factor)), values + i);
    }
  } else if (activation == Activation::gelu) {
    for (int64_t i = 0; i < count; i += kLanes) store(gelu(load(values + i)), values + i);
  } else if (activation == Activation::sigmoid) {
    for (int64_t i = 0; i < count; i += kLanes) store(times_sigmoid(splat(1), load(values + i)), values + i);
  } else if (activation == Activation::tanh) {
    for (float& x : std::span(values, count)) x = std::tanh(x);
  } else if (activation == Activation::relu) {
    for (float& x : std::span(values, count)) x = std::max(x, 0.0F);
  }
}

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
