#include "engine/shared_prefixes.h"

#include <algorithm>
#include <functional>

#include "tercel/attention.h"

namespace tercel {
namespace {

constexpr int64_t kKeysWorthALaunch = int64_t{16} * SharedPrefixes::kMultiple;

/// A sequence's computed tokens, in spans of `SharedPrefixes::kMultiple`. The prefix tree has one node for
/// equal tokens, and equal tokens give the same keys and values to the bit, whichever pages hold them.
class Spans {
 public:
  Spans(const Piece& piece, int32_t page_size)
      : nodes_(piece.sequence->progress.cache.prefixes),
        blocks_(SharedPrefixes::kMultiple / page_size),
        count_(piece.count > 1 ? 0
                               : std::min(static_cast<int32_t>(nodes_.size()) / blocks_,
                                          piece.first / SharedPrefixes::kMultiple)) {}

  int32_t count() const { return count_; }

  /// Stands for this span and all before it. It is null past the last.
  const Prefix* at(int32_t span) const { return span < count_ ? nodes_[(span + 1) * blocks_ - 1] : nullptr; }

  int32_t in_common_with(const Spans& other) const {
    int32_t spans = 0;
    while (spans < count_ && at(spans) == other.at(spans)) ++spans;
    return spans;
  }

 private:
  const std::vector<Prefix*>& nodes_;
  int32_t blocks_;  ///< in a span
  int32_t count_;
};

}  // namespace

std::vector<PrefixRun> gather_shared_prefixes(std::span<Piece> pieces, int32_t page_size,
                                              int32_t longest_run) {
  if (longest_run < 2) return {};
  const auto spans_of = [&](const Piece& piece) { return Spans(piece, page_size); };
  std::ranges::stable_sort(pieces, [&](const Piece& left, const Piece& right) {
    const int32_t common = spans_of(left).in_common_with(spans_of(right));
    return std::less()(spans_of(left).at(common), spans_of(right).at(common));
  });

  std::vector<PrefixRun> runs;
  int64_t saved_keys = 0;
  for (int32_t first = 0, end = 1; first < std::ssize(pieces); first = end++) {
    // A run grows for as long as that saves more reading, even if its prefix shrinks.
    const Spans leader = spans_of(pieces[first]);
    int32_t spans = 0;
    for (; end < std::ssize(pieces) && end - first < longest_run; ++end) {
      const int32_t common = leader.in_common_with(spans_of(pieces[end]));
      if (common * (end - first) <= spans * (end - first - 1)) break;
      spans = common;
    }
    if (spans == 0) continue;
    runs.push_back({first, end - first, spans * SharedPrefixes::kMultiple});
    saved_keys += int64_t{runs.back().keys} * (end - first - 1);
  }
  if (saved_keys < kKeysWorthALaunch) runs.clear();
  return runs;
}

}  // namespace tercel
