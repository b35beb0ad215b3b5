// Reshaping weights at load, so that one product can do the work of several.
#pragma once

#include <algorithm>
#include <span>

#include "tercel/weights.h"

namespace tercel {

/// One output of one of several matrices.
struct OutputSource {
  int32_t part;
  int32_t output;
};

/// A matrix whose outputs come from `sources`. The parts must have the same inputs. Unless all are int4 in
/// the same groups, the result is dense.
HostMatrix select_outputs(std::span<const HostMatrix> parts, std::span<const OutputSource> sources);

template <class T>
void transpose(const T* from, int64_t rows, int64_t columns, T* to) {
  constexpr int64_t kBand = 32;  // rows that stay in the cache while their columns are read
  for (int64_t first = 0; first < rows; first += kBand) {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t i = first; i < std::min(first + kBand, rows); ++i)
        to[j * rows + i] = from[i * columns + j];
    }
  }
}

DenseMatrix transpose(const DenseMatrix& matrix);

/// Its size in a checkpoint, with 16-bit scales.
int64_t stored_bytes(const HostMatrix& matrix);

}  // namespace tercel
