// Products of small float32 matrices that are already in the cache. Highway includes this once for each
// instruction set.
#if defined(TERCEL_CPU_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TERCEL_CPU_PRODUCT_INL_H
#undef TERCEL_CPU_PRODUCT_INL_H
#else
#define TERCEL_CPU_PRODUCT_INL_H
#endif

#include <algorithm>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {

/// sums = sums * decays + left * right. Each sum is one chain of multiply-adds, whichever tile holds it.
struct Product {
  const float* left;
  int64_t left_row;     ///< between its rows
  int64_t left_column;  ///< and between its columns
  const float* right;   ///< [depth, stride]
  float* sums;          ///< [rows, stride]
  int64_t stride;
  int64_t depth;
  const float* decays = nullptr;  ///< one for each row; without them, the sums start at zero
};

template <int64_t kRows, int64_t kVectors>
HWY_NOINLINE void multiply_tile(const Product& product, int64_t row, int64_t column) {
  const float* left = product.left + row * product.left_row;
  const float* right = product.right + column;
  const auto place = [&](int64_t i) {
    return product.sums + (row + i / kVectors) * product.stride + column + i % kVectors * kLanes;
  };
  Vec sums[kRows * kVectors];
  TERCEL_IN_REGISTERS
  for (int64_t i = 0; i < kRows * kVectors; ++i)
    sums[i] = product.decays ? hn::Mul(load(place(i)), splat(product.decays[row + i / kVectors])) : splat(0);
  for (int64_t k = 0; k < product.depth; ++k, left += product.left_column, right += product.stride) {
    TERCEL_IN_REGISTERS
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      const Vec factor = splat(left[i / kVectors * product.left_row]);
      sums[i] = hn::MulAdd(factor, load(right + i % kVectors * kLanes), sums[i]);
    }
  }
  TERCEL_IN_REGISTERS
  for (int64_t i = 0; i < kRows * kVectors; ++i) store(sums[i], place(i));
}

template <int64_t kVectors, int64_t kRows = std::min<int64_t>(8, kSumRegisters / kVectors)>
void multiply_strip(const Product& product, int64_t rows, int64_t column, int64_t row = 0) {
  for (; row + kRows <= rows; row += kRows) multiply_tile<kRows, kVectors>(product, row, column);
  if constexpr (kRows > 1) multiply_strip<kVectors, kRows - 1>(product, rows, column, row);
}

/// `columns` is a whole number of vectors.
template <int64_t kVectors = kSumRegisters / 6>
void multiply(const Product& product, int64_t rows, int64_t columns, int64_t column = 0) {
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes)
    multiply_strip<kVectors>(product, rows, column);
  if constexpr (kVectors > 1) multiply<kVectors - 1>(product, rows, columns, column);
}

/// `multiply` for one row, in tiles that are wide enough to hide the latency of a multiply-add.
template <int64_t kVectors = 8>
void multiply_row(const Product& product, int64_t columns, int64_t column = 0) {
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes)
    multiply_tile<1, kVectors>(product, 0, column);
  if constexpr (kVectors > 1) multiply_row<kVectors / 2>(product, columns, column);
}

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
