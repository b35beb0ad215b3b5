// Rearranges weights at load time, so that several linear layers can run as one fused GEMM.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include "tercel/weights.h"

namespace tercel {

/// One output of one of several matrices.
struct OutputSource {
  int32_t part;
  int32_t output;
};

/// Whether one matrix could hold the outputs of both as they are.
bool have_same_format(const HostMatrix& one, const HostMatrix& other);

/// Gathers outputs of the `parts` into one matrix, in the order of `sources`. The parts must have the same
/// inputs. The result is quantized if all of them have the same format, and is otherwise dense.
HostMatrix select_outputs(std::span<const HostMatrix> parts, std::span<const OutputSource> sources);

/// Likewise, for `Backend::pack_stacked`: parts in different formats keep them, as matrices of their own,
/// unless `sources` interleaves their outputs.
std::vector<HostMatrix> stack_outputs(std::span<const HostMatrix> parts,
                                      std::span<const OutputSource> sources);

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

/// The matrix's size in a checkpoint, counting 16 bits for each scale.
int64_t stored_bytes(const HostMatrix& matrix);

/// Such as "int4" or "Q4_K". Empty for a dense matrix.
std::string_view quantization_of(const HostMatrix& matrix);

}  // namespace tercel
