// The CPU's products with an input that is rounded: to 8 bits for int4 weights, or to bfloat16 for such.
#include <algorithm>
#include <cmath>
#include <functional>

#include "core/float16.h"
#include "support/device.h"
#include "support/int4.h"

namespace tercel::testing {
namespace {

class CpuQuantizedActivationsTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!TERCEL_WITH_CPU) GTEST_SKIP() << "this build has no CPU back end";
  }

  static Floats product(const char* name, const HostMatrix& matrix, const Floats& input, int threads = 2) {
    return Device({name, DType::float32}, {threads, true, true}).product(matrix, input);
  }

  /// To 127 steps either way, in runs of 64 in the weight's order, or of a group if that is less, but for an
  /// outlier.
  static Floats rounded(Floats input, const Int4Matrix& matrix) {
    const int64_t run = std::min<int64_t>(64, matrix.group_size);
    for (auto row = input.begin(); row != input.end(); row += matrix.inputs) {
      const auto at = [&](int64_t k) -> float& { return row[matrix.order.empty() ? k : matrix.order[k]]; };
      for (int64_t first = 0; first < matrix.inputs; first += run) {
        const int64_t end = std::min(first + run, matrix.inputs);
        Floats sizes{0};
        for (int64_t k = first; k < end; ++k) sizes.push_back(std::abs(at(k)));
        std::ranges::sort(sizes, std::greater{});
        const float limit = sizes[0] > 2 * sizes[1] ? sizes[1] : sizes[0];
        const float step = limit / 127;
        for (int64_t k = first; k < end; ++k) {
          if (std::abs(at(k)) <= limit) at(k) = std::nearbyint(at(k) * (1 / step)) * step;
        }
      }
    }
    return input;
  }
};

TEST_F(CpuQuantizedActivationsTest, MatchTheReferenceOnTheRoundedInput) {
  Int4Matrix scattered = random_int4(70, 320, 128, false);
  for (int32_t k = 0; k < scattered.inputs; ++k) scattered.order.push_back(k * 7 % 320);
  for (const Int4Matrix& matrix : {random_int4(40, 200, 32, false), random_int4(24, 576, 64, true),
                                   random_int4(136, 896, 128, true), random_int4(17, 640, 256, false),
                                   random_int4(8, 75, 75, false), random_int4(3, 5, 5, false), scattered}) {
    for (const int32_t rows : {1, 2, 3, 4, 5, 6, 8, 150}) {
      Floats input = random_floats(rows * matrix.inputs, 3);
      for (size_t i = 0; i < input.size(); i += 47) input[i] *= 10;
      EXPECT_TRUE(are_close(product("cpu", matrix, input),
                            product("reference", matrix, rounded(input, matrix)),
                            tolerance_of(DType::float32)))
          << rows << " rows in groups of " << matrix.group_size;
    }
  }
}

TEST_F(CpuQuantizedActivationsTest, AreRoundedToBfloat16OnlyWhereTheDeviceSaysSo) {
  const bool rounds = open_backend("cpu")->info().description.ends_with("BF16");
  for (const int64_t inputs : {1, 7, 24, 64, 75, 128, 129, 576}) {
    const DenseMatrix matrix = dense_matrix(random_floats(70 * inputs, 6, 0.1F), inputs, DType::bfloat16);
    for (const int32_t rows : {1, 2, 5, 6, 13, 150}) {
      Floats input = random_floats(rows * inputs, 7);
      const Floats output = product("cpu", matrix, input);
      for (float& value : input) value = rounds ? static_cast<float>(BFloat16(value)) : value;
      EXPECT_TRUE(are_close(output, product("reference", matrix, input), tolerance_of(DType::float32)))
          << rows << " rows of " << inputs;
    }
  }
}

TEST_F(CpuQuantizedActivationsTest, AreExactAtTheEndsOfBothRanges) {
  Int4Matrix matrix = int4_matrix(256, 128, 128, [](int64_t, int64_t n) { return n % 16; });
  for (int n = 0; n < 256; ++n) matrix.zeros[n] = n / 16;
  const Floats input = repeat_each({127, -127, 0}, 128);
  EXPECT_EQ(product("cpu", matrix, input), product("reference", matrix, input));
}

std::vector<HostMatrix> both_kinds(int64_t outputs, int64_t inputs) {
  return {random_int4(outputs, inputs, 128, false),
          dense_matrix(random_floats(outputs * inputs, 8), inputs, DType::bfloat16)};
}

TEST_F(CpuQuantizedActivationsTest, GiveARowTheSameBitsInAnyBatchOnAnyThreads) {
  constexpr int64_t kOutputs = 100;
  constexpr int64_t kInputs = 448;
  const Floats input = random_floats(151 * kInputs, 4);
  for (const HostMatrix& matrix : both_kinds(kOutputs, kInputs)) {
    const Floats together = product("cpu", matrix, input, 3);
    for (const int64_t row : {0, 77, 150}) {
      const Floats alone(input.begin() + row * kInputs, input.begin() + (row + 1) * kInputs);
      EXPECT_THAT(product("cpu", matrix, alone, 1),
                  ::testing::ElementsAreArray(&together[row * kOutputs], kOutputs));
    }
  }
}

TEST_F(CpuQuantizedActivationsTest, DoNotHideNanOrInfinity) {
  for (const HostMatrix& matrix : both_kinds(16, 128)) {
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      Floats input = random_floats(256, 5);
      input[70] = bad;
      const Floats output = product("cpu", matrix, input);
      for (size_t i = 0; i < output.size(); ++i) EXPECT_EQ(std::isfinite(output[i]), i >= 16) << bad;
    }
  }
}

}  // namespace
}  // namespace tercel::testing
