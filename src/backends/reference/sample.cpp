#include "backends/reference/sample.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "core/noise.h"

namespace tercel::reference {
namespace {

struct Candidate {
  int32_t token;
  double score;
};
using Ranking = std::vector<Candidate>;

Ranking best_first(Ranking candidates) {
  std::ranges::stable_sort(candidates, std::greater{}, &Candidate::score);
  return candidates;
}

/// The weight of a ranking's candidates above `floor`, if the best weighs 1.
double mass_above(const Ranking& ranking, double floor) {
  double mass = 0;
  for (size_t i = 0; i < ranking.size() && ranking[i].score > floor; ++i) {
    mass += std::exp(ranking[i].score - ranking.front().score);
  }
  return mass;
}

Ranking allowed_and_penalized(std::span<const float> logits, const SampleRow& row) {
  std::map<int32_t, int> generated;
  std::vector<double> biases(logits.size());
  for (const AdjustedToken& entry : std::span(row.adjusted, row.adjusted_count)) {
    if (entry.generated != AdjustedToken::kUnseen) generated[entry.token] = entry.generated;
    if (entry.token < std::ssize(biases)) biases[entry.token] = entry.bias;
  }
  if (row.latest) ++generated[row.latest->token];

  Ranking candidates;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (row.mask && (row.mask[token / 32] & (1U << token % 32)) == 0) continue;
    double score = logits[token] + biases[token];
    if (const auto seen = generated.find(token); seen != generated.end()) {
      score *= score > 0 ? 1.0 / row.sampling.repetition_penalty : row.sampling.repetition_penalty;
      score -= double{row.sampling.frequency_penalty} * seen->second;
      score -= seen->second > 0 ? row.sampling.presence_penalty : 0;
    }
    if (score > -INFINITY) candidates.push_back({token, score});
  }
  return best_first(std::move(candidates));
}

int32_t draw(Ranking ranking, const SampleRow& row) {
  const Sampling& sampling = row.sampling;
  const auto drop_below = [&](double floor) {
    std::erase_if(ranking, [&](const Candidate& candidate) { return candidate.score < floor; });
  };
  for (Candidate& candidate : ranking) candidate.score /= sampling.temperature;
  const double best = ranking.front().score;
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(ranking))
    drop_below(ranking[sampling.top_k - 1].score);

  const double wanted = sampling.top_p * mass_above(ranking, -INFINITY);
  size_t last = 0;
  for (double mass = 1; mass < wanted && last + 1 < ranking.size();) {
    mass += std::exp(ranking[++last].score - best);
  }
  drop_below(ranking[last].score);
  drop_below(best + std::log(sampling.min_p));

  for (Candidate& candidate : ranking) {
    candidate.score += gumbel_noise(noise_key(row.seed, row.position), candidate.token);
  }
  return best_first(ranking).front().token;
}

}  // namespace

Sampled sample_row(std::span<const float> logits, const SampleRow& row) {
  Sampled result{};
  result.token = Sampled::kNoToken;
  if (std::ranges::any_of(logits, [](float logit) { return !(logit < INFINITY); })) return result;
  const Ranking ranking = allowed_and_penalized(logits, row);
  if (ranking.empty()) return result;
  result.token =
      row.sampling.temperature < Sampling::kGreedyBelow ? ranking.front().token : draw(ranking, row);
  if (row.given != Sampled::kNoToken) result.token = row.given;

  const Ranking raw = allowed_and_penalized(logits, SampleRow{});
  const double log_sum = raw.front().score + std::log(mass_above(raw, -INFINITY));
  result.logprob = static_cast<float>(logits[result.token] - log_sum);
  for (int32_t i = 0; i < row.logprobs; ++i) {
    result.top_tokens[i] = i < std::ssize(raw) ? raw[i].token : Sampled::kNoToken;
    result.top_logprobs[i] = i < std::ssize(raw) ? static_cast<float>(raw[i].score - log_sum) : -INFINITY;
  }
  return result;
}

}  // namespace tercel::reference
