#include <fmt/core.h>

#include <cmath>
#include <limits>

#include "core/arithmetic.h"
#include "ops/attention_problem.h"

namespace tercel::testing {
namespace {

using enum AttentionProblem::Layout;

class AttentionTest : public OpTest {
 protected:
  static bool needs_alignment() { return GetParam().kernel.ends_with("warpgroups"); }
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
  for (const int32_t size : {1, 8, 59, 64, 80, 111, 128, 160, 256}) {
    if (size % 8 != 0 && needs_alignment()) continue;
    EXPECT_TRUE(is_solved({{2, 1, size}, {11, 1}, {75, 140}, kCausal, paged, 64})) << size;
  }
}

TEST_P(AttentionTest, MatchesTheReferenceInEveryWindow) {
  for (const Window window : {Window{}, {0, 0}, {17, 0}, {70, 5}, {.right = 3}, {30, 0, true}}) {
    EXPECT_TRUE(is_solved({{2, 1, 16}, {70, 2}, {200, 300}, window, paged}))
        << fmt::format("{}, {}", window.left, window.right);
  }
}

TEST_P(AttentionTest, DecodesWithOnlyABoundOnTheLength) {
  EXPECT_TRUE(is_solved({{7, 1, 64}, {1, 1}, {1, 700}, kCausal, paged, 64, 4096}));
  EXPECT_TRUE(has_means({.queries = {1, 1}, .keys = {1, 1000}, .layout = bnsh, .capacity = 4096},
                        Floats(1001, 3), {3, 3}));
}

TEST_P(AttentionTest, OneBlockTakesManyPages) {
  Ints keys(513, 1);  // so many sequences that none is split
  keys.back() = 8500;
  EXPECT_TRUE(is_solved({{1, 1, 8}, Ints(keys.size(), 1), keys, kCausal, paged}));
}

TEST_P(AttentionTest, DecodesLongSequencesAmongShortOnes) {
  constexpr int32_t kBound = 1 << 16;  // so far off that the plan expects long ones
  for (const auto& [batch, kv_heads] : {std::pair{5, 1}, {12, 2}, {140, 1}}) {
    for (const Window window : {kCausal, Window{600, 0}}) {
      AttentionProblem problem{{4, kv_heads, 16}, Ints(batch, 1), Ints(batch, 3), window, paged, 64, kBound};
      problem.keys[0] = 300;
      problem.keys[batch / 2] = 1100;
      problem.keys.back() = 1900;
      EXPECT_TRUE(is_solved(problem)) << batch << ", " << window.left;
    }
  }
  // Two tiles of rows for each, and sequences with no queries or no keys.
  EXPECT_TRUE(is_solved({{8, 1, 16}, {3, 0, 1, 4, 2}, {900, 800, 0, 1000, 2}, kCausal, packed, 0, kBound}));
}

TEST_P(AttentionTest, StartingEarlyChangesNoBit) {
  for (const int32_t bound : {4096, 1 << 16}) {  // without spare parts, and with them
    const AttentionProblem problem{{7, 1, 64}, {1, 2, 1, 0, 1}, {1, 17, 128, 5, 705}, kCausal, paged, 64,
                                   bound};
    Attention op = problem.place(device);
    op.follows_append = true;
    device->attention(device.context(), op);
    EXPECT_EQ(device.fetch(op.output.data, dtype), problem.solve(device));
  }
}

TEST_P(AttentionTest, FinalExtentsChangeNoBit) {
  const AttentionProblem problem{{4, 2, 64}, {70, 0, 130}, {70, 5, 200}, kCausal, paged, 64};
  Attention op = problem.place(device);
  op.has_final_extents = true;
  device->attention(device.context(), op);
  EXPECT_EQ(device.fetch(op.output.data, dtype), problem.solve(device));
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
  EXPECT_TRUE(has_means({.queries = {1, 0}, .keys = {3, 1}}, {1, 2, 6, INFINITY}, {3}));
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
      EXPECT_TRUE(has_means({{2 * ratio, 2, ratio == 7 ? 128 : 16}, {queries}, {2}}, {1, 2, 1, 2}, means))
          << ratio;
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

TEST_P(AttentionTest, ChangedScoresSinksAndTheLogSumExpMatchTheReference) {
  const AttentionProblem problem{{4, 2, 32}, {21, 1}, {150, 90}, {100, 4}, paged};
  for (const int features : {0b00000, 0b00001, 0b00010, 0b00100, 0b01000, 0b10000, 0b11111}) {
    EXPECT_TRUE(matches_reference([&](Device& on) {
      std::vector<uint8_t> kept(2 * 150);
      for (size_t key = 0; key < kept.size(); ++key) kept[key] = key % 5 != 0 ? 1 : 0;
      Attention op = problem.place(on);
      op.changes = {.softcap = (features & 1) != 0 ? 1.5F : 0,
                    .alibi_slopes = (features & 2) != 0 ? on.put(random_floats(8, 1, 0.02, 0.05)) : nullptr,
                    .alibi_stride = 4,
                    .bias = (features & 4) != 0 ? on.put(random_floats(4 * 21 * 150, 2), dtype) : nullptr,
                    .bias_dtype = dtype,
                    .bias_strides = {0, 21 * 150, 150},
                    .mask = (features & 8) != 0 ? on.put(kept) : nullptr,
                    .mask_strides = {150}};
      op.sinks = (features & 16) != 0 ? on.put(Floats{-1, 0, 3, 9}) : nullptr;
      op.log_sum_exp = {on.blank(22, 4, DType::float32).data, DType::float32, 0, 4, 1};
      on->attention(on.context(), op);
      Floats results = on.fetch(op.output.data, dtype);
      std::ranges::copy(on.fetch(op.log_sum_exp.data, DType::float32), std::back_inserter(results));
      return results;
    })) << features;
  }
}

TEST_P(AttentionTest, ScoresThatKeepGrowingAreRescaled) {
  for (const float step : {0.004F, 0.3F, 40.0F}) {
    AttentionProblem problem{.queries = {40}, .keys = {700}, .q = Floats(40 * 16, 1), .k = Floats(700)};
    for (int key = 0; key < 700; ++key) problem.k[key] = step * static_cast<float>(key - key % 50) / 8;
    problem.k = repeat_each(problem.k, 16);
    EXPECT_TRUE(is_solved(problem)) << step;
  }
}

TEST_P(AttentionTest, AMaskedKeyMayBeNaN) {
  Attention op = AttentionProblem{.queries = {1},
                                  .keys = {2},
                                  .q = Floats(16, 1),
                                  .k = repeat_each({0, NAN}, 16),
                                  .v = repeat_each({5, 7}, 16)}
                     .place(device);
  op.changes.mask = device.put(std::vector<uint8_t>{1, 0});
  device->attention(device.context(), op);
  EXPECT_EQ(device.fetch(op.output.data, dtype), Floats(16, 5));
}

TEST_P(AttentionTest, TheLowestBiasHidesAKeyOnlyFromBetterOnes) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  Attention op =
      AttentionProblem{.queries = {3}, .keys = {2}, .q = Floats(48), .v = repeat_each({5, 7}, 16)}.place(
          device);
  op.changes = {.bias = device.put(Floats{kLowest, kLowest, kLowest, 0, -INFINITY, -INFINITY}),
                .bias_strides = {.query = 2}};
  device->attention(device.context(), op);
  EXPECT_EQ(device.fetch(op.output.data, dtype), repeat_each({6, 7, 0}, 16));
}

TEST_P(AttentionTest, NeedsItsScale) {
  Attention op = AttentionProblem{.queries = {1}, .keys = {1}}.place(device);
  op.scale = Attention{}.scale;
  EXPECT_THAT([&] { device->attention(device.context(), op); },
              refuses("expected a number such as 1 / sqrt"));
}

TEST_P(AttentionTest, OneQueryFollowsTheAlignment) {
  EXPECT_TRUE(has_means({.queries = {1}, .keys = {3}, .window = kCausal}, {1, 2, 6}, {3}));
  EXPECT_TRUE(
      has_means({.queries = {1}, .keys = {3}, .window = {.right = 0, .top_left = true}}, {1, 2, 6}, {1}));
  EXPECT_TRUE(has_means({.queries = {1}, .keys = {2}, .window = kCausal, .layout = bnsh, .capacity = 3},
                        {1, 2}, {1.5}));
}

TEST_P(AttentionTest, SplitsWithNoKeysMergeToNothing) {
  Attention op = AttentionProblem{.queries = {1, 1, 1},
                                  .keys = {1, 4096, 0},
                                  .layout = bnsh,
                                  .q = Floats(48),
                                  .v = Floats(4097 * 16, 3)}
                     .place(device);
  op.log_sum_exp = {device.blank(3, 1, DType::float32).data, DType::float32, 0, 1};
  device->attention(device.context(), op);
  EXPECT_TRUE(are_close(device.fetch(op.output.data, dtype), repeat_each({3, 3, 0}, 16), 1e-6));
  EXPECT_TRUE(are_close(device.fetch(op.log_sum_exp.data, DType::float32), {0, 8.3178, -INFINITY}, 1e-5));
}

TEST_P(AttentionTest, FollowsAnyStrides) {
  struct View {
    int64_t first;
    int64_t token;
    int64_t head;
  };
  // Heads first, a slice of packed QKV, one head for both, and a base that is not aligned.
  for (const auto& [first, token, head] : {View{0, 16, 33 * 16}, {64, 96, 16}, {0, 16, 0}, {1, 32, 16}}) {
    if (first == 1 && needs_alignment()) continue;
    Floats buffer(33 * 96, NAN);
    for (int64_t i = 0; i < 33 * 32; ++i)
      buffer[first + i / 32 * token + i / 16 % 2 * head + i % 16] = static_cast<float>(i >> 5);
    Attention op =
        AttentionProblem{.shape = {2, 2, 16}, .queries = {3}, .keys = {33}, .q = Floats(96)}.place(device);
    op.keys = op.values = {static_cast<std::byte*>(device.put(buffer, dtype)) + first * size_of(dtype), dtype,
                           0, token, head};
    device->attention(device.context(), op);
    EXPECT_TRUE(are_close(device.fetch(op.output.data, dtype), Floats(96, 16), 1e-6))
        << first << ", " << token << ", " << head;
  }
}

TEST_P(AttentionTest, BadLengthsAndPagesSetTheStatusAndStayInBounds) {
  const auto status_after = [&](const auto& spoil) {
    Attention op = AttentionProblem{.queries = {2, 3}, .keys = {32, 32}, .layout = paged}.place(device);
    op.query_extents.capacity = 5;
    op.pages.count = 4;
    op.status = device.new_status();
    spoil(op);
    device->attention(device.context(), op);
    EXPECT_FALSE(std::isnan(device.fetch(op.output.data, dtype)[0]));
    return device.fetch(op.status)[0];
  };
  EXPECT_EQ(status_after([](Attention&) {}), Status::ok);
  for (const int32_t bad : {-1, 33, std::numeric_limits<int32_t>::max()}) {
    EXPECT_EQ(status_after([&](Attention& op) {
                op.key_extents.lengths = device.put(Ints{32, bad});
              }),
              Status::bad_length);
    EXPECT_EQ(status_after([&](Attention& op) {
                op.query_extents.starts = device.put(Ints{0, bad});
              }),
              Status::bad_length);
    EXPECT_EQ(status_after([&](Attention& op) {
                op.pages.table = device.put(Ints{0, 1, 2, bad});
              }),
              Status::bad_page);
  }
}

TEST_P(AttentionTest, GivesTheSameBitsEveryTime) {
  const AttentionProblem problem{{4, 1, 64}, {1}, {900}, kCausal, paged};
  EXPECT_EQ(problem.solve(device), problem.solve(device));
}

TEST_P(AttentionTest, WhatRanBeforeChangesNoBit) {
  // Seven heads leave a row of each tile over, where eight have left their queries in shared memory.
  const int32_t tiles = needs_alignment() ? 132 : 1;
  const auto solve_after = [&](float query) {
    const AttentionProblem earlier{
        .shape = {8, 1, 128}, .queries = {8 * tiles}, .keys = {1}, .q = Floats(64 * tiles * 128, query)};
    const AttentionProblem later{{7, 1, 128}, {9 * ceil_div(tiles, 4)}, {400}};
    const Attention ops[] = {earlier.place(device),
                             later.place(device)};  // so that nothing runs between them
    for (const Attention& op : ops) device->attention(device.context(), op);
    return device.fetch(ops[1].output.data, dtype);
  };
  EXPECT_TRUE(solve_after(0) == solve_after(100));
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
