// LoRA: each row of a batch may have a low-rank change of its own to a projection. The rules of ops.h apply.
#pragma once

#include <algorithm>
#include <span>

#include "tercel/ops.h"
#include "tercel/weights.h"

namespace tercel {

/// A change of `up` * `down` to a matrix, in host memory. An adapter that leaves the matrix alone has rank 0.
struct LowRankMatrix {
  DenseMatrix down;  ///< [rank, inputs]
  DenseMatrix up;    ///< [outputs, rank]

  int64_t rank() const { return down.outputs; }
};

/// Some rows of a batch that have the same adapter.
struct AdapterTile {
  static constexpr int32_t kRows = 16;
  static constexpr int32_t kNoAdapter = -1;

  /// Enough for any batch of so many rows.
  static constexpr int64_t most_for(int64_t rows, int64_t adapters) {
    return std::min(rows, rows / kRows + adapters + 1);
  }

  int32_t adapter = kNoAdapter;
  int32_t count = 0;
  int32_t rows[kRows] = {};
};

/// Sorts a batch's rows into tiles, given each row's adapter. Any tiles that are left over stay empty.
void fill_tiles(std::span<const int32_t> adapters, std::span<AdapterTile> tiles);

/// On the device. A GPU may read them while the op just ahead still runs.
struct AdapterTiles {
  const AdapterTile* data = nullptr;
  int32_t count = 0;
};

/// output[i] = up * down * input[rows[i]], by the adapter of the tile that has row i, or zeros if it has
/// none. A row's bits depend on no other row. Rows that are in no tile are left alone.
struct Adapt {
  Matrix input;
  const int32_t* rows = nullptr;     ///< optional: without it, row i
  const Weight* adapters = nullptr;  ///< from `Backend::pack_adapters`
  AdapterTiles tiles;
  bool accumulate = false;  ///< add to the output
  Matrix output;
};

}  // namespace tercel
