// Converts other tools' words of packed integers to the layout of `QuantizedMatrix`. With K inputs, N
// outputs, G groups and P codes in a word, which is 8 or 4:
//
//                        codes       zeros       scales
//   GPTQ                 [K/P, N]    [G, N/P]    [G, N]    version 1 stores each zero minus one
//   AWQ                  [K, N/8]    [G, N/8]    [G, N]    a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7
//   compressed-tensors   [N, K/P]    [N/P, G]    [N, G]    absent zeros are all the middle code
#pragma once

#include <span>
#include <string_view>

#include "tercel/weights.h"

namespace tercel {

/// A layer's tensors as stored. They must have the shapes above, with each division rounded up.
struct StoredLayer {
  int64_t outputs = 0;
  int64_t inputs = 0;
  int64_t group_size = 0;
  std::shared_ptr<const uint32_t> codes;
  std::shared_ptr<const uint32_t> zeros;
  std::vector<float> scales;
  CodeType code_type = CodeType::int4;
};

/// A word all of whose codes are `code`.
constexpr uint32_t word_of(CodeType code_type, uint32_t code) {
  return code * (code_bits(code_type) == 4 ? 0x11111111 : 0x01010101);
}

/// The group size that splits `inputs` into `groups`. It is `usual` if that fits, or else a common size that
/// does.
int64_t infer_group_size(int64_t inputs, int64_t groups, int64_t usual);

QuantizedMatrix from_gptq(StoredLayer stored, int version);
QuantizedMatrix from_awq(StoredLayer stored);
QuantizedMatrix from_compressed_tensors(const StoredLayer& stored);

/// Applies GPTQ's act-order: `groups` is its `g_idx`, and the inputs are permuted so that each group is
/// contiguous. Throws if a group does not have the matrix's `group_size`.
void sort_into_groups(QuantizedMatrix& matrix, std::span<const uint32_t> groups, std::string_view name);

/// Packs an int4 matrix's zero points as GPTQ's `qzeros`.
void to_gptq_zeros(const QuantizedMatrix& matrix, int version, std::span<uint32_t> words);

}  // namespace tercel
