// Sampling without sorting. One launch applies the masks and penalties, and summarizes each segment of each
// row. In a second, a block takes a row. Each filter is a floor under the scores. The draw is the best noisy
// score above the floor; if top-p turns out to exclude it, it becomes the floor, and the same noise picks
// again.
#include "backends/gpu/kernels/token_scores.h"
#include "core/op_rules.h"

namespace tercel::gpu {
namespace {

struct Row {
  TERCEL_DEVICE Row(const SampleParams& params, int64_t index) : settings(params.op.rows[index]) {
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

  SampleRow settings;
  TokenScores logits;
  TokenScores scores;
  float* adjusted;  ///< null if the scores are the logits
};

struct Summarize {
  using Params = SampleParams;
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kBlocksPerProcessor = 4;

  TERCEL_DEVICE static void run(const Params& params) {
    const int blocks = ceil_div(params.segments, kWarps);
    const int first = block_index() % blocks * kWarps;
    await_predecessor();
    const Row row(params, block_index() / blocks);
    if (!row.settings.result) return;
    if (row.adjusted) adjust(row, first);
    if (const int segment = first + warp_index(); segment < params.segments) {
      if (row.logits.summaries != row.scores.summaries) row.logits.summarize(segment, false);
      row.scores.summarize(segment, !row.is_greedy());
    }
  }

  TERCEL_DEVICE static void adjust(const Row& row, int first_segment) {
    const SampleRow& settings = row.settings;
    const int32_t latest = settings.latest ? settings.latest->token : Sampled::kNoToken;
    row.logits.visit(first_segment + warp_index(), [&](int32_t token, float logit) {
      const float score =
          token == latest ? adjusted_logit(settings.sampling, logit, {token, 0}, latest) : logit;
      row.adjusted[token] = is_allowed(settings.mask, token) ? score : -INFINITY;
    });
    sync_block();
    const int begin = first_segment * Segment::kTokens;
    const int end = std::min(begin + kWarps * Segment::kTokens, row.logits.count);
    for (int i = thread_index(); i < settings.adjusted_count; i += kThreads) {
      const AdjustedToken entry = settings.adjusted[i];
      if (entry.token < begin || entry.token >= end || !is_allowed(settings.mask, entry.token)) continue;
      row.adjusted[entry.token] =
          adjusted_logit(settings.sampling, row.logits.data[entry.token], entry, latest);
    }
    sync_block();
  }
};

struct Choose {
  using Params = SampleParams;
  static constexpr int kThreads = ScorePasses::kThreads;
  static constexpr int kBlocksPerProcessor = 1;
  static constexpr int kSharedBytes = sizeof(ScorePasses::Shared);

  TERCEL_DEVICE static void run(const Params& params) {
    await_predecessor();
    const Row row(params, block_index());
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

void launch_sample(Stream* stream, const SampleParams& params) {
  const int64_t rows = params.op.logits.rows;
  launch<Summarize>({stream, rows * ceil_div(params.segments, Summarize::kWarps)}, params);
  launch<Choose>({stream, rows, Choose::kSharedBytes}, params);
}

}  // namespace tercel::gpu
