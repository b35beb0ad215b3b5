#include "checkpoint/int4_formats.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "checkpoint/rearrange.h"
#include "core/arithmetic.h"
#include "core/check.h"
#include "core/host.h"

namespace tercel {
namespace {

constexpr int kPerWord = Int4Matrix::kCodesPerWord;
constexpr std::array<int, kPerWord> kAwqNibble = {0, 4, 1, 5, 2, 6, 3, 7};

uint32_t nibble(uint32_t word, int64_t index) { return word >> index % kPerWord * 4 & 15; }

/// GPTQ version 1 stores each zero point minus one. It subtracts from the packed word as a whole, so a zero
/// point of 0 borrows from its neighbour, and only adding to the whole word undoes that.
uint32_t gptq_offset(int version) { return version == 1 ? 0x11111111 : 0; }

/// A matrix with no codes yet, whose zero points are `zero(group, output)`.
template <class Zero>
Int4Matrix with_zeros(const StoredInt4& stored, const Zero& zero) {
  Int4Matrix matrix{stored.outputs, stored.inputs, stored.group_size};
  matrix.zeros.resize(matrix.groups() * matrix.outputs);
  for (int64_t g = 0; g < matrix.groups(); ++g) {
    for (int64_t n = 0; n < matrix.outputs; ++n) matrix.zeros[g * matrix.outputs + n] = zero(g, n);
  }
  return matrix;
}

/// Packs `code(input, output)` for every weight, in the layout of `Int4Matrix::codes`.
template <class Code>
std::shared_ptr<const uint32_t> collect_codes(const Int4Matrix& matrix, const Code& code) {
  const auto codes = allocate_shared<uint32_t>(matrix.words() * matrix.outputs);
  for (int64_t k = 0; k < matrix.inputs; ++k) {
    uint32_t* words = codes.get() + k / kPerWord * matrix.outputs;
    for (int64_t n = 0; n < matrix.outputs; ++n) words[n] |= code(k, n) << k % kPerWord * 4;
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

Int4Matrix from_gptq(StoredInt4 stored, int version) {
  const int64_t across = ceil_div(stored.outputs, kPerWord);
  Int4Matrix matrix = with_zeros(stored, [&](int64_t g, int64_t n) {
    return nibble(stored.zeros.get()[g * across + n / kPerWord] + gptq_offset(version), n);
  });
  matrix.codes = std::move(stored.codes);
  matrix.scales = std::move(stored.scales);
  return matrix;
}

Int4Matrix from_awq(StoredInt4 stored) {
  const int64_t across = ceil_div(stored.outputs, kPerWord);
  const auto entry_of = [across](const uint32_t* words) {
    return [=](int64_t row, uint64_t n) {
      return words[row * across + n / kPerWord] >> kAwqNibble[n % kPerWord] * 4 & 15;
    };
  };
  Int4Matrix matrix = with_zeros(stored, entry_of(stored.zeros.get()));
  matrix.codes = collect_codes(matrix, entry_of(stored.codes.get()));
  matrix.scales = std::move(stored.scales);
  return matrix;
}

Int4Matrix from_compressed_tensors(const StoredInt4& stored) {
  const int64_t groups = ceil_div(stored.inputs, stored.group_size);
  Int4Matrix matrix = with_zeros(stored, [&](int64_t g, int64_t n) {
    return stored.zeros ? nibble(stored.zeros.get()[n / kPerWord * groups + g], n) : 8;
  });
  const auto codes = allocate_shared<uint32_t>(matrix.words() * matrix.outputs);
  transpose(stored.codes.get(), matrix.outputs, matrix.words(), codes.get());
  matrix.codes = codes;
  matrix.scales.resize(stored.scales.size());
  transpose(stored.scales.data(), matrix.outputs, groups, matrix.scales.data());
  return matrix;
}

void sort_into_groups(Int4Matrix& matrix, std::span<const uint32_t> groups, std::string_view name) {
  std::vector<int32_t> order(matrix.inputs);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int32_t k) { return groups[k]; });
  for (int64_t k = 0; k < matrix.inputs; ++k) {
    require<CheckpointError>(groups[order[k]] == k / matrix.group_size,
                             "{} does not put the {} inputs in groups of {}", name, matrix.inputs,
                             matrix.group_size);
  }
  if (std::ranges::is_sorted(order)) return;
  const uint32_t* stored = matrix.codes.get();
  const int64_t outputs = matrix.outputs;
  matrix.codes = collect_codes(matrix, [&](int64_t k, int64_t n) {
    return nibble(stored[order[k] / kPerWord * outputs + n], order[k]);
  });
  matrix.order = std::move(order);
}

void to_gptq_zeros(const Int4Matrix& matrix, int version, std::span<uint32_t> words) {
  const int64_t across = ceil_div(matrix.outputs, kPerWord);
  for (int64_t i = 0; i < std::ssize(words); ++i) {
    uint32_t word = 0;
    for (int64_t n = i % across * kPerWord, shift = 0; shift < 32; ++n, shift += 4)
      word |= uint32_t{n < matrix.outputs ? matrix.zeros[i / across * matrix.outputs + n] : uint8_t{8}}
              << shift;
    words[i] = word - gptq_offset(version);
  }
}

}  // namespace tercel
