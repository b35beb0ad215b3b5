// One row of a sample op: its logits, and its scores after any mask and penalties.
#pragma once

#include "backends/gpu/kernels/token_scores.h"
#include "core/op_rules.h"

namespace tercel::gpu {

/// A block's share of a row, which is a segment for each warp. Blocks take the segments in turn, since the
/// likely tokens crowd the start of a vocabulary.
template <int kWarps>
struct RowShare {
  static int64_t blocks_for(const SampleParams& params) {
    return params.op.logits.rows * ceil_div(params.segments, kWarps);
  }

  TERCEL_DEVICE explicit RowShare(const SampleParams& params)
      : parts(ceil_div(params.segments, kWarps)), row(block_index() / parts), part(block_index() % parts) {}

  /// This warp's, which may be past the last.
  TERCEL_DEVICE int segment() const { return warp_index() * parts + part; }
  TERCEL_DEVICE bool has(int32_t token) const { return token / Segment::kTokens % parts == part; }

  int parts;
  int row;
  int part;
};

struct ScoredRow {
  TERCEL_DEVICE ScoredRow(const SampleParams& params, int64_t index) : settings(params.op.rows[index]) {
    const Matrix& matrix = params.op.logits;
    const auto count = static_cast<int>(matrix.columns);
    logits = {static_cast<const float*>(matrix.data) + index * matrix.stride, count,
              params.summaries + index * 2 * params.segments};
    adjusted = settings.mask || settings.latest || settings.adjusted_count > 0 ? params.scores + index * count
                                                                               : nullptr;
    scores = {
        adjusted ? adjusted : logits.data,
        count,
        logits.summaries + params.segments,
        {is_greedy() ? 1 : 1 / settings.sampling.temperature, noise_key(settings.seed, settings.position)}};
    if (!adjusted && settings.logprobs < 0) logits = scores;  // only their best is wanted
  }

  TERCEL_DEVICE bool is_greedy() const { return settings.sampling.temperature < Sampling::kGreedyBelow; }

  /// The whole block calls this.
  template <int kWarps>
  TERCEL_DEVICE void summarize(const RowShare<kWarps>& share) const {
    if (adjusted) adjust(share);
    if (share.segment() * Segment::kTokens >= logits.count) return;
    if (logits.summaries != scores.summaries) logits.summarize(share.segment(), false);
    scores.summarize(share.segment(), !is_greedy());
  }

  SampleRow settings;
  TokenScores logits;
  TokenScores scores;
  float* adjusted;  ///< null if the scores are the logits

 private:
  template <int kWarps>
  TERCEL_DEVICE void adjust(const RowShare<kWarps>& share) const {
    const int32_t latest = settings.latest ? settings.latest->token : Sampled::kNoToken;
    logits.visit(share.segment(), [&](int32_t token, float logit) {
      const float score =
          token == latest ? adjusted_logit(settings.sampling, logit, {token, 0}, latest) : logit;
      adjusted[token] = is_allowed(settings.mask, token) ? score : -INFINITY;
    });
    sync_block();
    for (int i = thread_index(); i < settings.adjusted_count; i += kWarps * kLanes) {
      const AdjustedToken entry = settings.adjusted[i];
      if (entry.token < logits.count && share.has(entry.token) && is_allowed(settings.mask, entry.token))
        adjusted[entry.token] = adjusted_logit(settings.sampling, logits.data[entry.token], entry, latest);
    }
    sync_block();
  }
};

}  // namespace tercel::gpu
