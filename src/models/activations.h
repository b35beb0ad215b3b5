#pragma once

#include "core/arithmetic.h"
#include "core/views.h"
#include "tercel/backend.h"

namespace tercel {

/// A device buffer for activations, with a row for each token.
class Activations {
 public:
  /// Rows start at multiples of `alignment` values.
  Activations(Backend& backend, DType dtype, int64_t rows, int64_t columns, int64_t alignment = 1)
      : dtype_(dtype),
        columns_(columns),
        stride_(round_up(columns, alignment)),
        memory_(backend.allocate(rows * stride_ * size_of(dtype))) {}

  Matrix first(int64_t rows) const { return {memory_.data(), dtype_, rows, columns_, stride_}; }

 private:
  DType dtype_;
  int64_t columns_;
  int64_t stride_;
  Buffer memory_;
};

/// A view of a matrix of [tokens, heads * head_size] as the heads of packed tokens.
inline Heads heads_of(const Matrix& matrix, int64_t head_size) {
  return {matrix.data, matrix.dtype, 0, matrix.stride, head_size};
}

}  // namespace tercel
