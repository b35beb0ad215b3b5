// Copies by Hopper's tensor memory accelerator.
#pragma once

#include <cuda.h>

#include "backends/gpu/layouts.h"
#include "tercel/attention.h"

namespace tercel::gpu::hopper {

/// Fetches *boxes* of a tensor of heads into panels: one row for each head of each token.
///
/// A box may stop short at any token, and its other rows become zeros without being read. For that, the map
/// counts tokens twice: along an axis that is exactly one box long, and along one that says where the box is.
/// Starting part of the way along the first runs the box off its end.
///
/// That puts the map's origin before the tensor, and a box with nothing to read still touches the origin. So
/// such boxes go through a second map, whose origin is the `anchor`: any address that can be read.
struct HeadsMap {
  HeadsMap(const Heads& heads, int head_size, int box_heads, int box_tokens, void* anchor);

  CUtensorMap map;
  CUtensorMap blank;
  int32_t head_size;
  int32_t box_tokens;
};

/// Fetches one panel of some rows of a matrix. What lies outside the matrix becomes zeros.
struct RowsMap {
  RowsMap(const Matrix& matrix, int box_rows);

  CUtensorMap map;
};

/// Fetches one chunk of a *slab*, which is 64 of a weight's outputs: a panel if the weight is dense, and
/// otherwise four records. Strips past the last become zeros.
struct SlabsMap {
  explicit SlabsMap(const PackedWeight& weight);

  int32_t box_width;
  int32_t box_height;
  CUtensorMap map;
};

/// Writes *patches* of a matrix, as far as they lie inside it, but always in whole runs of 16 bytes. A patch
/// is swizzled by the width of its rows.
struct PatchMap {
  static constexpr int kRows = 16;
  static constexpr int kColumns = 32;
  static constexpr int kValues = kRows * kColumns;

  PatchMap() = default;
  explicit PatchMap(const Matrix& matrix);

  CUtensorMap map;
  Matrix matrix;
  int32_t ragged_column;  ///< starts the patches that the map would overrun, or is -1
};

}  // namespace tercel::gpu::hopper
