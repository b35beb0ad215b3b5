#include "support/numbers.h"

#include <cmath>
#include <random>

namespace tercel::testing {

Floats random_floats(int64_t count, uint32_t seed, float deviation, float mean) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(mean, deviation);
  Floats values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

double tolerance_of(DType dtype) {
  if (dtype == DType::float32) return 2e-5;
  return dtype == DType::float16 ? 2e-3 : 1.6e-2;
}

::testing::AssertionResult are_close(const Floats& actual, const Floats& expected, double tolerance) {
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure() << actual.size() << " values, expected " << expected.size();
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    const double allowed = std::isfinite(expected[i]) ? tolerance * (1 + std::abs(expected[i])) : 0;
    if (actual[i] == expected[i] || std::abs(actual[i] - expected[i]) <= allowed) continue;
    return ::testing::AssertionFailure()
           << "value " << i << " of " << actual.size() << " is " << actual[i] << ", expected " << expected[i];
  }
  return ::testing::AssertionSuccess();
}

Floats repeat_each(const Floats& values, int64_t times) {
  Floats repeated;
  for (const float value : values) repeated.insert(repeated.end(), times, value);
  return repeated;
}

}  // namespace tercel::testing
