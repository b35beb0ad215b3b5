#pragma once

#include "backends/gpu/kernels/collectives.h"
#include "tercel/ops.h"

namespace tercel::gpu {

/// Norm weights are read once in a step, so they would come from memory just when they are needed.
TERCEL_DEVICE void prefetch_norm(const Norm& norm, int width, int threads) {
  constexpr int kFloatsInLine = 32;
  for (int i = thread_index() * kFloatsInLine; norm.weight && i < width; i += threads * kFloatsInLine) {
    prefetch(norm.weight + i);
  }
}

/// Each team norms the row of the op's output that it is given, if there is such a row. An output that is
/// wider than the input is padded with zeros.
TERCEL_DEVICE void normalize_row(const Normalize& op, int64_t row, const Team& team) {
  const Norm& norm = op.norm;
  const bool idle = row >= op.output.rows;
  const int width = idle ? 0 : static_cast<int>(op.input.columns);
  const int first = team.thread() * kVector;
  const int step = team.threads() * kVector;
  const void* input =
      element(op.input.data, op.input.dtype, idle ? 0 : (op.rows ? op.rows[row] : row) * op.input.stride);

  const auto mean_of = [&](const auto& term) {
    float sum = 0;
    for (int column = first; column < width; column += step) {
      const Vector x = read_vector(input, op.input.dtype, column, width);
      TERCEL_UNROLL
      for (int i = 0; i < kVector; ++i) sum += column + i < width ? term(x.at[i]) : 0;
    }
    return team.reduce(sum, Add{}) / static_cast<float>(op.input.columns);
  };
  float mean = 0;
  float factor = 1;
  if (norm.kind == Norm::Kind::layer) mean = mean_of([](float x) { return x; });
  if (norm.kind != Norm::Kind::none) {
    factor = 1 / sqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + norm.epsilon);
  }
  if (idle) return;

  void* output = element(op.output.data, op.output.dtype, row * op.output.stride);
  for (int column = first; column < op.output.columns; column += step) {
    Vector x = read_vector(input, op.input.dtype, column, width);
    if (norm.kind != Norm::Kind::none) {
      const Vector weight = read_vector(norm.weight, DType::float32, column, width);
      const Vector bias = norm.bias ? read_vector(norm.bias, DType::float32, column, width) : Vector{};
      TERCEL_UNROLL
      for (int i = 0; i < kVector; ++i) x.at[i] = (x.at[i] - mean) * factor * weight.at[i] + bias.at[i];
    }
    write_vector(output, op.output.dtype, column, static_cast<int>(op.output.columns), x);
  }
}

}  // namespace tercel::gpu
