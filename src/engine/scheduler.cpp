#include "engine/scheduler.h"

#include <algorithm>
#include <span>
#include <utility>

#include "core/arithmetic.h"

namespace tercel {
namespace {

/// How many of a sequence's tokens could be computed now.
int32_t ready_tokens(const Sequence& sequence) {
  const int32_t gap = sequence.length() - sequence.computed;
  if (sequence.max_length == sequence.prompt_length) return gap;  // it samples nothing
  if (sequence.length() >= sequence.max_length) return 0;         // its last token is on the way
  return sequence.masked && sequence.mask.empty() ? gap - 1 : gap;
}

}  // namespace

void Scheduler::remove(Sequence& sequence) {
  if (sequence.computed > 0) share_pages(sequence);
  release_pages(sequence);
  const auto is_it = [&](const auto& other) { return other.get() == &sequence; };
  if (std::erase_if(running_, is_it) == 0) std::erase_if(waiting_, is_it);
}

Step Scheduler::schedule() {
  Step step;
  int32_t tokens_left = limits_.step_tokens;
  int32_t outputs_left = limits_.batch;
  int32_t slots_left = limits_.batch;
  const auto has_room = [&] { return tokens_left > 0 && outputs_left > 0 && slots_left > 0; };
  for (size_t i = 0; has_room() && (i < running_.size() || admit_next()); ++i) {
    Sequence& sequence = *running_[i];
    if (sequence.paused) continue;
    --slots_left;
    share_pages(sequence);
    const int32_t first_output = sequence.first_output();
    const int32_t affordable = step.empty() ? tokens_left : affordable_tokens(sequence, tokens_left);
    const int32_t count =
        std::min({ready_tokens(sequence), affordable, first_output + outputs_left - sequence.computed});
    if (count <= 0) continue;

    while (!reserve_pages(sequence)) {
      if (preempt_paused()) continue;
      if (i + 1 == running_.size()) return step;  // it is the latest itself, and waits for pages
      preempt_latest();
    }
    const int32_t end = sequence.computed + count;
    const int32_t outputs = std::max(end - first_output, 0);
    step.push_back({running_[i], sequence.computed, count, outputs,
                    end == sequence.length() && end < sequence.max_length});
    sequence.cached_tokens += std::max(sequence.computed - sequence.furthest, 0);
    sequence.computed = end;
    sequence.furthest = std::max(sequence.furthest, end);
    tokens_left = count == affordable ? 0 : tokens_left - count;
    outputs_left -= outputs;
  }
  return step;
}

/// Deep in a long prompt the chunks are shorter, so that the streams which share their steps wait no longer.
int32_t Scheduler::affordable_tokens(const Sequence& sequence, int32_t budget) const {
  if (sequence.length() - sequence.computed <= 1) return budget;
  const int64_t costly = limits_.costly_position;
  return static_cast<int32_t>(ceil_div(budget * costly, costly + sequence.computed + budget / 2));
}

/// Takes each full page from the prefix cache if it is there, and otherwise puts it there once it is
/// computed. Doing so before every step lets prompts that arrive together catch up with the first. It never
/// offers what the next step will write: a GPU reads old keys before the new ones are stored.
void Scheduler::share_pages(Sequence& sequence) {
  const int32_t size = limits_.page_size;
  const int32_t reach = limits_.kept_pages > 0 ? std::max(sequence.computed, sequence.first_output()) : 0;
  for (int32_t& i = sequence.shared_pages; (i + 1) * size <= reach; ++i) {
    const auto tokens = std::span(sequence.tokens).subspan(int64_t{i} * size, size);
    if (tokens.back() < 0) return;
    PageContents contents{i > 0 ? sequence.pages[i - 1] : PageContents::kFirst,
                          i > 0 ? "" : sequence.salt,
                          {tokens.begin(), tokens.end()}};
    if (const auto page = pool_.share(contents); page && i == std::ssize(sequence.pages)) {
      sequence.pages.push_back(*page);
    } else if (page) {
      pool_.release(std::exchange(sequence.pages[i], *page));
    } else if ((i + 1) * size <= sequence.computed) {
      pool_.publish(sequence.pages[i], std::move(contents));
    } else {
      return;
    }
    sequence.computed = std::max(sequence.computed, (i + 1) * size);
  }
}

/// Pages for all the known tokens at once: a prompt that could not finish would only waste its first chunks.
bool Scheduler::reserve_pages(Sequence& sequence) {
  return pool_.extend(sequence.pages, ceil_div(sequence.length(), limits_.page_size));
}

void Scheduler::release_pages(Sequence& sequence) {
  pool_.release(sequence.pages);
  sequence.shared_pages = sequence.computed = 0;
}

/// A paused sequence is admitted without pages, so that it blocks nobody behind it.
bool Scheduler::admit_next() {
  if (waiting_.empty()) return false;
  if (Sequence& next = *waiting_.front(); !next.paused) {
    share_pages(next);
    const int64_t missing = ceil_div(next.length(), limits_.page_size) - std::ssize(next.pages);
    while (!reserve_pages(next)) {
      if (missing <= pool_.available() + paused_pages() && preempt_paused()) continue;
      release_pages(next);
      return false;
    }
  }
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  return true;
}

/// The most that preempting every paused sequence could free.
int64_t Scheduler::paused_pages() const {
  int64_t pages = 0;
  for (const auto& sequence : running_) pages += sequence->paused ? std::ssize(sequence->pages) : 0;
  return pages;
}

/// Takes the pages of the latest paused sequence that has any. Returns false if there is none.
bool Scheduler::preempt_paused() {
  const auto found = std::find_if(running_.rbegin(), running_.rend(), [](const auto& sequence) {
    return sequence->paused && !sequence->pages.empty();
  });
  if (found == running_.rend()) return false;
  release_pages(**found);
  ++preemptions_;
  return true;
}

void Scheduler::preempt_latest() {
  if (!running_.back()->pages.empty()) ++preemptions_;
  release_pages(*running_.back());
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
}

}  // namespace tercel
