#include "engine/scheduler.h"

#include <gmock/gmock.h>

#include <random>
#include <tuple>

namespace tercel {
namespace {

using ::testing::ElementsAre;
using Tokens = std::vector<int32_t>;
using Work = std::tuple<RequestId, int32_t, int32_t>;  ///< whose tokens, the first, and how many

std::shared_ptr<Sequence> add(Scheduler& scheduler, RequestId id, const Tokens& prompt, int32_t max_length) {
  auto sequence = std::make_shared<Sequence>(Sequence{.id = id,
                                                      .tokens = prompt,
                                                      .prompt_length = static_cast<int32_t>(prompt.size()),
                                                      .max_length = max_length});
  scheduler.add(sequence);
  return sequence;
}

std::shared_ptr<Sequence> add(Scheduler& scheduler, RequestId id, int32_t prompt, int32_t max_length) {
  return add(scheduler, id, Tokens(prompt), max_length);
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

TEST(SchedulerTest, ShortensTheChunksOfALongPromptWhileOthersStream) {
  Scheduler scheduler({.step_tokens = 21, .batch = 4, .pages = 100, .page_size = 4, .costly_position = 30});
  add(scheduler, 1, 1, 3);
  add(scheduler, 2, 90, 99);
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{1, 0, 1}, Work{2, 0, 15}));
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{1, 1, 1}, Work{2, 15, 11}));
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{2, 26, 21}));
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

TEST(SchedulerTest, APausedSequenceSitsOut) {
  Scheduler scheduler({.step_tokens = 64, .batch = 4, .pages = 10, .page_size = 4});
  const auto paused = add(scheduler, 1, 3, 9);
  add(scheduler, 2, 1, 9);
  run_step(scheduler);
  paused->paused = true;
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{2, 1, 1}));
  paused->paused = false;
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{1, 3, 1}, Work{2, 2, 1}));
}

TEST(SchedulerTest, PausedSequencesLendTheirSlotsAndTakeThemBack) {
  Scheduler scheduler({.step_tokens = 64, .batch = 1, .pages = 10, .page_size = 4});
  std::vector<std::shared_ptr<Sequence>> paused;
  for (RequestId id = 1; id <= 3; ++id) {
    paused.push_back(add(scheduler, id, 2, 4));
    EXPECT_THAT(run_step(scheduler), ElementsAre(Work{id, 0, 2}));
    paused.back()->paused = true;
  }
  EXPECT_EQ(scheduler.running(), 1);
  EXPECT_EQ(scheduler.waiting(), 2);
  for (const auto& sequence : paused) sequence->paused = false;
  for (RequestId id = 1; id <= 3; ++id) EXPECT_THAT(run_step(scheduler), ElementsAre(Work{id, 2, 1}));
  EXPECT_EQ(scheduler.preemptions(), 0);
}

TEST(SchedulerTest, APausedSequenceGivesItsPagesToALaterOne) {
  for (const int32_t prompt : {4, 5}) {  // the later one needs them as it grows, or to start at all
    Scheduler scheduler({.step_tokens = 64, .batch = 4, .pages = 2, .page_size = 4});
    const auto paused = add(scheduler, 1, 3, 8);
    run_step(scheduler);
    paused->paused = true;
    add(scheduler, 2, prompt, prompt + 2);
    EXPECT_THAT(run_step(scheduler), ElementsAre(Work{2, 0, prompt}));
    EXPECT_THAT(run_step(scheduler), ElementsAre(Work{2, prompt, 1}));
    paused->paused = false;
    EXPECT_THAT(run_step(scheduler), ElementsAre(Work{1, 0, 4}));
  }
}

TEST(SchedulerTest, APausedSequenceKeepsPagesThatWouldNotBeEnough) {
  Scheduler scheduler({.step_tokens = 64, .batch = 4, .pages = 3, .page_size = 4});
  const auto paused = add(scheduler, 1, 2, 8);
  add(scheduler, 2, 5, 12);
  run_step(scheduler);
  paused->paused = true;
  add(scheduler, 3, 8, 12);
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{2, 5, 1}));
  EXPECT_EQ(scheduler.preemptions(), 0);
}

TEST(SchedulerTest, APausedSequenceAtTheHeadOfTheQueueBlocksNobody) {
  Scheduler scheduler({.step_tokens = 64, .batch = 2, .pages = 3, .page_size = 4});
  add(scheduler, 1, 1, 4);
  add(scheduler, 2, 11, 12)->paused = true;
  add(scheduler, 3, 1, 4);
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{1, 0, 1}, Work{3, 0, 1}));
}

class PrefixCacheTest : public ::testing::Test {
 protected:
  /// Runs a prompt by itself.
  int32_t cached_tokens(const Tokens& prompt, const std::string& salt = "") {
    const auto sequence = add(scheduler, 0, prompt, static_cast<int32_t>(prompt.size()) + 1);
    sequence->salt = salt;
    while (!run_step(scheduler).empty()) continue;
    return sequence->cached_tokens;
  }

  Scheduler scheduler{{.step_tokens = 8, .batch = 4, .pages = 16, .page_size = 2, .kept_pages = 8}};
};

TEST_F(PrefixCacheTest, ReusesFullPagesButAlwaysComputesTheLastToken) {
  EXPECT_EQ(cached_tokens({1, 2, 3, 4, 5, 6}), 0);
  EXPECT_EQ(cached_tokens({1, 2, 3, 4, 5, 6}), 4);
  EXPECT_EQ(cached_tokens({1, 2, 3, 4, 5, 6, 7}), 6);
  EXPECT_EQ(cached_tokens({1, 2, 3, 9, 5, 6, 7}), 2);
}

// What a weak hash would confuse.
TEST_F(PrefixCacheTest, NeedsTheSameTokensInTheSamePlaceAfterTheSameSalt) {
  cached_tokens({1, 2, 3, 4, 0});
  EXPECT_EQ(cached_tokens({2, 1, 3, 4, 0}), 0);
  EXPECT_EQ(cached_tokens({3, 4, 0}), 0);
  EXPECT_EQ(cached_tokens({1, 2, 1, 2, 0}), 2);
  EXPECT_EQ(cached_tokens({3, 4, 0}, std::string("\1\0\0\0\2\0\0\0", 8)), 0);
  EXPECT_EQ(cached_tokens({1, 2, 0}, "COLLIDE_SALT"), 0);
  EXPECT_EQ(cached_tokens({1, 2, 0}, "COLLIDE_SALT"), 2);
}

TEST_F(PrefixCacheTest, ForgetsTheEndOfTheOldestPrefixFirst) {
  cached_tokens({1, 2, 3, 4, 5, 6, 0});
  cached_tokens(Tokens(13, 7));
  EXPECT_EQ(cached_tokens({1, 2, 3, 4, 5, 6, 0}), 4);
}

TEST_F(PrefixCacheTest, PromptsThatArriveTogetherCatchUpWithTheFirst) {
  for (RequestId id = 1; id <= 3; ++id) add(scheduler, id, 7, 8);
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{1, 0, 7}, Work{2, 0, 1}));
  EXPECT_THAT(run_step(scheduler), ElementsAre(Work{2, 6, 1}, Work{3, 6, 1}));
}

/// Stands in for the cache: a slot holds all the tokens that its key would depend on.
class Slots {
 public:
  explicit Slots(const Scheduler::Limits& limits)
      : page_size_(limits.page_size), slots_(int64_t{limits.pages} * page_size_) {}

  /// Whether the piece finds the right keys, before any of its step's are stored.
  bool are_ready_for(const Piece& piece) {
    for (int32_t position = 0; position < piece.first; ++position) {
      if (slot(piece, position) != key(piece, position)) return false;
    }
    return true;
  }

  void store(const Piece& piece) {
    for (int32_t position = piece.first; position < piece.end(); ++position)
      slot(piece, position) = key(piece, position);
  }

 private:
  static Tokens key(const Piece& piece, int32_t position) {
    return {piece.sequence->tokens.begin(), piece.sequence->tokens.begin() + position + 1};
  }
  Tokens& slot(const Piece& piece, int32_t position) {
    return slots_[piece.sequence->pages[position / page_size_] * page_size_ + position % page_size_];
  }

  int32_t page_size_;
  std::vector<Tokens> slots_;
};

TEST(SchedulerTest, EveryRequestEndsHavingSeenItsOwnKeysAndEachOutputOnce) {
  int64_t cached_tokens = 0;
  for (uint32_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int32_t most) { return static_cast<int32_t>(1 + random() % most); };
    const Scheduler::Limits limits{up_to(40), up_to(8), 9 + up_to(20), 4, up_to(20) - 1};
    Scheduler scheduler(limits);
    Slots slots(limits);
    std::vector<std::shared_ptr<Sequence>> sequences;
    std::vector<int32_t> outputs(20);
    for (RequestId id = 0; id < 20; ++id) {
      Tokens prompt(up_to(20));
      for (int32_t& token : prompt) token = up_to(8) / 8;
      sequences.push_back(add(scheduler, id, prompt, 20 + up_to(20)));
      sequences.back()->scoring = id % 5 == 0;
    }
    const auto is_due = [](const auto& each) { return !each->paused && each->length() < each->max_length; };
    for (int32_t turn = 0;; ++turn) {
      const bool pauses = seed % 2 == 1 && turn < 300;
      for (const auto& sequence : sequences) sequence->paused = pauses && sequence->paused != (up_to(8) == 1);
      const Step step = scheduler.schedule();
      ASSERT_EQ(step.empty(), std::ranges::none_of(sequences, is_due));
      ASSERT_LE(std::ssize(step), limits.batch);
      if (step.empty() && !pauses) break;
      for (const Piece& piece : step) ASSERT_TRUE(slots.are_ready_for(piece));
      for (const Piece& piece : step) {
        slots.store(piece);
        Sequence& sequence = *piece.sequence;
        outputs[sequence.id] += piece.outputs;
        if (piece.samples) sequence.tokens.push_back(up_to(8) / 8);
        if (sequence.length() == sequence.max_length) scheduler.remove(sequence);
      }
    }
    for (const auto& sequence : sequences) {
      ASSERT_EQ(outputs[sequence->id],
                sequence->max_length - (sequence->scoring ? 1 : sequence->prompt_length));
      ASSERT_LT(sequence->cached_tokens, sequence->scoring ? 1 : sequence->prompt_length);
      cached_tokens += sequence->cached_tokens;
    }
    ASSERT_EQ(scheduler.pool().available(), scheduler.pool().total());
  }
  EXPECT_GT(cached_tokens, 1000);
}

}  // namespace
}  // namespace tercel
