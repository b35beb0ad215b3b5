#include "checkpoint/packed_formats.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "checkpoint/rearrange.h"
#include "core/arithmetic.h"
#include "core/check.h"
#include "core/codes.h"
#include "core/host.h"

namespace tercel {
namespace {

constexpr int kPerWord = QuantizedMatrix::kCodesPerWord;
constexpr std::array<int, kPerWord> kAwqNibble = {0, 4, 1, 5, 2, 6, 3, 7};

int64_t codes_in_word(CodeType code_type) { return 32 / code_bits(code_type); }

/// Code `index` of a run of words that lie `stride` apart. `offset` is first added to its word.
uint32_t unpack(CodeType code_type, const uint32_t* words, int64_t stride, int64_t index,
                uint32_t offset = 0) {
  const int bits = code_bits(code_type);
  return (words[index * bits / 32 * stride] + offset) >> index * bits % 32 & ((1U << bits) - 1);
}

/// GPTQ version 1 stores each zero point minus one. It subtracts from the packed word as a whole, so a zero
/// point of 0 borrows from its neighbour, and only adding to the whole word undoes that.
uint32_t gptq_offset(CodeType code_type, int version) { return word_of(code_type, version == 1 ? 1 : 0); }

/// A matrix with no codes yet, whose zero points are `zero(group, output)`.
template <class Zero>
QuantizedMatrix with_zeros(const StoredLayer& stored, const Zero& zero) {
  QuantizedMatrix matrix{.outputs = stored.outputs,
                         .inputs = stored.inputs,
                         .group_size = stored.group_size,
                         .code_type = stored.code_type};
  matrix.zeros.resize(matrix.groups() * matrix.outputs);
  for (int64_t g = 0; g < matrix.groups(); ++g) {
    for (int64_t n = 0; n < matrix.outputs; ++n) matrix.zeros[g * matrix.outputs + n] = zero(g, n);
  }
  return matrix;
}

/// Packs `code(input, output)` for every weight, in the layout of `QuantizedMatrix::codes`.
template <class Code>
std::shared_ptr<const uint32_t> collect_codes(const QuantizedMatrix& matrix, const Code& code) {
  const auto codes = allocate_shared<uint32_t>(matrix.words() * matrix.outputs);
  const int bits = code_bits(matrix.code_type);
  for (int64_t k = 0; k < matrix.inputs; ++k) {
    uint32_t* words = codes.get() + k * bits / 32 * matrix.outputs;
    for (int64_t n = 0; n < matrix.outputs; ++n) words[n] |= code(k, n) << k * bits % 32;
  }
  return codes;
}

}  // namespace

int64_t infer_group_size(int64_t inputs, int64_t groups, int64_t usual) {
  if (groups <= 1) return inputs;
  for (const int64_t size : {usual, int64_t{128}, int64_t{64}, int64_t{32}, inputs / groups}) {
    if (size > 0 && ceil_div(inputs, size) == groups) return size;
  }
  return usual > 0 ? usual : inputs;
}

QuantizedMatrix from_gptq(StoredLayer stored, int version) {
  const int64_t across = ceil_div(stored.outputs, codes_in_word(stored.code_type));
  QuantizedMatrix matrix = with_zeros(stored, [&](int64_t g, int64_t n) {
    return unpack(stored.code_type, stored.zeros.get() + g * across, 1, n,
                  gptq_offset(stored.code_type, version));
  });
  matrix.codes = std::move(stored.codes);
  matrix.scales = std::move(stored.scales);
  return matrix;
}

QuantizedMatrix from_awq(StoredLayer stored) {
  const int64_t across = ceil_div(stored.outputs, kPerWord);
  const auto entry_of = [across](const uint32_t* words) {
    return [=](int64_t row, uint64_t n) {
      return words[row * across + n / kPerWord] >> kAwqNibble[n % kPerWord] * 4 & 15;
    };
  };
  QuantizedMatrix matrix = with_zeros(stored, entry_of(stored.zeros.get()));
  matrix.codes = collect_codes(matrix, entry_of(stored.codes.get()));
  matrix.scales = std::move(stored.scales);
  return matrix;
}

QuantizedMatrix from_compressed_tensors(const StoredLayer& stored) {
  const int64_t groups = ceil_div(stored.inputs, stored.group_size);
  QuantizedMatrix matrix = with_zeros(stored, [&](int64_t g, int64_t n) {
    return stored.zeros ? unpack(stored.code_type, stored.zeros.get() + g, groups, n)
                        : middle_of(stored.code_type);
  });
  const auto codes = allocate_shared<uint32_t>(matrix.words() * matrix.outputs);
  transpose(stored.codes.get(), matrix.outputs, matrix.words(), codes.get());
  matrix.codes = codes;
  matrix.scales.resize(stored.scales.size());
  transpose(stored.scales.data(), matrix.outputs, groups, matrix.scales.data());
  return matrix;
}

void sort_into_groups(QuantizedMatrix& matrix, std::span<const uint32_t> groups, std::string_view name) {
  std::vector<int32_t> order(matrix.inputs);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t k) { return groups[k]; });
  for (int64_t k = 0; k < matrix.inputs; ++k) {
    require<CheckpointError>(groups[order[k]] == k / matrix.group_size,
                             "{} does not put the {} inputs in groups of {}", name, matrix.inputs,
                             matrix.group_size);
  }
  if (std::ranges::is_sorted(order)) return;
  matrix.codes = collect_codes(matrix, [&](int64_t k, int64_t n) { return code_at(matrix, order[k], n); });
  matrix.order = std::move(order);
}

void to_gptq_zeros(const QuantizedMatrix& matrix, int version, std::span<uint32_t> words) {
  const int64_t across = ceil_div(matrix.outputs, kPerWord);
  for (int64_t i = 0; i < std::ssize(words); ++i) {
    uint32_t word = 0;
    for (int64_t n = i % across * kPerWord, shift = 0; shift < 32; ++n, shift += 4)
      word |= uint32_t{n < matrix.outputs ? matrix.zeros[i / across * matrix.outputs + n] : uint8_t{8}}
              << shift;
    words[i] = word - gptq_offset(CodeType::int4, version);
  }
}

}  // namespace tercel
