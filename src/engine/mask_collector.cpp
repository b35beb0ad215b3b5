#include "engine/mask_collector.h"

#include <algorithm>

namespace tercel {
namespace {

/// The longest that a device idles for masks while a sequence could use it: about one decode step of a GPU.
constexpr std::chrono::microseconds kMaskPatience(2000);

}  // namespace

void MaskCollector::Row::fill(std::span<const uint32_t> allowed) const {
  const size_t words = std::min(allowed.size(), mask.size());
  std::ranges::copy(allowed.first(words), mask.begin());
  std::ranges::fill(mask.subspan(words), 0);
}

MaskCollector::MaskCollector(StepRunner& runner, Step& step) : runner_(runner), pieces_(std::ssize(step)) {
  missing_.reserve(step.size());
  for (Piece& piece : step) {
    if (piece.needs_mask()) missing_.push_back({&piece, runner.staged_mask(std::ssize(missing_))});
  }
  runner.watch_forward_pass();
}

bool MaskCollector::is_missing(const Sequence& sequence) const {
  return std::ranges::any_of(missing_,
                             [&](const Row& row) { return row.piece->sequence.get() == &sequence; });
}

/// Waiting is free while the forward pass runs. After that it delays every row, whereas going ahead costs
/// only the late rows a step, so the patience is in proportion to their share. Each mask earns it only once.
bool MaskCollector::is_overdue() {
  if (!runner_.has_finished_forward_pass()) return false;
  if (!idle_since_) idle_since_ = Clock::now();
  const int64_t newly_late = std::ranges::count_if(
      missing_, [](const Row& row) { return row.piece->sequence->controls.missed_steps == 0; });
  return Clock::now() - *idle_since_ >= kMaskPatience * newly_late / pieces_;
}

}  // namespace tercel
