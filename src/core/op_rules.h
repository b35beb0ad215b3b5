// Rules of the ops that the CPU and GPU kernels share. The reference states them again for itself.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/model_ops.h"
#include "core/portable.h"
#include "tercel/ops.h"

namespace tercel {

/// The row of the table that an embed op reads for a token.
TERCEL_PORTABLE int32_t token_to_embed(const Embed& op, int64_t row) {
  const int32_t token = op.tokens[row];
  return token >= 0 ? token : std::max(0, op.sampled[~token].token);
}

/// GELU in eight instructions: max(x, 0) - |x| 2^p(|x|), where p is a minimax fit to the logarithm of the
/// normal tail. It falls for ever, so nothing needs clamping.
struct GeluCurve {
  static constexpr int kDegree = 5;

  float coefficients[kDegree + 1];  ///< the highest first

  /// Within 6e-7.
  static constexpr GeluCurve exact() {
    return {-0.00048810212F, 0.0071987184F, -0.052146632F, -0.45959584F, -1.1510005F, -1};
  }
  /// Within 6e-6 of `Activation::gelu_tanh`.
  static constexpr GeluCurve by_tanh() {
    return {-0.0021063565F, 0.0097225569F, -0.05021873F, -0.46177872F, -1.1502735F, -1};
  }
};

/// The rows that one output of a pool op takes, and how much each of them counts in a sum.
struct PooledRows {
  TERCEL_PORTABLE PooledRows(const Pool& op, int64_t output)
      : begin(std::clamp(op.starts[output], 0, static_cast<int32_t>(op.input.rows))),
        end(std::clamp(op.starts[output + 1], begin, static_cast<int32_t>(op.input.rows))) {
    const auto count = static_cast<float>(end - begin);
    if (begin == end) return;
    if (op.pooling == Pooling::first) end = begin + 1;
    if (op.pooling == Pooling::last) begin = end - 1;
    if (op.pooling == Pooling::mean) share = 1 / count;
    if (op.pooling == Pooling::sum_over_root) share = 1 / sqrtf(count);
    if (op.pooling == Pooling::weighted_mean) share = growth = 2 / (count * (count + 1));
    takes_max = op.pooling == Pooling::max;
  }

  TERCEL_PORTABLE float nothing() const { return takes_max ? -INFINITY : 0; }
  TERCEL_PORTABLE float weight(int32_t row) const { return share + growth * static_cast<float>(row - begin); }
  TERCEL_PORTABLE float combine(float a, float b) const {
    return !takes_max ? a + b : a > b || std::isnan(a) ? a : b;
  }

  int32_t begin;
  int32_t end;
  float share = 1;
  float growth = 0;
  bool takes_max = false;
};

TERCEL_PORTABLE bool is_allowed(const uint32_t* mask, int32_t token) {
  return !mask || (mask[token / 32] >> (token % 32) & 1) != 0;
}

/// `latest` is the token of `SampleRow::latest`.
TERCEL_PORTABLE float adjusted_logit(const Sampling& sampling, float logit, const AdjustedToken& entry,
                                     int32_t latest) {
  const int32_t generated = entry.token == latest ? std::max(entry.generated, 0) + 1 : entry.generated;
  logit += entry.bias;
  if (generated == AdjustedToken::kUnseen) return logit;
  logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
  if (generated == 0) return logit;
  return logit - sampling.frequency_penalty * static_cast<float>(generated) - sampling.presence_penalty;
}

}  // namespace tercel
