#include <cmath>

#include "support/device.h"

namespace tercel::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

/// Samples every row from the same logits.
std::vector<Sampled> sample(Device& on, const Floats& logits, std::vector<SampleRow> rows) {
  Sampled* results = on.put(std::vector<Sampled>(rows.size()));
  Floats all;
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i].result = results + i;
    all.insert(all.end(), logits.begin(), logits.end());
  }
  on->sample(on.context(), {on.matrix(all, std::ssize(logits), DType::float32), on.put(rows)});
  return on.fetch(results);
}

Ints tokens(Device& on, const Floats& logits, const std::vector<SampleRow>& rows) {
  Ints chosen;
  for (const Sampled& sampled : sample(on, logits, rows)) chosen.push_back(sampled.token);
  return chosen;
}

std::vector<SampleRow> draws(const Sampling& sampling, int32_t count) {
  std::vector<SampleRow> rows(count);
  for (int32_t i = 0; i < count; ++i) rows[i] = {sampling, 42, i};
  return rows;
}

Floats logs_of(Floats shares) {
  for (float& share : shares) share = std::log(share);
  return shares;
}

constexpr Sampling kGreedy{.temperature = 0};

class SampleTest : public ::testing::TestWithParam<std::string> {
 protected:
  Device device{{GetParam(), DType::float16}};
};

TEST_P(SampleTest, GreedyTakesTheFirstOfTheBest) {
  Floats logits(5000, -1);
  logits[4001] = logits[1500] = 3;
  EXPECT_THAT(tokens(device, logits, {{kGreedy}}), ElementsAre(1500));
}

TEST_P(SampleTest, DrawsWhatTheReferenceDraws) {
  Device reference({"reference", DType::float32});
  const Floats logits = random_floats(3001, 1, 2);
  for (const Sampling& sampling : {Sampling{},
                                   {.temperature = 0.6, .top_k = 20},
                                   {.temperature = 1.3, .top_p = 0.4},
                                   {.min_p = 0.1},
                                   {.temperature = 2, .top_k = 300, .top_p = 0.8, .min_p = 0.01},
                                   {.top_p = 0}}) {
    EXPECT_EQ(tokens(device, logits, draws(sampling, 8)), tokens(reference, logits, draws(sampling, 8)));
  }
}

TEST_P(SampleTest, AgreesWithTheReferenceOnAWideRowWithEverySetting) {
  const auto outcome = [](Device& on) {
    std::vector<uint32_t> mask(250, 0xfff0fff0);
    std::fill_n(mask.begin() + 16, 40, 0);
    std::vector<AdjustedToken> seen;
    for (int32_t token = 0; token < 8000; token += 3)
      seen.push_back({token, token % 4 - 1, token % 5 == 0 ? 1.5F : 0});
    std::vector<SampleRow> rows = draws({1.3, 0.2, 0.1, 0.8, 12, 0.9}, 4);
    rows[1].sampling.top_k = 0;
    for (SampleRow& row : rows) {
      row = {row.sampling,
             row.seed,
             row.position,
             5,
             on.put(mask),
             on.put(seen),
             static_cast<int32_t>(seen.size())};
    }
    std::pair<Ints, Floats> all;
    for (const Sampled& sampled : sample(on, random_floats(8000, 3, 2), rows)) {
      all.first.push_back(sampled.token);
      all.first.insert(all.first.end(), sampled.top_tokens, sampled.top_tokens + 5);
      all.second.insert(all.second.end(), {sampled.logprob, sampled.top_logprobs[4]});
    }
    return all;
  };
  Device reference({"reference", DType::float32});
  const auto [tokens, logprobs] = outcome(device);
  EXPECT_EQ(tokens, outcome(reference).first);
  EXPECT_TRUE(are_close(logprobs, outcome(reference).second, 1e-5));
}

TEST_P(SampleTest, DrawsInProportionAmongTheTokensThatAreKept) {
  constexpr int32_t kDraws = 400;
  const Floats logits = logs_of({0.1, 0.4, 0.2, 0.3});
  for (const Sampling& sampling : {Sampling{.top_k = 2}, {.top_p = 0.65}, {.min_p = 0.6}}) {
    const Ints drawn = tokens(device, logits, draws(sampling, kDraws));
    EXPECT_THAT(drawn, Each(::testing::AnyOf(1, 3)));
    EXPECT_NEAR(std::ranges::count(drawn, 1), kDraws * 4.0 / 7, 35);  // 3.5 deviations
  }
}

TEST_P(SampleTest, AppliesPenalties) {
  const Floats logits = {4, 3, 1.9, -1};
  const AdjustedToken* seen = device.put(std::vector<AdjustedToken>{{0, 2}, {1, 0}});
  const Sampled* latest = device.put(std::vector<Sampled>{{0}});
  EXPECT_THAT(
      tokens(
          device, logits,
          {{.sampling = {.repetition_penalty = 2.2, .temperature = 0}, .adjusted = seen, .adjusted_count = 2},
           {.sampling = {.frequency_penalty = 0.4, .temperature = 0}, .adjusted = seen, .adjusted_count = 2},
           {.sampling = {.frequency_penalty = 0.4, .temperature = 0},
            .adjusted = seen,
            .adjusted_count = 2,
            .latest = latest},
           {.sampling = {.presence_penalty = 1.5, .temperature = 0}, .adjusted = seen, .adjusted_count = 2}}),
      ElementsAre(2, 0, 1, 1));
}

TEST_P(SampleTest, AddsBiasesBeforeThePenalties) {
  const auto choice = [&](const AdjustedToken& entry, const Sampled* latest = nullptr) {
    return tokens(device, {4, 3, 1},
                  {{.sampling = {.repetition_penalty = 2, .temperature = 0},
                    .adjusted = device.put(std::vector{entry}),
                    .adjusted_count = 1,
                    .latest = latest}})[0];
  };
  EXPECT_EQ(choice({2, AdjustedToken::kUnseen, 5}), 2);
  EXPECT_EQ(choice({2, 0, 5}), 0);
  EXPECT_EQ(choice({2, AdjustedToken::kUnseen, 5}, device.put(std::vector<Sampled>{{2}})), 0);
  EXPECT_EQ(choice({0, AdjustedToken::kUnseen, -INFINITY}), 1);
}

TEST_P(SampleTest, ScoresAGivenToken) {
  const Sampled result = sample(device, logs_of({1, 4, 2, 3}), {{.logprobs = 1, .given = 2}})[0];
  EXPECT_EQ(result.token, 2);
  EXPECT_EQ(result.top_tokens[0], 1);
  EXPECT_TRUE(are_close({result.logprob}, logs_of({0.2}), 1e-5));
}

TEST_P(SampleTest, ObeysEachRowsMask) {
  const auto masked = [&](uint32_t low, uint32_t high) {
    return SampleRow{.mask = device.put(std::vector{low, high})};
  };
  EXPECT_THAT(tokens(device, random_floats(40, 2), {masked(0, 1 << 5), masked(1 << 31, 0), masked(0, 0)}),
              ElementsAre(37, 31, Sampled::kNoToken));
}

TEST_P(SampleTest, ReportsTheModelsOwnLogprobs) {
  const SampleRow row{.sampling = {.temperature = 0.5}, .logprobs = 3, .mask = device.put(std::vector{1U})};
  const Sampled result = sample(device, logs_of({1, 4, 2, 3}), {row})[0];
  EXPECT_EQ(result.token, 0);
  EXPECT_THAT(std::span(result.top_tokens, 3), ElementsAre(1, 3, 2));
  EXPECT_TRUE(are_close({result.logprob, result.top_logprobs[0], result.top_logprobs[2]},
                        logs_of({0.1, 0.4, 0.2}), 1e-5));
}

TEST_P(SampleTest, NeverPassesNaNOffAsAToken) {
  for (const float bad : {NAN, INFINITY}) {
    Floats logits(100, 1);
    logits[77] = bad;
    EXPECT_THAT(tokens(device, logits, {{kGreedy}, {}}), Each(Sampled::kNoToken));
  }
}

INSTANTIATE_TEST_SUITE_P(On, SampleTest, ::testing::ValuesIn(device_names()),
                         [](const auto& info) { return as_identifier(info.param); });

}  // namespace
}  // namespace tercel::testing
