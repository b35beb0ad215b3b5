// Sampling without sorting. Each filter is a floor under the scores. The draw is the best noisy score above
// the floor; if top-p turns out to exclude it, it becomes the floor, and the same noise picks again.
#include <algorithm>
#include <cmath>
#include <functional>

#include "backends/cpu/kernels.h"
#include "core/noise.h"
#include "core/op_rules.h"

namespace tercel::cpu {
namespace {

using Scores = std::span<const float>;

float mass_from(Scores scores, float floor, float best) {
  double mass = 0;
  for (const float score : scores) mass += score >= floor ? std::exp(score - best) : 0;
  return static_cast<float>(mass);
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
    std::ranges::copy(scores, scratch.begin());
    std::ranges::nth_element(scratch, scratch.begin() + sampling.top_k - 1, std::greater{});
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

void report_logprobs(Scores logits, int32_t alternatives, std::span<float> scratch, Sampled& result) {
  const float best = std::ranges::max(logits);
  const float log_sum = best + std::log(mass_from(logits, -INFINITY, best));
  result.logprob = logits[result.token] - log_sum;
  std::ranges::copy(logits, scratch.begin());
  for (int32_t i = 0; i < alternatives; ++i) {
    const auto next = std::ranges::max_element(scratch);
    result.top_tokens[i] =
        *next > -INFINITY ? static_cast<int32_t>(next - scratch.begin()) : Sampled::kNoToken;
    result.top_logprobs[i] = *next - log_sum;
    *next = -INFINITY;
  }
}

Sampled sample_row(Scores logits, const SampleRow& row, std::span<float> scores, std::span<float> scratch) {
  Sampled result{};
  result.token = Sampled::kNoToken;
  if (std::ranges::count_if(logits, [](float logit) { return !(logit < INFINITY); }) > 0) return result;
  adjust(logits, row, scores);
  const auto favourite = static_cast<int32_t>(std::ranges::max_element(scores) - scores.begin());
  if (!std::isfinite(scores[favourite])) return result;
  const bool greedy = row.sampling.temperature < Sampling::kGreedyBelow;
  result.token = row.given;
  if (row.given == Sampled::kNoToken)
    result.token = greedy ? favourite : draw(scores, favourite, row, scratch);
  if (row.logprobs >= 0) report_logprobs(logits, row.logprobs, scratch, result);
  return result;
}

}  // namespace

void sample(ThreadPool& pool, const Sample& op, float* scratch) {
  const int64_t width = op.logits.columns;
  pool.for_each(op.logits.rows, [&](int64_t i) {
    const SampleRow& row = op.rows[i];
    if (!row.result) return;
    const Scores logits(static_cast<const float*>(op.logits.data) + i * op.logits.stride, width);
    const std::span mine(scratch + 2 * i * width, 2 * width);
    *row.result = sample_row(logits, row, mine.first(width), mine.last(width));
  });
}

}  // namespace tercel::cpu
