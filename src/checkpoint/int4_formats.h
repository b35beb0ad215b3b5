// From the layouts in which other tools store int4 to the canonical one. With K inputs, N outputs and G
// groups:
//
//                        codes       zeros       scales
//   GPTQ                 [K/8, N]    [G, N/8]    [G, N]    version 1 stores each zero minus one
//   AWQ                  [K, N/8]    [G, N/8]    [G, N]    a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7
//   compressed-tensors   [N, K/8]    [N/8, G]    [N, G]    with no zeros, all are 8
#pragma once

#include <span>
#include <string_view>

#include "tercel/weights.h"

namespace tercel {

/// A layer's arrays, which must have the shapes above, rounded up.
struct StoredInt4 {
  int64_t outputs = 0;
  int64_t inputs = 0;
  int64_t group_size = 0;
  std::shared_ptr<const uint32_t> codes;
  std::shared_ptr<const uint32_t> zeros;
  std::vector<float> scales;
};

/// The size of group that makes so many of them: `usual` if that does, and otherwise the likeliest.
int64_t infer_group_size(int64_t inputs, int64_t groups, int64_t usual);

Int4Matrix from_gptq(StoredInt4 stored, int version);
Int4Matrix from_awq(StoredInt4 stored);
Int4Matrix from_compressed_tensors(const StoredInt4& stored);

/// Applies a `g_idx`, which gives the group of each input. Throws if the groups are not of the matrix's size.
void sort_into_groups(Int4Matrix& matrix, std::span<const uint32_t> groups, std::string_view name);

/// The zeros of a matrix, as GPTQ stores them.
void to_gptq_zeros(const Int4Matrix& matrix, int version, std::span<uint32_t> words);

}  // namespace tercel
