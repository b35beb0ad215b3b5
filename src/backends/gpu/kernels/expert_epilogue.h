// What follows the sums of an expert's projection. Every kernel shares it, so that their bits agree.
#pragma once

#include "backends/gpu/kernels/epilogue.h"

namespace tercel::gpu {

/// Writes what four neighbouring sums of one pair come to. `output` counts within the expert. The next
/// projection reads the padding of gated rows too, so that becomes zeros.
TERCEL_DEVICE void finish_pair(const ProductParams& params, const ExpertProjection& projection, int64_t pair,
                               int output, Epilogue::Values sums) {
  const Matrix& to = params.op.output;
  const int column = params.op.gated ? output / 2 : output;
  if (column >= to.stride) return;
  void* place = element(to.data, to.dtype, pair * to.stride + column);
  sums = Epilogue::in_full(params, sums);
  if (!params.op.gated) return write_vector(place, DType::float32, kWhole, sums);

  const Gating& gating = projection.gating;
  if (gating.limit > 0) {
    gating.clamp(sums.at[0], sums.at[1]);
    gating.clamp(sums.at[2], sums.at[3]);
  }
  const Vector<2> gated = Epilogue::gate(sums, gating.activation, {});
  *static_cast<uint32_t*>(place) =
      narrow_pair(column < to.columns ? gated.at[0] : 0, column + 1 < to.columns ? gated.at[1] : 0, to.dtype);
}

/// Adds `weight(rank) * result(rank)` to four neighbouring values of a token's output, for each rank in turn.
template <class WeightOf, class ResultOf>
TERCEL_DEVICE void add_results(const Matrix& output, int64_t token, int column, int chosen,
                               const WeightOf& weight, const ResultOf& result) {
  const int count = static_cast<int>(output.columns) - column;
  if (count <= 0) return;
  float* place = static_cast<float*>(output.data) + token * output.stride + column;
  Epilogue::Values total = read_vector<Epilogue::kWidth>(place, DType::float32, count);
  for (int rank = 0; rank < chosen; ++rank) {
    const Epilogue::Values values = result(rank);
    TERCEL_UNROLL
    for (int i = 0; i < Epilogue::kWidth; ++i) total.at[i] = fmaf(weight(rank), values.at[i], total.at[i]);
  }
  write_vector(place, DType::float32, count, total);
}

}  // namespace tercel::gpu
