#pragma once

#include "backends/gpu/kernels/collectives.h"

namespace tercel::gpu {

/// Starts copying a tile into shared memory. `row_at(row)` is null for a row of zeros, and columns from
/// `width` on are zeros too.
template <int kRows, int kColumns, int kThreads, int kStride = shared_stride(kColumns, kFamily), class T,
          class RowAt>
TERCEL_DEVICE void fetch_tile(T* to, int width, const void* anywhere, const RowAt& row_at) {
  constexpr int kVectors = kColumns / kVector;
  const int column = thread_index() % kVectors * kVector;
  TERCEL_LOOP
  for (int row = thread_index() / kVectors; row < kRows; row += kThreads / kVectors) {
    const T* from = row_at(row);
    const bool exists = from && column < width;
    Copies<1, 0>().start(0, to + shared_offset(row, column, kStride), exists ? from + column : anywhere,
                         exists);
  }
  commit_copies();
}

}  // namespace tercel::gpu
