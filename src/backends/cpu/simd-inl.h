// Vector helpers for the kernels. Highway includes this once for each instruction set.
#if defined(TERCEL_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCEL_CPU_SIMD_INL_H
#undef TERCEL_CPU_SIMD_INL_H
#else
#define TERCEL_CPU_SIMD_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include "core/float16.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Vec splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE void store(Vec vector, float* to) { hn::StoreU(vector, kFloats, to); }
HWY_INLINE float sum_of(Vec vector) { return hn::GetLane(hn::SumOfLanes(kFloats, vector)); }

HWY_INLINE Vec load(const float* from) { return hn::LoadU(kFloats, from); }

HWY_INLINE Vec load(const Float16* from) {
  const hn::Rebind<hwy::float16_t, Floats> halves;
  return hn::PromoteTo(kFloats, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(from)));
}

HWY_INLINE Vec load(const BFloat16* from) {
  const hn::Rebind<hwy::bfloat16_t, Floats> halves;
  return hn::PromoteTo(kFloats, hn::LoadU(halves, reinterpret_cast<const hwy::bfloat16_t*>(from)));
}

/// Exactly 0 for minus infinity, and finite however large x is.
HWY_INLINE Vec exp_of(Vec x) {
  constexpr float kLimit = 87;
  const Vec bounded = hn::IfThenElse(hn::Gt(x, splat(kLimit)), splat(kLimit), x);
  return hn::IfThenZeroElse(hn::Lt(x, splat(-kLimit)), hn::Exp(kFloats, bounded));
}

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
