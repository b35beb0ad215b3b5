// Sampling without sorting. One launch applies the masks and penalties, and summarizes each segment of each
// row. In a second, a block takes a row. Each filter is a floor under the scores. The draw is the best noisy
// score above the floor; if top-p turns out to exclude it, it becomes the floor, and the same noise picks
// again.
#include "backends/gpu/kernels/scored_row.h"

namespace tercel::gpu {
namespace {

struct Summarize {
  using Params = SampleParams;
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kBlocksPerProcessor = 4;

  TERCEL_DEVICE static void run(const Params& params) {
    const RowShare<kWarps> share(params);
    await_predecessor();
    const ScoredRow row(params, share.row);
    if (row.settings.result) row.summarize(share);
  }
};

struct Choose {
  using Params = SampleParams;
  static constexpr int kThreads = ScorePasses::kThreads;
  static constexpr int kBlocksPerProcessor = 1;
  static constexpr int kSharedBytes = sizeof(ScorePasses::Shared);

  TERCEL_DEVICE static void run(const Params& params) {
    await_predecessor();
    const ScoredRow row(params, block_index());
    if (!row.settings.result) return;
    const ScorePasses logits(row.logits);
    const ScorePasses scores(row.scores);
    int32_t token = Sampled::kNoToken;
    if (logits.best().score < INFINITY && fabsf(scores.best().score) < INFINITY) {
      token = row.settings.given;
      if (token == Sampled::kNoToken)
        token = row.is_greedy() ? scores.best().token : draw(scores, row.settings.sampling);
      if (row.settings.logprobs >= 0) report_logprobs(logits, token, row.settings);
    }
    if (thread_index() == 0) row.settings.result->token = token;
  }

  TERCEL_DEVICE static int32_t draw(const ScorePasses& scores, const Sampling& sampling) {
    const float best = scores.best().score;
    float floor =
        sampling.top_k > 0 && sampling.top_k < scores.count() ? scores.largest(sampling.top_k) : -INFINITY;
    const float wanted = sampling.top_p < 1 ? sampling.top_p * scores.mass_from(floor) : 0;
    floor = fmaxf(floor, best + logf(sampling.min_p) * sampling.temperature);
    while (true) {
      const int32_t drawn = scores.draw_from(floor);
      if (sampling.top_p >= 1 || scores[drawn] == best) return drawn;
      floor = from_key(to_key(scores[drawn] + 0.0F) + 1);
      if (scores.mass_from(floor) < wanted) return drawn;
    }
  }

  TERCEL_DEVICE static void report_logprobs(const ScorePasses& logits, int32_t chosen, const SampleRow& row) {
    Candidate best = logits.best();
    const float log_sum = best.score + logf(logits.mass_from(-INFINITY));
    const float floor = row.logprobs > 1 ? logits.floor_under(row.logprobs) : 0;
    if (thread_index() == 0) row.result->logprob = logits[chosen] - log_sum;
    for (int i = 0; i < row.logprobs; ++i) {
      const auto if_after = [&](int32_t token, float logit) {
        return best.beats({logit, token}) ? logit : -INFINITY;
      };
      if (i > 0) best = logits.best_from(floor, if_after);
      if (thread_index() != 0) continue;
      row.result->top_tokens[i] = best.token;
      row.result->top_logprobs[i] = best.score - log_sum;
    }
  }
};

}  // namespace

void launch_summarize(Stream* stream, const SampleParams& params) {
  launch<Summarize>({stream, RowShare<Summarize::kWarps>::blocks_for(params)}, params);
}

void launch_choose(Stream* stream, const SampleParams& params) {
  launch<Choose>({stream, params.op.logits.rows, Choose::kSharedBytes}, params);
}

}  // namespace tercel::gpu
