// Making and comparing arrays of numbers.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "tercel/dtype.h"

namespace tercel::testing {

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

/// Normally distributed, and the same for the same seed.
Floats random_floats(int64_t count, uint32_t seed, float deviation = 1, float mean = 0);

/// The error allowed in a result that was computed from, and stored in, this type.
double tolerance_of(DType dtype);

/// Each value is within `tolerance * (1 + |expected|)`. NaN is close to nothing.
::testing::AssertionResult are_close(const Floats& actual, const Floats& expected, double tolerance);

/// Each value `times` over.
Floats repeat_each(const Floats& values, int64_t times);

}  // namespace tercel::testing
