// Rules of the ops that the CPU and GPU kernels share. The reference states them again for itself.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/portable.h"
#include "tercel/ops.h"

namespace tercel {

/// The row of the table that an embed op reads for a token.
TERCEL_PORTABLE int32_t token_to_embed(const Embed& op, int64_t row) {
  const int32_t token = op.tokens[row];
  return token >= 0 ? token : std::max(0, op.sampled[~token].token);
}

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
