// The reference's arithmetic: vectors of doubles.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "core/float16.h"
#include "tercel/ops.h"

namespace tercel::reference {

using Vector = std::vector<double>;

inline Vector read(const void* data, DType dtype, int64_t first, int64_t count) {
  std::vector<float> values(count);
  widen(data, dtype, first, count, values.data());
  return {values.begin(), values.end()};
}

inline void write(const Vector& vector, void* data, DType dtype, int64_t first) {
  const std::vector<float> values(vector.begin(), vector.end());
  narrow(values.data(), data, dtype, first, std::ssize(values));
}

inline double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

inline void add(Vector& sum, const Vector& term, double factor = 1) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * term[i];
}

inline Vector normed(Vector x, const Norm& norm) {
  if (norm.kind == Norm::Kind::none) return x;
  const auto count = static_cast<double>(x.size());
  if (norm.kind == Norm::Kind::layer) {
    const double mean = std::accumulate(x.begin(), x.end(), 0.0) / count;
    for (double& value : x) value -= mean;
  }
  const double deviation = std::sqrt(dot(x, x) / count + norm.epsilon);
  for (size_t i = 0; i < x.size(); ++i) {
    x[i] = x[i] / deviation * norm.weight[i] + (norm.bias ? norm.bias[i] : 0);
  }
  return x;
}

}  // namespace tercel::reference
