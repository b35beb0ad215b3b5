// Rounding to 4 bits and back, as the CPU, the GPU and the loader share it. The reference states it again.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "core/float16.h"
#include "core/portable.h"
#include "tercel/ops.h"

namespace tercel {

/// A group's 16 levels.
struct Levels {
  /// The nearest code. Adding and taking away 2^23 rounds to a whole number, in a way that vectorizes.
  TERCEL_PORTABLE static float to_code(float value) {
    return ((value > 0 ? (value < 15 ? value : 15) : 0) + 0x1p23F) - 0x1p23F;
  }

  TERCEL_PORTABLE float code_of(float weight) const { return to_code(weight / scale + zero); }
  TERCEL_PORTABLE float weight_of(float code) const { return (code - zero) * scale; }

  float scale;
  float zero;
};

/// One group of one output, in an op's matrix of weights.
struct WeightGroup {
  TERCEL_PORTABLE static int64_t count(const Matrix& weights, const Int4Arrays& arrays) {
    return weights.rows * ceil_div(weights.columns, std::min(arrays.group_size, weights.columns));
  }

  /// `entry` is the place of its scale.
  TERCEL_PORTABLE WeightGroup(const Matrix& weights, const Int4Arrays& arrays, int64_t entry)
      : entry(entry),
        output(entry % weights.rows),
        begin(entry / weights.rows * arrays.group_size),
        end(begin + std::min(arrays.group_size, weights.columns - begin)) {}

  /// `read(index)` gives a value of the matrix, and `to_half(value)` rounds to float16.
  template <class Read, class ToHalf>
  TERCEL_PORTABLE void quantize(const Quantize& op, const Read& read, const ToHalf& to_half) const {
    const int64_t row = output * op.weights.stride;
    float least = 0;
    float most = 0;
    bool is_finite = true;
    for (int64_t k = begin; k < end; ++k) {
      const float weight = read(row + k);
      least = std::min(least, weight);
      most = std::max(most, weight);
      is_finite &= fabsf(weight) < INFINITY;
    }
    const float span = op.symmetric ? 2 * std::max(most, -least) : most - least;
    const float scale = is_finite ? to_half(std::max(span / 15, 0x1p-24F)) : NAN;
    const Levels levels{scale, op.symmetric ? 8 : Levels::to_code(-least / scale)};
    op.quantized.scales[entry] = scale;
    op.quantized.zeros[entry] = static_cast<uint8_t>(levels.zero);
    for (int64_t first = begin; first < end; first += 8) {
      uint32_t word = 0;
      for (int i = 0; i < 8 && first + i < end; ++i)
        word |= static_cast<uint32_t>(levels.code_of(read(row + first + i))) << 4 * i;
      op.quantized.codes[first / 8 * op.weights.rows + output] = word;
    }
  }

  /// `write(index, value)` sets a value of the matrix.
  template <class Write>
  TERCEL_PORTABLE void dequantize(const Dequantize& op, const Write& write) const {
    const Levels levels{op.quantized.scales[entry], static_cast<float>(op.quantized.zeros[entry])};
    for (int64_t k = begin; k < end; ++k) {
      const uint32_t code = op.quantized.codes[k / 8 * op.weights.rows + output] >> k % 8 * 4 & 15;
      write(output * op.weights.stride + k, levels.weight_of(static_cast<float>(code)));
    }
  }

  int64_t entry;
  int64_t output;
  int64_t begin;
  int64_t end;
};

#if !defined(__CUDACC__)
inline void quantize_on_host(const Quantize& op, int64_t entry) {
  with_type(op.weights.dtype, [&]<class T>(T) {
    WeightGroup(op.weights, op.quantized, entry)
        .quantize(
            op, [&](int64_t i) { return static_cast<float>(static_cast<const T*>(op.weights.data)[i]); },
            [](float value) { return static_cast<float>(Float16(value)); });
  });
}

inline void dequantize_on_host(const Dequantize& op, int64_t entry) {
  with_type(op.weights.dtype, [&]<class T>(T) {
    WeightGroup(op.weights, op.quantized, entry).dequantize(op, [&](int64_t i, float value) {
      static_cast<T*>(op.weights.data)[i] = T(value);
    });
  });
}
#endif

}  // namespace tercel
