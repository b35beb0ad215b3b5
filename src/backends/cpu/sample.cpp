// Sampling that sorts at most the top k. Each filter is a floor under the scores. The draw is the best noisy
// score above the floor; if top-p turns out to exclude it, it becomes the floor, and the same noise picks
// again.
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numbers>

#include "backends/cpu/kernels.h"
#include "core/noise.h"
#include "core/op_rules.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/sample.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {
namespace {

using Scores = std::span<const float>;

/// The scores from `first` on, and past their end minus infinity.
HWY_INLINE Vec load_from(Scores scores, int64_t first) {
  if (first + kLanes <= std::ssize(scores)) return load(&scores[first]);
  float rest[kLanes];
  std::fill(std::ranges::copy(scores.subspan(first), rest).out, std::end(rest), -INFINITY);
  return load(rest);
}

float mass_from(Scores scores, float floor, float best) {
  constexpr int64_t kRun = 1024;  // of scores that float32 adds well enough
  double mass = 0;
  for (int64_t first = 0; first < std::ssize(scores); first += kRun) {
    Vec sums = splat(0);
    for (int64_t i = first; i < std::min(first + kRun, std::ssize(scores)); i += kLanes) {
      const Vec score = load_from(scores, i);
      sums =
          hn::Add(sums, hn::IfThenElseZero(hn::Ge(score, splat(floor)), exp_of(hn::Sub(score, splat(best)))));
    }
    mass += hn::GetLane(hn::SumOfLanes(kFloats, sums));
  }
  return static_cast<float>(mass);
}

/// The first of the best, or `kNoToken` if any is NaN or plus infinity.
int32_t best_of(Scores scores) {
  Vec best = splat(-INFINITY);
  for (int64_t i = 0; i < std::ssize(scores); i += kLanes) {
    const Vec score = load_from(scores, i);
    if (!hn::AllTrue(kFloats, hn::Lt(score, splat(INFINITY)))) return Sampled::kNoToken;
    best = hn::Max(best, score);
  }
  best = hn::MaxOfLanes(kFloats, best);
  int64_t first = 0;
  while (hn::AllFalse(kFloats, hn::Eq(load_from(scores, first), best))) first += kLanes;
  return static_cast<int32_t>(first + hn::FindFirstTrue(kFloats, hn::Eq(load_from(scores, first), best)));
}

void adjust(Scores logits, const SampleRow& row, std::span<float> scores) {
  std::ranges::copy(logits, scores.begin());
  const int32_t latest = row.latest ? row.latest->token : Sampled::kNoToken;
  const auto apply = [&](const AdjustedToken& entry) {
    if (entry.token < 0 || entry.token >= std::ssize(logits)) return;
    scores[entry.token] = adjusted_logit(row.sampling, logits[entry.token], entry, latest);
  };
  apply({latest, 0});
  std::ranges::for_each(std::span(row.adjusted, row.adjusted_count), apply);
  for (int32_t token = 0; row.mask && token < std::ssize(scores); ++token) {
    if (!is_allowed(row.mask, token)) scores[token] = -INFINITY;
  }
}

int32_t noisy_best(Scores scores, float floor, uint64_t key, int32_t favourite) {
  int32_t winner = favourite;
  float record = scores[favourite] + gumbel_noise(key, favourite);
  for (int32_t token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] < floor || scores[token] + kMaxGumbelNoise < record) continue;
    // Noise is less than -log(uniform), so the uniform's leading zeros rule out most tokens without a
    // logarithm.
    const auto halvings = static_cast<float>(std::countl_zero(random_bits(key, token)) + 2);
    if (scores[token] + halvings * std::numbers::ln2_v<float> < record) continue;
    if (const float noisy = scores[token] + gumbel_noise(key, token); noisy > record) {
      winner = token;
      record = noisy;
    }
  }
  return winner;
}

int32_t draw(std::span<float> scores, int32_t favourite, const SampleRow& row, std::span<float> scratch) {
  const Sampling& sampling = row.sampling;
  const float best = scores[favourite];
  for (float& score : scores) score = (score - best) / sampling.temperature;

  float floor = -INFINITY;
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(scores)) {
    std::ranges::partial_sort_copy(scores, scratch.first(sampling.top_k), std::greater{});
    floor = scratch[sampling.top_k - 1];
  }
  const float wanted = sampling.top_p < 1 ? sampling.top_p * mass_from(scores, floor, 0) : 0;
  floor = std::max(floor, std::log(sampling.min_p));
  while (true) {
    const int32_t token = noisy_best(scores, floor, noise_key(row.seed, row.position), favourite);
    floor = std::nextafter(scores[token], INFINITY);
    if (sampling.top_p >= 1 || scores[token] == 0 || mass_from(scores, floor, 0) < wanted) return token;
  }
}

void report_logprobs(Scores logits, float best, int32_t alternatives, std::span<float> scratch,
                     Sampled& result) {
  const float log_sum = best + std::log(mass_from(logits, -INFINITY, best));
  result.logprob = logits[result.token] - log_sum;
  std::ranges::copy(logits, scratch.begin());
  for (int32_t i = 0; i < alternatives; ++i) {
    const auto next = scratch.begin() + best_of(scratch);
    result.top_tokens[i] =
        *next > -INFINITY ? static_cast<int32_t>(next - scratch.begin()) : Sampled::kNoToken;
    result.top_logprobs[i] = *next - log_sum;
    *next = -INFINITY;
  }
}

Sampled sample_row(Scores logits, const SampleRow& row, std::span<float> scores, std::span<float> scratch) {
  Sampled result{};
  result.token = Sampled::kNoToken;
  const int32_t likeliest = best_of(logits);
  if (likeliest == Sampled::kNoToken) return result;
  adjust(logits, row, scores);
  const int32_t favourite = best_of(scores);
  if (favourite == Sampled::kNoToken || !std::isfinite(scores[favourite])) return result;
  const bool greedy = row.sampling.temperature < Sampling::kGreedyBelow;
  result.token = row.given;
  if (row.given == Sampled::kNoToken)
    result.token = greedy ? favourite : draw(scores, favourite, row, scratch);
  if (row.logprobs >= 0) report_logprobs(logits, logits[likeliest], row.logprobs, scratch, result);
  return result;
}

void sample_rows(ThreadPool& pool, const Sample& op, float* scratch) {
  const int64_t width = op.logits.columns;
  pool.for_each(op.logits.rows, [&](int64_t i) {
    const SampleRow& row = op.rows[i];
    if (!row.result) return;
    const Scores logits(static_cast<const float*>(op.logits.data) + i * op.logits.stride, width);
    const std::span mine(scratch + 2 * i * width, 2 * width);
    *row.result = sample_row(logits, row, mine.first(width), mine.last(width));
  });
}

}  // namespace
}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tercel::cpu {

HWY_EXPORT(sample_rows);

void sample(ThreadPool& pool, const Sample& op, float* scratch) {
  HWY_DYNAMIC_DISPATCH(sample_rows)(pool, op, scratch);
}

}  // namespace tercel::cpu
#endif
