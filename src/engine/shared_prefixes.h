// Finds the decoding sequences that start alike, so that attention reads their common keys once.
#pragma once

#include <vector>

#include "engine/sequence.h"

namespace tercel {

/// Neighbouring pieces of a step, each of one token, whose first `keys` keys and values are the same.
struct PrefixRun {
  int32_t first = 0;
  int32_t pieces = 0;
  int32_t keys = 0;
};

/// Reorders `pieces`, and returns runs of up to `longest_run` of them. It returns none unless they save more
/// than their extra launch costs.
std::vector<PrefixRun> gather_shared_prefixes(std::span<Piece> pieces, int32_t page_size,
                                              int32_t longest_run);

}  // namespace tercel
