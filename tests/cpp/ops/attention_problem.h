// Lays attention's inputs out in each of the ways that the op describes, with NaN wherever nothing belongs.
#pragma once

#include "support/device.h"

namespace tercel::testing {

constexpr Window kCausal{.right = 0};

struct AttentionProblem {
  enum class Layout : uint8_t { packed, bsnh, bnsh, paged };

  HeadShape shape{1, 1, 16};
  Ints queries;  ///< in each sequence
  Ints keys;
  Window window;
  Layout layout = Layout::packed;  ///< of the keys and values
  int32_t page_size = 16;
  int32_t capacity = 0;        ///< the bound on the keys that the op is told, if more than the longest
  bool has_fp8_cache = false;  ///< unless they are packed, keys and values become codes, and get scales

  /// Packed, as [token, head, channel]. Those that are empty are random.
  Floats q;
  Floats k;
  Floats v;

  /// The op, with an output of NaN.
  Attention place(Device& on) const;
  /// The packed output.
  Floats solve(Device& on) const;
};

}  // namespace tercel::testing
