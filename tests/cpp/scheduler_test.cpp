#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <random>
#include <set>
#include <tuple>

namespace tercel {
namespace {

using ::testing::ElementsAre;
using Work = std::tuple<RequestId, int32_t, int32_t>;  ///< whose tokens, the first, and how many

std::shared_ptr<Sequence> add(Scheduler& scheduler, RequestId id, int32_t prompt, int32_t max_length) {
  auto sequence = std::make_shared<Sequence>(
      Sequence{.id = id, .tokens = std::vector<int32_t>(prompt), .max_length = max_length});
  scheduler.add(sequence);
  return sequence;
}

/// Plays the engine's part for one step.
std::vector<Work> run_step(Scheduler& scheduler) {
  std::vector<Work> work;
  for (const Piece& piece : scheduler.schedule()) {
    Sequence& sequence = *piece.sequence;
    work.emplace_back(sequence.id, piece.first, piece.count);
    if (piece.samples) sequence.tokens.push_back(0);
    if (sequence.length() == sequence.max_length) scheduler.remove(sequence);
  }
  return work;
}

TEST(SchedulerTest, ChunksPromptsInOrderOfArrival) {
  Scheduler scheduler({.step_tokens = 8, .batch = 4, .pages = 100, .page_size = 4});
  add(scheduler, 1, 10, 99);
  add(scheduler, 2, 9, 99);
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{1, 0, 8}));
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{1, 8, 2}, Work{2, 0, 6}));
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{1, 10, 1}, Work{2, 6, 3}));
}

TEST(SchedulerTest, PreemptsTheLatestAndRecomputesIt) {
  Scheduler scheduler({.step_tokens = 64, .batch = 4, .pages = 2, .page_size = 4});
  add(scheduler, 1, 4, 6);
  add(scheduler, 2, 3, 8);
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{1, 0, 4}, Work{2, 0, 3}));
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{1, 4, 1}));
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{2, 0, 4}));
  EXPECT_EQ(scheduler.preemptions(), 1);
}

TEST(SchedulerTest, ARowWithoutItsMaskSitsOut) {
  Scheduler scheduler({.step_tokens = 64, .batch = 4, .pages = 10, .page_size = 4});
  const auto masked = add(scheduler, 1, 3, 9);
  masked->masked = true;
  add(scheduler, 2, 1, 9);
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{1, 0, 2}, Work{2, 0, 1}));
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{2, 1, 1}));
  masked->mask = {1};
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{1, 2, 1}, Work{2, 2, 1}));
}

TEST(SchedulerTest, EveryRequestEndsAndNoPageIsShared) {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    const auto up_to = [&](int32_t most) { return static_cast<int32_t>(1 + random() % most); };
    Scheduler scheduler(
        {.step_tokens = up_to(40), .batch = up_to(8), .pages = 9 + up_to(20), .page_size = 4});
    std::vector<std::shared_ptr<Sequence>> sequences;
    for (RequestId id = 0; id < 20; ++id) sequences.push_back(add(scheduler, id, up_to(20), 20 + up_to(20)));
    while (!run_step(scheduler).empty()) {
      std::vector<int32_t> pages;
      for (const auto& sequence : sequences)
        pages.insert(pages.end(), sequence->pages.begin(), sequence->pages.end());
      ASSERT_EQ(std::ssize(std::set(pages.begin(), pages.end())),
                scheduler.pool().total() - scheduler.pool().available());
      ASSERT_EQ(std::ssize(pages), scheduler.pool().total() - scheduler.pool().available());
    }
    for (const auto& sequence : sequences)
      ASSERT_EQ(sequence->length(), sequence->max_length) << "seed " << seed;
    ASSERT_EQ(scheduler.pool().available(), scheduler.pool().total());
  }
}

}  // namespace
}  // namespace tercel
