// What follows the sums of an expert's projection. Every kernel shares it, so that their bits agree.
#pragma once

#include "backends/gpu/kernels/epilogue.h"

namespace tercel::gpu {

/// A pair's result is rounded to the weight's type, which halves the traffic of a prefill's largest matrix.
/// It is first divided by this, so that float16 has room for the huge values that a few experts add to the
/// residual stream.
constexpr float kResultUnit = 16;

TERCEL_DEVICE float in_result_unit(const ProductParams& params, float sum) {
  return sum * (params.weight.unit * (1 / kResultUnit));
}

/// A token's results are added to its output from the best expert's to the worst's.
TERCEL_DEVICE float add_result(float total, float weight, float result) {
  return fmaf(weight * kResultUnit, result, total);
}

/// Writes what four neighbouring sums of a pair come to, for any number of pairs.
class PairEpilogue {
 public:
  /// `output` counts within the expert.
  TERCEL_DEVICE PairEpilogue(const ProductParams& params, int output)
      : params_(params), to_(params.op.output), column_(params.op.gated ? output / 2 : output) {}

  TERCEL_DEVICE void write_plain(int pair, Epilogue::Values sums, DType dtype) const {
    TERCEL_UNROLL
    for (float& sum : sums.at) sum = in_result_unit(params_, sum);
    if (column_ < to_.stride) write_vector(place(pair), dtype, kWhole, sums);
  }

  /// The next projection reads the padding of these rows too, so that becomes zeros.
  TERCEL_DEVICE void write_gated(int pair, Epilogue::Values sums, const Gating& gating, DType dtype) const {
    sums = Epilogue::in_full(params_, sums);
    if (gating.limit > 0) {
      gating.clamp(sums.at[0], sums.at[1]);
      gating.clamp(sums.at[2], sums.at[3]);
    }
    const Vector<2> gated = Epilogue::gate(sums, gating.activation, {});
    const uint32_t both = narrow_pair(column_ < to_.columns ? gated.at[0] : 0,
                                      column_ + 1 < to_.columns ? gated.at[1] : 0, dtype);
    if (column_ < to_.stride) *static_cast<uint32_t*>(place(pair)) = both;
  }

 private:
  TERCEL_DEVICE void* place(int pair) const {
    return static_cast<uint16_t*>(to_.data) + column_ + int64_t{pair} * static_cast<int>(to_.stride);
  }

  const ProductParams& params_;
  const Matrix& to_;
  int column_;
};

}  // namespace tercel::gpu
