// Views of parts of a matrix.
#pragma once

#include <cstddef>

#include "tercel/ops.h"

namespace tercel {

inline Matrix rows_of(const Matrix& matrix, int64_t first, int64_t count) {
  return {static_cast<std::byte*>(matrix.data) + first * matrix.stride * size_of(matrix.dtype), matrix.dtype,
          count, matrix.columns, matrix.stride};
}

inline Matrix columns_of(const Matrix& matrix, int64_t first, int64_t count) {
  return {static_cast<std::byte*>(matrix.data) + first * size_of(matrix.dtype), matrix.dtype, matrix.rows,
          count, matrix.stride};
}

}  // namespace tercel
