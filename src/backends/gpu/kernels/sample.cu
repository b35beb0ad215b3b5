// Sampling without sorting, one block for each row. Each filter is a floor under the scores. The draw is the
// best noisy score above the floor; if top-p turns out to exclude it, it becomes the floor, and the same
// noise picks again.
#include "backends/gpu/kernels/collectives.h"
#include "backends/gpu/launchers.h"
#include "core/noise.h"
#include "core/op_rules.h"

namespace tercel::gpu {
namespace {

struct Candidate {
  float score = -INFINITY;
  int32_t token = Sampled::kNoToken;

  TERCEL_DEVICE bool beats(const Candidate& other) const {
    return score > other.score || (score == other.score && token < other.token);
  }
};

struct Better {
  TERCEL_DEVICE Candidate operator()(const Candidate& a, const Candidate& b) const {
    return b.beats(a) ? b : a;
  }
};

/// Unsigned integers in the same order as the floats that they stand for.
TERCEL_DEVICE uint32_t to_key(float score) {
  const auto bits = bits_as<uint32_t>(score);
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}
TERCEL_DEVICE float from_key(uint32_t key) { return bits_as<float>(key >> 31 != 0 ? key ^ 1U << 31 : ~key); }

/// A row of scores, which all of a block's threads pass over together.
class Scores {
 public:
  static constexpr int kThreads = 512;  // any more, and they have too few registers
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kBinsInGroup = 32;

  struct Shared {
    Candidate reduction[kThreads / kLanes];
    int32_t bins[kBins];
    int32_t groups[kBins / kBinsInGroup];
  };

  TERCEL_DEVICE Scores(const float* data, int count) : data_(data), count_(count) {}

  TERCEL_DEVICE int count() const { return count_; }
  TERCEL_DEVICE float operator[](int32_t token) const { return data_[token]; }

  /// Calls `f(token, score)` for this thread's tokens, in order.
  template <class F>
  TERCEL_DEVICE void for_each(const F& f) const {
    constexpr int kAtOnce = 16;
    for (int first = thread_index(); first < count_; first += kAtOnce * kThreads) {
      float scores[kAtOnce];
      TERCEL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) scores[i] = data_[std::min(first + i * kThreads, count_ - 1)];
      TERCEL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kThreads < count_) f(first + i * kThreads, scores[i]);
      }
    }
  }

  /// The token for which `rate(token, score)` is highest.
  template <class Rate>
  TERCEL_DEVICE Candidate best_by(const Rate& rate) const {
    Candidate best;
    for_each([&](int32_t token, float score) {
      if (const float rating = rate(token, score); rating > best.score) best = {rating, token};
    });
    return team().reduce(best, Better{});
  }

  /// NaN counts as infinity, so that it is never missed.
  TERCEL_DEVICE Candidate best() const {
    return best_by([](int32_t, float score) { return score <= INFINITY ? score : INFINITY; });
  }

  /// The sum of exp((score - best) * sharpness) over the scores from `floor` up.
  TERCEL_DEVICE float mass_from(float floor, float best, float sharpness) const {
    float mass = 0;
    for_each([&](int32_t, float score) {
      mass += score >= floor ? fast_exp2((score - best) * sharpness * kLog2E) : 0;
    });
    return team().reduce(mass, Add{});
  }

  /// The `rank`th largest score, from 1, found a digit at a time.
  TERCEL_DEVICE float largest(int rank) const {
    Shared& counts = shared();
    uint64_t known = 0;
    for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
      for (int bin = thread_index(); bin < kBins; bin += kThreads) counts.bins[bin] = 0;
      sync_block();
      for_each([&](int32_t, float score) {
        const uint32_t digits = to_key(score) >> shift;
        if (digits >> kDigitBits == known) increment_shared(&counts.bins[digits % kBins]);
      });
      sync_block();
      if (const int group = thread_index(); group < kBins / kBinsInGroup) {
        int32_t sum = 0;
        for (int i = 0; i < kBinsInGroup; ++i)
          sum += counts.bins[group * kBinsInGroup + (group + i) % kBinsInGroup];
        counts.groups[group] = sum;
      }
      sync_block();
      int group = kBins / kBinsInGroup - 1;
      for (; counts.groups[group] < rank; --group) rank -= counts.groups[group];
      int bin = (group + 1) * kBinsInGroup - 1;
      for (; counts.bins[bin] < rank; --bin) rank -= counts.bins[bin];
      known = known << kDigitBits | bin;
      sync_block();
    }
    return from_key(static_cast<uint32_t>(known));
  }

 private:
  TERCEL_DEVICE static Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
  TERCEL_DEVICE static Team team() { return {kThreads / kLanes, shared().reduction}; }

  const float* data_;
  int count_;
};

TERCEL_DEVICE Scores adjust(const Scores& logits, const SampleRow& row, float* scores) {
  const int32_t latest = row.latest ? row.latest->token : Sampled::kNoToken;
  logits.for_each([&](int32_t token, float logit) {
    const float score = token == latest ? penalize(row.sampling, logit, 1) : logit;
    scores[token] = is_allowed(row.mask, token) ? score : -INFINITY;
  });
  sync_block();
  for (int i = thread_index(); i < row.seen_count; i += Scores::kThreads) {
    const SeenToken seen = row.seen[i];
    if (seen.token >= logits.count() || !is_allowed(row.mask, seen.token)) continue;
    scores[seen.token] =
        penalize(row.sampling, logits[seen.token], seen.generated + (seen.token == latest ? 1 : 0));
  }
  sync_block();
  return {scores, logits.count()};
}

TERCEL_DEVICE int32_t draw(const Scores& scores, float best, const SampleRow& row) {
  const Sampling& sampling = row.sampling;
  const float sharpness = 1 / sampling.temperature;
  const uint64_t key = noise_key(row.seed, row.position);

  float floor =
      sampling.top_k > 0 && sampling.top_k < scores.count() ? scores.largest(sampling.top_k) : -INFINITY;
  const float wanted = sampling.top_p < 1 ? sampling.top_p * scores.mass_from(floor, best, sharpness) : 0;
  floor = fmaxf(floor, best + logf(sampling.min_p) * sampling.temperature);
  while (true) {
    const Candidate drawn = scores.best_by([&](int32_t token, float score) {
      return score >= floor ? (score - best) * sharpness + gumbel_noise(key, token) : -INFINITY;
    });
    if (sampling.top_p >= 1 || scores[drawn.token] == best) return drawn.token;
    floor = from_key(to_key(scores[drawn.token] + 0.0F) + 1);
    if (scores.mass_from(floor, best, sharpness) < wanted) return drawn.token;
  }
}

TERCEL_DEVICE void report_logprobs(const Scores& logits, Candidate best, int32_t chosen,
                                   const SampleRow& row) {
  const float log_sum = best.score + logf(logits.mass_from(-INFINITY, best.score, 1));
  if (thread_index() == 0) row.result->logprob = logits[chosen] - log_sum;
  for (int i = 0; i < row.logprobs; ++i) {
    if (i > 0)
      best = logits.best_by([&](int32_t token, float logit) {
        return best.beats({logit, token}) ? logit : -INFINITY;
      });
    if (thread_index() != 0) continue;
    row.result->top_tokens[i] = best.token;
    row.result->top_logprobs[i] = best.score - log_sum;
  }
}

struct SampleOneRow {
  using Params = SampleParams;
  static constexpr int kThreads = Scores::kThreads;
  static constexpr int kBlocksPerProcessor = 1;

  TERCEL_DEVICE static void run(const Params& params) {
    await_predecessor();
    const Matrix& matrix = params.op.logits;
    const SampleRow& row = params.op.rows[block_index()];
    if (!row.result) return;
    const Scores logits(static_cast<const float*>(matrix.data) + block_index() * matrix.stride,
                        static_cast<int>(matrix.columns));
    const Candidate likeliest = logits.best();

    Scores scores = logits;
    Candidate best = likeliest;
    if (row.mask || row.latest || row.seen_count > 0) {
      scores = adjust(logits, row, params.scores + block_index() * matrix.columns);
      best = scores.best();
    }
    int32_t token = Sampled::kNoToken;
    if (likeliest.score < INFINITY && fabsf(best.score) < INFINITY) {
      token = row.sampling.temperature < Sampling::kGreedyBelow ? best.token : draw(scores, best.score, row);
      if (row.logprobs >= 0) report_logprobs(logits, likeliest, token, row);
    }
    if (thread_index() == 0) row.result->token = token;
  }
};

}  // namespace

void launch_sample(Stream* stream, const SampleParams& params) {
  launch<SampleOneRow>({stream, params.op.logits.rows, sizeof(Scores::Shared)}, params);
}

}  // namespace tercel::gpu
