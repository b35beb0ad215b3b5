#include <fmt/core.h>

#include <numeric>

#include "ops/attention_problem.h"

namespace tercel::testing {
namespace {

using enum AttentionProblem::Layout;

class AttentionTest : public OpTest {
 protected:
  ::testing::AssertionResult is_solved(const AttentionProblem& problem) {
    return matches_reference([&](Device& on) { return problem.solve(on); });
  }

  /// With queries of zero, each output is the mean of the values that it sees. These give one for each head.
  ::testing::AssertionResult has_means(AttentionProblem problem, const Floats& values, const Floats& means) {
    const int32_t size = problem.shape.head_size;
    problem.q = Floats(means.size() * size);
    problem.v = repeat_each(values, size);
    return are_close(problem.solve(device), repeat_each(means, size), tolerance_of(dtype) / 4);
  }
};

TEST_P(AttentionTest, MatchesTheReferenceInEveryLayout) {
  for (const auto layout : {packed, bsnh, bnsh, paged}) {
    EXPECT_TRUE(is_solved({{4, 2, 32}, {37, 1, 5}, {37, 150, 70}, kCausal, layout}))
        << static_cast<int>(layout);
  }
}

TEST_P(AttentionTest, MatchesTheReferenceAtEveryHeadSize) {
  for (const int32_t size : {8, 64, 80, 128, 160, 256}) {
    EXPECT_TRUE(is_solved({{2, 1, size}, {11, 1}, {75, 140}, kCausal, paged, 64})) << size;
  }
}

TEST_P(AttentionTest, MatchesTheReferenceInEveryWindow) {
  for (const Window window : {Window{}, {0, 0}, {17, 0}, {70, 5}, {.right = 3}}) {
    EXPECT_TRUE(is_solved({{2, 1, 16}, {70, 2}, {200, 300}, window, paged}))
        << fmt::format("{}, {}", window.left, window.right);
  }
}

TEST_P(AttentionTest, DecodesWithOnlyABoundOnTheLength) {
  EXPECT_TRUE(is_solved({{7, 1, 64}, {1, 1}, {1, 700}, kCausal, paged, 64, 4096}));
  EXPECT_TRUE(has_means({.queries = {1, 1}, .keys = {1, 1000}, .layout = bnsh, .capacity = 4096},
                        Floats(1001, 3), {3, 3}));
}

TEST_P(AttentionTest, ARowWithNoKeyIsZero) {
  for (const int32_t queries : {4, 300}) {
    Floats means(queries - 2, 0);
    means.insert(means.end(), {1, 2});
    EXPECT_TRUE(has_means({.queries = {queries}, .keys = {2}, .window = kCausal}, {1, 3}, means));
  }
}

TEST_P(AttentionTest, NaNPastTheLengthStaysThere) {
  for (const auto layout : {bsnh, paged}) {
    EXPECT_TRUE(has_means({.queries = {1}, .keys = {3}, .layout = layout, .capacity = 256}, {1, 2, 6}, {3}));
  }
  EXPECT_TRUE(has_means({.queries = {1, 0}, .keys = {3, 1}}, {1, 2, 6, NAN}, {3}));
}

TEST_P(AttentionTest, AWindowCountsTheCurrentToken) {
  EXPECT_TRUE(has_means({.queries = {4}, .keys = {4}, .window = {1, 0}}, {1, 2, 4, 8}, {1, 1.5, 3, 6}));
  EXPECT_TRUE(has_means({.queries = {1}, .keys = {4}, .window = {1, 0}}, {1, 2, 4, 8}, {6}));
}

TEST_P(AttentionTest, TakesEmptySequences) {
  EXPECT_TRUE(has_means({.queries = {1, 0, 1, 1}, .keys = {2, 1, 0, 1}}, {1, 3, 100, 5}, {2, 0, 5}));
  EXPECT_TRUE(has_means({.queries = {0}, .keys = {1}}, {1}, {}));
  EXPECT_TRUE(has_means({}, {}, {}));
}

TEST_P(AttentionTest, TakesAnyRatioOfHeads) {
  for (const int32_t ratio : {5, 6, 7, 16, 71}) {
    for (const int32_t queries : {1, 19}) {
      Floats means;
      for (int32_t i = 0; i < queries * 2 * ratio; ++i) means.push_back(i / ratio % 2 == 0 ? 1 : 2);
      EXPECT_TRUE(has_means({{2 * ratio, 2, 16}, {queries}, {2}}, {1, 2, 1, 2}, means)) << ratio;
    }
  }
}

TEST_P(AttentionTest, ScoresDoNotOverflowSixteenBits) {
  for (const int32_t queries : {1, 40}) {
    AttentionProblem problem{.shape = {1, 1, 128},
                             .queries = {queries},
                             .keys = {2},
                             .q = Floats(queries * 128, 100),
                             .k = Floats(256, 100),
                             .v = repeat_each({1, 0}, 128)};
    problem.k.back() = 99.5;
    // A score is near 113,000, where float32 itself has steps of 2^-7.
    EXPECT_TRUE(
        are_close(problem.solve(device), Floats(queries * 128, 0.9881), std::max(tolerance_of(dtype), 2e-4)));
  }
}

TEST_P(AttentionTest, GivesTheSameBitsEveryTime) {
  const AttentionProblem problem{{4, 1, 64}, {1}, {900}, kCausal, paged};
  EXPECT_EQ(problem.solve(device), problem.solve(device));
}

TEST_P(AttentionTest, RefusesHeadsThatCannotShare) {
  EXPECT_THAT(
      [&] {
        AttentionProblem({{3, 2, 16}, {1}, {1}}).solve(device);
      },
      refuses("3 query heads cannot share 2"));
}

INSTANTIATE_TEST_SUITE_P(On, AttentionTest, ::testing::ValuesIn(targets("attention")), name_of_target);

}  // namespace
}  // namespace tercel::testing
