// Products of bfloat16 weights with an input that is rounded to bfloat16, by AVX-512's dot product. A pair of
// values takes the place of a float32, so these are `FloatTiles` with another instruction, and half as many
// steps. Highway includes this once for each instruction set.
#if defined(TERCEL_CPU_PAIR_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCEL_CPU_PAIR_TILES_INL_H
#undef TERCEL_CPU_PAIR_TILES_INL_H
#else
#define TERCEL_CPU_PAIR_TILES_INL_H
#endif

#include "backends/cpu/float_tiles-inl.h"

#if HWY_TARGET < HWY_AVX2
HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {

/// Needs `Instructions::has_bfloat16`.
class PairTiles : FloatTiles {
 public:
  using FloatTiles::Slice;

  static constexpr int64_t kDepth = 2 * kSliceDepth;

  static void stage(const float* values, Slice& slice) {
    for (int64_t k = 0; k < kSliceDepth; k += kLanes) {
      Vec pairs;
      asm("vcvtne2ps2bf16 %1, %2, %0"
          : "=v"(pairs.raw)
          : "v"(load(values + 2 * k).raw), "v"(load(values + 2 * k + kLanes).raw));
      store(pairs, slice.values + k);
    }
  }

  static void multiply(std::span<const Slice> rows, const DensePanels& weight, int64_t panel, int64_t first,
                       float* sums) {
    const Pairs weights{{reinterpret_cast<const float*>(weight.at<BFloat16>(panel, first))}};
    multiply_slice(rows[0].values, std::ssize(rows), weights, std::min(kDepth, weight.depth - first) / 2,
                   sums);
  }

 private:
  struct Pairs : Dense<float> {
    static HWY_INLINE void add(Vec& sum, Vec input, Vec weights) {
      asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(input.raw), "v"(weights.raw));
    }
  };
};

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
