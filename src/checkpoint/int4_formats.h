// Converts the int4 layouts of other tools to that of `Int4Matrix`. With K inputs, N outputs and G
// groups:
//
//                        codes       zeros       scales
//   GPTQ                 [K/8, N]    [G, N/8]    [G, N]    version 1 stores each zero minus one
//   AWQ                  [K, N/8]    [G, N/8]    [G, N]    a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7
//   compressed-tensors   [N, K/8]    [N/8, G]    [N, G]    absent zeros are all 8
#pragma once

#include <span>
#include <string_view>

#include "tercel/weights.h"

namespace tercel {

/// A layer's tensors as stored. They must have the shapes above, with each division rounded up.
struct StoredInt4 {
  int64_t outputs = 0;
  int64_t inputs = 0;
  int64_t group_size = 0;
  std::shared_ptr<const uint32_t> codes;
  std::shared_ptr<const uint32_t> zeros;
  std::vector<float> scales;
};

/// The group size that splits `inputs` into `groups`. It is `usual` if that fits, or else a common size that
/// does.
int64_t infer_group_size(int64_t inputs, int64_t groups, int64_t usual);

Int4Matrix from_gptq(StoredInt4 stored, int version);
Int4Matrix from_awq(StoredInt4 stored);
Int4Matrix from_compressed_tensors(const StoredInt4& stored);

/// Applies GPTQ's act-order: `groups` is its `g_idx`, and the inputs are permuted so that each group is
/// contiguous. Throws if a group does not have the matrix's `group_size`.
void sort_into_groups(Int4Matrix& matrix, std::span<const uint32_t> groups, std::string_view name);

/// Packs a matrix's zero points as GPTQ's `qzeros`.
void to_gptq_zeros(const Int4Matrix& matrix, int version, std::span<uint32_t> words);

}  // namespace tercel
