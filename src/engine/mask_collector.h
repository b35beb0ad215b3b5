#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <vector>

#include "engine/step_runner.h"

namespace tercel {

/// Gathers the masks of a step whose forward pass has been launched, and knows how long they are worth
/// waiting for.
class MaskCollector {
 public:
  /// A row that samples with a mask, and the place where the sampler expects that mask.
  struct Row {
    Piece* piece;
    std::span<uint32_t> mask;

    void fill(std::span<const uint32_t> allowed) const;
  };

  /// The step before must have been waited for.
  MaskCollector(StepRunner& runner, Step& step);

  /// Offers each row that lacks its mask to `settle`, which returns whether it need wait no longer.
  template <class Settle>
  void poll(const Settle& settle) {
    std::erase_if(missing_, settle);
  }

  std::span<const Row> missing() const { return missing_; }
  bool has_other_rows() const { return std::ssize(missing_) < pieces_; }
  bool is_missing(const Sequence& sequence) const;

  /// Whether the sampler should go ahead without the missing masks, if any other sequence is waiting for it.
  bool is_overdue();

 private:
  using Clock = std::chrono::steady_clock;

  StepRunner& runner_;
  int64_t pieces_;
  std::vector<Row> missing_;
  std::optional<Clock::time_point> idle_since_;  ///< when the forward pass was seen to have ended
};

}  // namespace tercel
