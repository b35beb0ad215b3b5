#include "engine/scheduler.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace tercel {
namespace {

/// How many of a sequence's tokens could be computed now.
int32_t ready_tokens(const Sequence& sequence) {
  const int32_t gap = sequence.length() - sequence.computed;
  if (sequence.scoring) return gap;
  if (sequence.length() >= sequence.max_length) return 0;  // its last token is on the way
  return sequence.masked && sequence.mask.empty() ? gap - 1 : gap;
}

}  // namespace

void Scheduler::remove(Sequence& sequence) {
  pool_.release(sequence.pages);
  const auto is_it = [&](const auto& other) { return other.get() == &sequence; };
  if (std::erase_if(running_, is_it) == 0) std::erase_if(waiting_, is_it);
}

Step Scheduler::schedule() {
  Step step;
  int32_t tokens_left = limits_.step_tokens;
  int32_t outputs_left = limits_.batch;
  for (size_t i = 0; tokens_left > 0 && outputs_left > 0 && (i < running_.size() || admit_next()); ++i) {
    Sequence& sequence = *running_[i];
    const int32_t count =
        std::min({ready_tokens(sequence), tokens_left, sequence.scoring ? outputs_left : tokens_left});
    if (count <= 0) continue;

    while (!reserve_pages(sequence)) {
      if (i + 1 == running_.size()) return step;  // it is the latest itself, and waits for pages
      preempt_latest();
    }
    const bool samples = !sequence.scoring && sequence.computed + count == sequence.length();
    step.push_back({running_[i], sequence.computed, count, samples});
    sequence.computed += count;
    tokens_left -= count;
    outputs_left -= step.back().outputs();
  }
  return step;
}

/// Pages for all the known tokens at once: a prompt that could not finish would only waste its first chunks.
bool Scheduler::reserve_pages(Sequence& sequence) {
  return pool_.extend(sequence.pages, ceil_div(sequence.length(), limits_.page_size));
}

bool Scheduler::admit_next() {
  if (waiting_.empty() || running() >= limits_.batch || !reserve_pages(*waiting_.front())) return false;
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  return true;
}

void Scheduler::preempt_latest() {
  Sequence& latest = *running_.back();
  pool_.release(latest.pages);
  latest.computed = 0;
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
  ++preemptions_;
}

}  // namespace tercel
