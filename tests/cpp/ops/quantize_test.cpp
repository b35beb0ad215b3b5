#include <cmath>

#include "core/arithmetic.h"
#include "support/device.h"

namespace tercel::testing {
namespace {

class QuantizeTest : public OpTest {
 protected:
  struct Result {
    std::vector<uint32_t> codes;
    Floats scales;
    std::vector<uint8_t> zeros;
    Floats weights;  ///< after the way back
  };

  Result round_trip(Device& on, const Floats& weights, int64_t inputs, int64_t group_size,
                    bool symmetric) const {
    const Matrix matrix = on.matrix(weights, inputs, dtype);
    const size_t entries = matrix.rows * ceil_div(inputs, group_size);
    const Int4Arrays arrays{on.put(std::vector<uint32_t>(matrix.rows * ceil_div(inputs, 8), ~0U)),
                            on.put(Floats(entries, NAN)), on.put(std::vector<uint8_t>(entries, 255)),
                            group_size};
    const Matrix back = on.blank(matrix.rows, inputs, DType::float32);
    on->quantize(on.context(), {matrix, symmetric, arrays});
    on->dequantize(on.context(), {arrays, back});
    return {on.fetch(arrays.codes), on.fetch(arrays.scales), on.fetch(arrays.zeros), on.fetch(back)};
  }
};

TEST_P(QuantizeTest, MatchesTheReferenceAndIsWithinHalfAStep) {
  constexpr int64_t kOutputs = 9;
  constexpr int64_t kInputs = 150;
  Floats weights = device.fetch(device.matrix(random_floats(kOutputs * kInputs, 1), kInputs, dtype));
  std::fill_n(weights.begin(), 64, 0);
  Device reference({"reference", dtype});
  for (const int64_t size : {8, 32, 128, 150}) {
    for (const bool symmetric : {false, true}) {
      const Result result = round_trip(device, weights, kInputs, size, symmetric);
      const Result expected = round_trip(reference, weights, kInputs, size, symmetric);
      EXPECT_EQ(result.scales, expected.scales);
      EXPECT_EQ(result.zeros, expected.zeros);
      EXPECT_EQ(result.codes, expected.codes);
      for (int64_t i = 0; i < std::ssize(weights); ++i)
        ASSERT_NEAR(result.weights[i], weights[i],
                    0.51 * result.scales[i % kInputs / size * kOutputs + i / kInputs]);
    }
  }
}

TEST_P(QuantizeTest, TheLargestMagnitudeSetsTheScale) {
  const Result result = round_trip(device, {-7.5, 1, 0, 2}, 4, 4, true);
  EXPECT_EQ(result.codes, std::vector{0xa890U});
  EXPECT_EQ(result.scales, Floats{1});
  EXPECT_EQ(round_trip(device, {-3, 12, 1, 0}, 4, 8, false).weights, (Floats{-3, 12, 1, 0}));
}

TEST_P(QuantizeTest, AWeightThatIsNotFiniteSpoilsOnlyItsOwnScale) {
  const Floats scales = round_trip(device, {1, NAN, 15, 0, INFINITY, 1}, 2, 2, false).scales;
  EXPECT_THAT(scales, ::testing::ElementsAre(::testing::IsNan(), 1, ::testing::IsNan()));
}

TEST_P(QuantizeTest, RefusesGroupsThatSplitAWord) {
  EXPECT_THAT([&] { round_trip(device, Floats(24), 24, 12, true); }, refuses("multiple of 8"));
}

INSTANTIATE_TEST_SUITE_P(On, QuantizeTest, ::testing::ValuesIn(targets()), name_of_target);

}  // namespace
}  // namespace tercel::testing
