// Copies by Hopper's tensor memory accelerator.
#pragma once

#include <cuda.h>

#include "tercel/attention.h"

namespace tercel::gpu::hopper {

/// Fetches *boxes* of a tensor of heads into panels: one row for each head of each token.
///
/// A box may stop short at any token, and its other rows become zeros without being read. For that, the map
/// counts tokens twice: along an axis that is exactly one box long, and along one that says where the box is.
/// Starting part of the way along the first runs the box off its end.
struct HeadsMap {
  HeadsMap() = default;
  HeadsMap(const Heads& heads, int head_size, int box_heads, int box_tokens);

  CUtensorMap map;
  int32_t box_tokens;
};

}  // namespace tercel::gpu::hopper
